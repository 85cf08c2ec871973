#pragma once

#include "module.h"

namespace flashgrad::detail {
/// A negative index counts from the end.
size_t checked_position(const char* container, int64_t index, int64_t size);
}  // namespace flashgrad::detail

namespace flashgrad::nn {

/// Modules of one class or of its subclasses, named "0", "1" and so on.
template <class Child>
class ModuleList : public Module {
 public:
  ModuleList() = default;
  /// `count` modules, each from `make(index)`.
  template <class Make>
  ModuleList(int64_t count, Make make) {
    for (int64_t index = 0; index < count; ++index) {
      // Constructed in place, so it may keep its own `this`.
      items_.emplace_back(add(std::to_string(index), std::unique_ptr<decltype(make(index))>(new auto(make(index)))));
    }
  }

  template <class Item = Child>
  Item& push_back(Item item) {
    Item& added = add(std::to_string(size()), std::move(item));
    items_.emplace_back(added);
    return added;
  }
  int64_t size() const { return static_cast<int64_t>(items_.size()); }
  /// A negative index counts from the end.
  Child& operator[](int64_t index) const { return items_[detail::checked_position("ModuleList", index, size())]; }
  /// Iterate with `for (Child& child : list)`.
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<std::reference_wrapper<Child>> items_;
};

/// Applies modules and plain functions in order: `Sequential(Linear(2, 8), ReLU(), Linear(8, 1))`.
class Sequential : public Module {
 public:
  template <class... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  template <class Layer>
  void push_back(Layer layer) {
    if constexpr (!std::is_invocable_r_v<Tensor, Layer&, const Tensor&>) {
      static_assert(sizeof(Layer) == 0, "a layer of a Sequential needs Tensor operator()(const Tensor& x) const");
    } else if constexpr (std::is_base_of_v<Module, Layer>) {
      Layer& child = add(std::to_string(layers_.size()), std::move(layer));
      layers_.push_back({std::ref(child), &child});
    } else {
      note_closure(&layer, sizeof(layer));
      layers_.push_back({std::move(layer)});
    }
  }

  int64_t size() const { return static_cast<int64_t>(layers_.size()); }
  /// Puts a module of any class in the place of the one at `index`. A negative index counts from the end.
  template <class Layer>
  void replace(int index, Layer layer) {
    Entry& entry = module_at(index);
    Module::replace(entry.module, std::move(layer));
    entry.call = std::ref(static_cast<Layer&>(*entry.module));
  }

  Tensor operator()(Tensor x) const {
    for (const auto& layer : layers_) x = layer.call(x);
    return x;
  }

 private:
  struct Entry {
    std::function<Tensor(const Tensor&)> call;
    Module* module = nullptr;  ///< null for a plain function
  };
  Entry& module_at(int index);

  std::vector<Entry> layers_;
};

}  // namespace flashgrad::nn
