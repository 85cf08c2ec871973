#include "module.h"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <ostream>
#include <set>

#include "../autograd/unregistered_modules.h"
#include "../kernels/runtime/capture.h"
#include "../ops/in_place.h"
#include "../tensor/impl.h"

namespace flashgrad::nn {

using detail::check;

namespace {

NamedTensors without_repeats(const NamedTensors& all) {
  std::set<const void*> seen;
  NamedTensors distinct;
  for (const auto& entry : all) {
    if (seen.insert(&entry.second.impl()).second) distinct.push_back(entry);
  }
  return distinct;
}

/// Gives `x` the memory of contiguous `values`, so that every handle to it sees the change.
void take_memory(const Tensor& x, const Tensor& values) {
  detail::TensorImpl& impl = x.impl();
  if (impl.grad.defined()) impl.grad = detail::copy_of(impl.grad, values.dtype(), values.device());
  // A graph that saved the old values sees a change.
  detail::Storage& storage = *values.impl().storage;
  storage.version = std::max<uint64_t>(storage.version, impl.storage->version + 1);
  impl.storage = values.impl().storage;
  impl.strides = values.strides();
  impl.offset = values.impl().offset;
  impl.dtype = values.dtype();
  impl.low_precision = {};
}

void convert_in_place(const Tensor& x, DType dtype, Device device) {
  if (x.dtype() != dtype || x.device() != device) take_memory(x, detail::copy_of(x, dtype, device));
}

std::string joined(const char* label, const std::vector<std::string>& entries) {
  std::string text;
  for (const std::string& entry : entries) text += (text.empty() ? std::string("\n  ") + label + ": " : ", ") + entry;
  return text;
}

/// The class's name without its namespaces.
std::string class_name(const Module& module) {
  const char* mangled = typeid(module).name();
  const std::unique_ptr<char, decltype(&std::free)> readable(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                             &std::free);
  std::string name = readable ? readable.get() : mangled;
  for (size_t colons = name.find("::"); colons != std::string::npos; colons = name.find("::")) {
    const size_t start = name.find_last_of("<,", colons) + 1;
    name.erase(start, colons + 2 - start);
  }
  return name;
}

}  // namespace

Module::Module() : record_(std::make_shared<detail::ModuleRecord>()) {}

Module::Module(Module&& other)  // NOLINT(performance-noexcept-move-constructor)
    : names_(std::move(other.checked_for_move().names_)),
      parameters_(std::move(other.parameters_)),
      buffers_(std::move(other.buffers_)),
      children_(std::move(other.children_)),
      training_(std::move(other.training_)),
      record_(std::move(other.record_)),
      captured_(std::move(other.captured_)) {}

void Module::note_closure(const void* closure, size_t bytes) {
  const uint64_t now = detail::ModuleRecord::next_timestamp();
  for (size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(static_cast<void*>(&word), static_cast<const char*>(closure) + at, sizeof word);
    // A short string points into itself.
    if (reinterpret_cast<uintptr_t>(word) - reinterpret_cast<uintptr_t>(closure) >= bytes)
      captured_.emplace_back(word, now);
  }
}

bool Module::holds_address_of(const Module& module) const {
  const auto is_its_this = [&](const auto& entry) {
    const auto& [word, noted] = entry;
    return module.record_->created_at < noted && (word == &module || word == dynamic_cast<const void*>(&module));
  };
  return std::ranges::any_of(captured_, is_its_this) ||
         std::ranges::any_of(children_, [&](const auto& child) { return child.second->holds_address_of(module); });
}

Module& Module::checked_for_move() {
  if (holds_address_of(*this)) {
    detail::fail(
        "Module: {0} cannot move, as a lambda in its Sequential captures `this`. Capture what it needs, as in "
        "[k = k, &fc = fc], or declare it with add(\"name\", std::make_unique<{0}>())",
        class_name(*this));
  }
  return *this;
}

void Module::note_known() const {
  check_not_moved();
  detail::ModuleRecord& root = record_->root();
  root.is_known = true;
  if (!std::string_view(typeid(*this).name()).starts_with("N9flashgrad2nn")) root.has_users_class = true;
}

void Module::check_not_moved() const { check(training_ != nullptr, "Module: it has been moved from"); }

void Module::claim_name(const std::string& name) {
  check(!name.empty() && name.find('.') == std::string::npos, "Module: a name cannot be empty or hold a dot: \"{}\"",
        name);
  check(names_.insert(name).second, "Module: the name \"{}\" is taken", name);
}

Module& Module::add_child(const std::string& name, std::unique_ptr<Module> child) {
  claim_name(name);
  check(child != nullptr, "Module: the child \"{}\" is null", name);
  child->check_not_moved();
  child->record_->parent = record_;
  return *children_.emplace_back(name, std::move(child)).second;
}

Module& Module::add_unnamed(std::unique_ptr<Module> child) {
  check(child != nullptr, "Module: an unnamed child is null");
  child->check_not_moved();
  child->record_->parent = record_;
  for (const std::string& name : child->names_) claim_name(name);
  return *children_.emplace_back("", std::move(child)).second;
}

std::unique_ptr<Module>* Module::owner_of(const Module& descendant) {
  for (auto& [name, child] : children_) {
    if (child.get() == &descendant) return &child;
    if (auto* owner = child->owner_of(descendant)) return owner;
  }
  return nullptr;
}

std::unique_ptr<Module>& Module::prepare_replacement(const Module* child, Module& next, bool same_class) {
  check(child != nullptr, "replace: the child is null; only one that was added has a name and a place");
  std::unique_ptr<Module>* owner = owner_of(*child);
  check(owner != nullptr, "replace: that {} is not part of this {}", class_name(*child), class_name(*this));
  check(!same_class || typeid(*child) == typeid(next), "replace: a {} cannot become a {}; keep the child as a pointer",
        class_name(*child), class_name(next));
  // The old child may have been moved into the new one, as into a LoraLinear.
  const bool is_whole = child->training_ != nullptr;
  next.checked_for_move().train(is_whole ? *child->training_ : *training_);
  for (const auto& [name, x] : (is_whole ? *child : next).named_state()) ++x.impl().times_replaced;
  next.record_->parent = record_;
  return *owner;
}

Tensor& Module::parameter(const std::string& name, Tensor value) {
  claim_name(name);
  if (value.defined()) {
    check(is_floating(value.dtype()), "Module: the parameter \"{}\" is {}; make it floating, or a buffer", name,
          value.dtype());
    value = detail::dense(value.is_leaf() ? value : detail::alias(value)).set_requires_grad();
    value.impl().is_parameter = true;
    if (!value.impl().module) value.impl().module = record_;
  }
  Tensor& held = parameters_.emplace_back(name, std::move(value)).second;
  held.set_role(Tensor::Role::parameter);
  return held;
}

Tensor& Module::buffer(const std::string& name, Tensor value) {
  claim_name(name);
  Tensor& held = buffers_.emplace_back(name, std::move(value)).second;
  held.set_role(Tensor::Role::buffer);
  return held;
}

void Module::collect(Slots Module::*slots, const std::string& prefix, NamedTensors& found) const {
  note_known();
  for (const auto& [name, tensor] : this->*slots) {
    if (tensor.defined()) found.emplace_back(prefix + name, tensor);
  }
  for (const auto& [name, child] : children_) child->collect(slots, name.empty() ? prefix : prefix + name + ".", found);
}

NamedTensors Module::named_parameters() const {
  NamedTensors all;
  collect(&Module::parameters_, "", all);
  return without_repeats(all);
}

NamedTensors Module::named_buffers() const {
  NamedTensors all;
  collect(&Module::buffers_, "", all);
  return without_repeats(all);
}

NamedTensors Module::named_state() const {
  NamedTensors all;
  collect(&Module::parameters_, "", all);
  collect(&Module::buffers_, "", all);
  return all;
}

Tensors Module::parameters() const {
  Tensors tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const Tensor& x : parameters()) count += x.numel();
  return count;
}

void Module::to(Device device) {
  for (const auto& [name, x] : named_state()) convert_in_place(x, x.dtype(), device);
}

void Module::to(DType dtype) {
  check(is_floating(dtype), "Module::to: parameters must stay floating, not {}", dtype);
  for (const auto& [name, x] : named_state()) {
    if (is_floating(x.dtype())) convert_in_place(x, dtype, x.device());
  }
}

void Module::train(bool on) {
  note_known();
  *training_ = on;
  for (const auto& [name, child] : children_) child->train(on);
  detail::note_mode(record_, on);
}

bool Module::training() const {
  check_not_moved();
  if (detail::has_missed_eval(*record_)) {
    detail::fail(
        "Module: a {0} is in training mode while a model is evaluated, since it was never added to it. Declare it as "
        "{0}& name = add(\"name\", {0}(...)); if it stands alone, call its train() or eval()",
        class_name(*this));
  }
  if (detail::Capture* capture = detail::active_capture()) {
    capture->valid_while([flag = training_, recorded = *training_] { return *flag == recorded; });
  }
  return *training_;
}

void Module::freeze(bool frozen) {
  for (const Tensor& x : parameters()) x.set_requires_grad(!frozen);
  if (frozen) zero_grad();
}

void Module::zero_grad() {
  for (const Tensor& x : parameters()) x.set_grad({});
}

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, x] : without_repeats(named_state())) state[name] = detail::alias(x);
  return state;
}

LoadReport Module::load_state_dict(const StateDict& state, bool strict) {
  return match_state(state, strict, [](const Tensor& x, const Tensor& value) { copy_(x, value); });
}

LoadReport Module::assign_state_dict(const StateDict& state, bool strict) {
  return match_state(state, strict, [](const Tensor& x, const Tensor& value) {
    const DType dtype = is_floating(x.dtype()) && is_floating(value.dtype()) ? value.dtype() : x.dtype();
    const bool fits = value.is_contiguous() && value.dtype() == dtype && value.device() == x.device();
    take_memory(x, fits ? value : detail::copy_of(value, dtype, x.device()));
  });
}

LoadReport Module::match_state(const StateDict& state, bool strict, void (*take)(const Tensor&, const Tensor&)) {
  // A tied parameter may be stored under any of its names.
  const NamedTensors own = named_state();
  std::vector<std::pair<Tensor, Tensor>> copies;
  std::set<const void*> found;
  std::set<std::string> known;
  std::vector<std::string> misshapen;
  for (const auto& [name, x] : own) {
    known.insert(name);
    const auto entry = state.find(name);
    if (entry == state.end()) continue;
    found.insert(&x.impl());
    copies.emplace_back(x, entry->second);
    const Shape& given = entry->second.shape();
    if (given != x.shape())
      misshapen.push_back(detail::message("{} is {} in the state, not {}", name, given, x.shape()));
  }

  LoadReport report;
  for (const auto& [name, x] : without_repeats(own)) {
    if (!found.contains(&x.impl())) report.missing.push_back(name);
  }
  for (const auto& [name, x] : state) {
    if (!known.contains(name)) report.unexpected.push_back(name);
  }
  std::string faults = strict ? joined("missing", report.missing) + joined("unexpected", report.unexpected) : "";
  faults += joined("misshapen", misshapen);
  check(faults.empty(), "load_state_dict: the state does not fit the module:{}", faults);
  if (copies.empty() && !own.empty()) {
    detail::fail(
        "load_state_dict: no name matches, so nothing would be loaded: the module has \"{}\", and the state {}",
        own.front().first, state.empty() ? "is empty" : detail::message("has \"{}\"", state.begin()->first));
  }

  const NoGrad no_grad;
  for (const auto& [x, value] : copies) take(x, value);
  return report;
}

void Module::describe(const std::string& name, int depth, std::string& text) const {
  text += std::string(2 * static_cast<size_t>(depth), ' ') + (name.empty() ? "" : name + ": ") + class_name(*this);
  for (const Slots* slots : {&parameters_, &buffers_}) {
    for (const auto& [own, x] : *slots) {
      if (!x.defined()) continue;
      text += detail::message("  {} {}{}", own, x.shape(),
                              slots == &buffers_  ? " (buffer)"
                              : x.requires_grad() ? ""
                                                  : " (frozen)");
    }
  }
  text += '\n';
  for (const auto& [own, child] : children_) child->describe(own, depth + 1, text);
}

std::string Module::summary() const {
  std::string text;
  describe("", 0, text);
  int64_t trainable = 0;
  for (const Tensor& x : parameters()) trainable += x.requires_grad() ? x.numel() : 0;
  return text + detail::message("{} parameters, {} trainable\n", parameter_count(), trainable);
}

std::ostream& operator<<(std::ostream& out, const Module& module) { return out << module.summary(); }

}  // namespace flashgrad::nn
