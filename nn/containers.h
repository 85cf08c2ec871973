#pragma once

#include "module.h"

namespace flashgrad::nn {

/// Modules of one type, named "0", "1" and so on.
template <class Child>
class ModuleList : public Module {
 public:
  ModuleList() = default;
  /// `count` modules, each from `make(index)`.
  template <class Make>
  ModuleList(int64_t count, Make make) {
    for (int64_t index = 0; index < count; ++index) push_back(make(index));
  }

  Child& push_back(Child child) { return items_.emplace_back(add(std::to_string(size()), std::move(child))); }
  int64_t size() const { return static_cast<int64_t>(items_.size()); }
  Child& operator[](int64_t index) const { return items_.at(index); }
  /// Iterate with `for (Child& child : list)`.
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<std::reference_wrapper<Child>> items_;
};

/// Applies modules and plain functions in turn: `Sequential(Linear(2, 8), ReLU(), Linear(8, 1))`.
class Sequential : public Module {
 public:
  template <class... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  template <class Layer>
  void push_back(Layer layer) {
    if constexpr (std::is_base_of_v<Module, Layer>) {
      layers_.emplace_back(std::ref(add(std::to_string(layers_.size()), std::move(layer))));
    } else {
      layers_.emplace_back(std::move(layer));
    }
  }

  Tensor operator()(Tensor x) const {
    for (const auto& layer : layers_) x = layer(x);
    return x;
  }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> layers_;
};

}  // namespace flashgrad::nn
