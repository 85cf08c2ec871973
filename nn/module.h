#pragma once

#include <list>
#include <set>
#include <string>
#include <utility>

#include "../autograd/function.h"
#include "../tensor/state_dict.h"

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
/// Assigning one parameter to another ties them. Modules move, which keeps those references valid, but do not copy.
class Module {
 public:
  Module() = default;
  virtual ~Module() = default;
  Module(Module&&) = default;
  Module& operator=(Module&&) = delete;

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
  /// Copies values in. Misshapen entries, and with `strict` missing and unexpected ones, throw one error that names
  /// them all, before anything has changed.
  LoadReport load_state_dict(const StateDict& state, bool strict = true);
  /// The same with no copy: floating entries take the given tensors' dtype, and share their memory if it is contiguous
  /// and on their device. Do so before an optimizer's first step.
  LoadReport assign_state_dict(const StateDict& state, bool strict = true);

  /// The tree, with each parameter's shape and the totals.
  std::string summary() const;

 protected:
  template <class Child>
  Child& add(const std::string& name, Child child) {
    return static_cast<Child&>(add_owned(name, std::make_unique<Child>(std::move(child))));
  }
  Module& add_owned(const std::string& name, std::unique_ptr<Module> child);
  /// A child whose members are named as this module's own, so that splitting a module changes no stored name.
  Module& add_unnamed(std::unique_ptr<Module> child);
  /// An undefined tensor declares a parameter that is absent, such as an optional bias.
  Tensor& parameter(const std::string& name, Tensor value);
  /// A tensor that moves and is stored with the module, but is not trained.
  Tensor& buffer(const std::string& name, Tensor value);

 private:
  using Slots = std::list<std::pair<std::string, Tensor>>;

  void check_not_moved() const;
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
};

std::ostream& operator<<(std::ostream& out, const Module& module);

}  // namespace flashgrad::nn
