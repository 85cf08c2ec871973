#pragma once

#include <list>
#include <set>
#include <string>
#include <typeinfo>
#include <utility>

#include "../autograd/function.h"
#include "../tensor/state_dict.h"

namespace flashgrad::detail {
struct ModuleRecord;
}

namespace flashgrad::nn {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// A tree of named parameters, buffers and child modules. A subclass declares each once, as a reference member:
///
///     Linear& up = add("up", Linear(2, 64));
///     Tensor& gain = parameter("gain", ones({64}));
///
/// Assigning one parameter to another ties them, and any other tensor that is assigned becomes the parameter. A tensor
/// that was computed from parameters stays in the graph instead, as MAML needs. An optimizer or a MovingAverage that
/// still has the old tensor throws. Modules can be moved, which keeps those references valid, but not copied.
///
/// A layer that is a plain member, or is in a std::vector, is not in the tree, so `to`, `eval` and `state_dict` miss
/// it. To catch that, an optimizer's `step` throws if gradients reach a layer that was constructed after your model and
/// has never been listed, loaded, frozen or put in train or eval mode. Such a Dropout throws if it runs under NoGrad
/// after the model's `eval()`.
class Module {
 public:
  Module();
  virtual ~Module() = default;
  /// Throws if a lambda in one of its Sequentials captures `this`.
  Module(Module&& other);                // NOLINT(performance-noexcept-move-constructor)
  Module& operator=(Module&&) = delete;  // To swap a child, write model.replace(model.child, other).

  /// In the order of declaration, a module's own before its children's. A tied parameter appears once.
  Tensors parameters() const;
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  int64_t parameter_count() const;

  /// Move or convert in place, so that handles and ties hold. Do so before an optimizer's first step.
  void to(Device device);
  void to(DType dtype);

  void train(bool on = true);
  void eval() { train(false); }
  bool training() const;

  /// Frozen parameters get no gradient, so optimizers leave them alone.
  void freeze(bool frozen = true);
  void zero_grad();

  /// Parameters and buffers under their dotted names, sharing the module's memory. A tied parameter appears once.
  StateDict state_dict() const;
  /// Copies values in. Entries of the wrong shape, and with `strict` missing and unexpected ones, throw one error that
  /// names them all, before anything has changed. A state in which no name matches throws too.
  LoadReport load_state_dict(const StateDict& state, bool strict = true);
  /// The same with no copy: floating entries take the given tensors' dtype, and share their memory if it is contiguous
  /// and on their device. Do so before an optimizer's first step.
  LoadReport assign_state_dict(const StateDict& state, bool strict = true);

  /// The tree, with each parameter's shape and the totals.
  std::string summary() const;

  /// Puts `next` in the place of a module anywhere in the tree, under its name and in its mode. References to the old
  /// one then refer to the new one, which must be of the same class. Do so before making an optimizer.
  template <class Child, class Next>
  void replace(Child& child, Next next) {
    static_assert(std::is_same_v<Child, Next>, "a reference cannot change its class: declare the child as a pointer");
    prepare_replacement(&child, next, true);
    if constexpr (std::is_same_v<Child, Next>) {
      std::destroy_at(&child);
      std::construct_at(&child, std::move(next));
    }
  }
  /// The same for a child that is held by pointer. `next` may be of any class that the pointer can point to.
  template <class Child, class Next>
  void replace(Child*& child, Next next) {
    if (child != nullptr && typeid(*child) == typeid(Next)) return replace(static_cast<Next&>(*child), std::move(next));
    std::unique_ptr<Module>& owner = prepare_replacement(child, next, false);
    owner = std::make_unique<Next>(std::move(next));
    child = static_cast<Next*>(owner.get());
  }

 protected:
  /// Moves the child into the tree.
  template <class Child>
  Child& add(const std::string& name, Child child) {
    static_assert(std::is_base_of_v<Module, Child>, "add takes a module; a tensor is a parameter or a buffer");
    return add(name, std::make_unique<Child>(std::move(child)));
  }
  /// Adds the child without moving it. Use this for one that keeps its own `this`, as in a std::function.
  template <class Child>
  Child& add(const std::string& name, std::unique_ptr<Child> child) {
    return static_cast<Child&>(add_child(name, std::move(child)));
  }
  /// A child whose members are named as this module's own, so that splitting a module changes no stored name.
  Module& add_unnamed(std::unique_ptr<Module> child);
  /// An undefined tensor declares a parameter that is absent, such as an optional bias.
  Tensor& parameter(const std::string& name, Tensor value);
  /// A tensor that moves and is stored with the module, but is not trained.
  Tensor& buffer(const std::string& name, Tensor value);

  /// Notes a function object that this module keeps, in case it holds the address of a module that later moves.
  void note_closure(const void* closure, size_t bytes);

 private:
  using Slots = std::list<std::pair<std::string, Tensor>>;

  Module& add_child(const std::string& name, std::unique_ptr<Module> child);
  std::unique_ptr<Module>* owner_of(const Module& descendant);
  std::unique_ptr<Module>& prepare_replacement(const Module* child, Module& next, bool same_class);
  bool holds_address_of(const Module& module) const;
  Module& checked_for_move();
  void check_not_moved() const;
  void note_known() const;
  void claim_name(const std::string& name);
  void collect(Slots Module::*slots, const std::string& prefix, NamedTensors& found) const;
  NamedTensors named_state() const;
  /// Checks the state, and gives `take` each of the module's tensors with its value.
  LoadReport match_state(const StateDict& state, bool strict, void (*take)(const Tensor&, const Tensor&));
  void describe(const std::string& name, int depth, std::string& text) const;

  std::set<std::string> names_;
  Slots parameters_;
  Slots buffers_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::shared_ptr<bool> training_ = std::make_shared<bool>(true);
  std::shared_ptr<detail::ModuleRecord> record_;
  /// Each word of its closures that may be an address, and when it was noted. It cannot point to a module created
  /// later.
  std::vector<std::pair<const void*, uint64_t>> captured_;
};

std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace flashgrad::nn
