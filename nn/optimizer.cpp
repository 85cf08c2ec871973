#include "optimizer.h"

#include "../autograd/fusion.h"
#include "../autograd/unregistered_modules.h"
#include "../kernels/runtime/capture.h"
#include "../ops/arithmetic.h"
#include "../ops/creation.h"
#include "../ops/in_place.h"
#include "../ops/unary.h"
#include "../ops/views.h"
#include "../tensor/impl.h"
#include "optimizer_support.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

/// A captured update reads one fixed buffer, so each replay first copies the parameter's current gradient there.
void keep_reading_gradient(const std::string& name, const Tensor& parameter) {
  Capture* capture = active_capture();
  if (capture == nullptr) return;
  capture->on_replay([name, parameter, buffer = parameter.grad()] {
    check(parameter.grad().defined(), "{}: a parameter {} had a gradient when the step was recorded, and has none now",
          name, parameter.shape());
    if (!parameter.grad().is(buffer)) copy_values(buffer, parameter.grad());
  });
}

std::string rate_key(int group) { return message("groups.{}.lr", group); }

}  // namespace

/// The step count and the learning rates. Captured steps share it, and read and advance it at each replay.
struct Optimizer::Clock {
  int64_t steps = 0;
  std::vector<double> rates;
  std::set<int> changed_rates;  ///< the groups whose rate is no longer the constructor's
  Schedule schedule;

  /// The scalars handed to the update in progress: learning rates by group, and update counts by value.
  std::map<std::pair<int, Device>, Tensor> rate_tensors;
  std::map<std::pair<int64_t, Device>, std::pair<Tensor, Count>> count_tensors;

  double lr(int group) const { return rates[group] * (schedule ? schedule(steps) : 1); }
};

Optimizer::Optimizer(std::string name, std::vector<std::string> moment_names)
    : name_(std::move(name)), moment_names_(std::move(moment_names)), clock_(std::make_shared<Clock>()) {}

Optimizer::Clock& Optimizer::clock() const {
  check(clock_ != nullptr, "Optimizer: it has been moved from");
  return *clock_;
}

void Optimizer::add_group(const Tensors& parameters, double lr) {
  check_not_negative(name_.c_str(), "lr", lr);
  for (const Tensor& parameter : parameters) {
    check(parameter.is_leaf(),
          "{}: the parameter {} is not a leaf, so it gets no gradient; detach what it was made from", name_,
          parameter.shape());
    check(members_.emplace(&parameter.impl(), parameter.impl().times_replaced).second,
          "{}: the parameter {} is given twice", name_, parameter.shape());
    if (const auto& module = parameter.impl().module) module->root().is_known = true;
    slots_.push_back({.parameter = parameter, .group = static_cast<int>(clock().rates.size())});
  }
  clock().rates.push_back(lr);
}

void Optimizer::step() { take_step({}); }

void Optimizer::step_unless(const Tensor& skip) {
  check(skip.dtype() == boolean && skip.dim() == 0, "{}: step_unless needs a boolean scalar, not {} {}", name_,
        skip.dtype(), skip.shape());
  take_step(skip);
}

void Optimizer::update_unless(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) {
  std::vector<std::pair<Tensor, Tensor>> before;
  for (const auto& group : groups) {
    for (const Slot* slot : group) {
      before.emplace_back(slot->parameter, copy_of(slot->parameter));
      for (const Tensor& moment : slot->moments) before.emplace_back(moment, copy_of(moment));
    }
  }
  update(groups);
  for (const auto& [tensor, old] : before) copy_(tensor, where(skip, old, tensor));
}

void Optimizer::update_watched(const std::vector<std::vector<const Slot*>>& groups, const Tensor& skip) {
  Clock& state = clock();
  const auto forget = [&] {
    state.rate_tensors.clear();
    state.count_tensors.clear();
  };
  forget();
  Capture* capture = active_capture();
  const int64_t host_calls = capture != nullptr ? capture->host_calls : 0;
  skip.defined() ? Optimizer::update_unless(groups, skip) : update(groups);
  // An update that asks for neither tensor may keep its own step count on the host, which a replay would freeze.
  const bool took_tensors = !state.rate_tensors.empty() || !state.count_tensors.empty();
  if (capture != nullptr && (!took_tensors || capture->host_calls != host_calls)) {
    capture->valid_while([] { return false; });
  }
  forget();
}

Tensor Optimizer::lr_tensor(const Slot& slot) const {
  const Device device = slot.parameter.device();
  Tensor& rate = clock().rate_tensors[{slot.group, device}];
  if (!rate.defined()) rate = live_scalar([clock = clock_, group = slot.group] { return clock->lr(group); }, device);
  return rate;
}

Tensor Optimizer::updates_tensor(const Slot& slot) const {
  const Device device = slot.parameter.device();
  const auto count = slot.updates.value_;
  auto& [scalar, source] = clock().count_tensors[{*count, device}];
  if (!scalar.defined()) {
    scalar = live_scalar([count] { return static_cast<double>(*count); }, device);
    source = slot.updates;
  }
  slot.updates.must_equal(source);
  return scalar;
}

int64_t& Optimizer::Count::operator*() const {
  note_host_call();
  return *value_;
}

void Optimizer::Count::must_equal(const Count& other) const {
  if (Capture* capture = active_capture(); capture != nullptr && value_ != other.value_) {
    capture->valid_while([own = value_, theirs = other.value_] { return *own == *theirs; });
  }
}

void Optimizer::take_step(const Tensor& skip) {
  const OpScope scope(name_.c_str());
  const NoGrad no_grad;
  const Autocast full_precision(float32);
  if (const Tensor missed = find_unregistered_parameter(slots_.empty() ? Tensor() : slots_.front().parameter);
      missed.defined()) {
    fail(
        "{}: a parameter {} gets gradients, but its layer was never added to the model, and so would not learn. "
        "Declare "
        "it as in Linear& fc = add(\"fc\", Linear(2, 8)), or in a ModuleList; if it is not meant to learn, freeze() it",
        name_, missed.shape());
  }
  std::vector<std::vector<const Slot*>> groups(clock().rates.size());
  for (Slot& slot : slots_) {
    const Tensor& parameter = slot.parameter;
    check(parameter.impl().times_replaced <= members_.at(&parameter.impl()),
          "{}: its parameter {} has since been replaced in the module, so the new one would not learn; make the "
          "optimizer afterwards, put the old one back, or change the values with copy_ under NoGrad",
          name_, parameter.shape());
    if (!parameter.grad().defined()) continue;
    check(!is_half(parameter.dtype()), "{}: {} parameters lose small updates; keep them in float32, and use Autocast",
          name_, parameter.dtype());
    check_same_device(name_.c_str(), {parameter, skip});
    check(parameter.is_contiguous(), "{}: the parameter {} is not contiguous", name_, parameter.shape());
    if (slot.moments.size() < moment_names_.size()) check_not_capturing("an optimizer's first update of a parameter");
    slot.moments.resize(moment_names_.size());
    for (Tensor& moment : slot.moments) {
      moment = moment.defined() ? to(to(moment, parameter.device()), parameter.dtype()) : zeros_like(parameter);
    }
    groups[slot.group].push_back(&slot);
  }
  for (const auto& group : groups) {
    for (const Slot* slot : group) {
      keep_reading_gradient(name_, slot->parameter);
      now_and_on_replay([updates = slot->updates] { ++*updates; });
    }
  }
  const bool is_built_in =
      typeid(*this) == typeid(AdamW) || typeid(*this) == typeid(SGD) || typeid(*this) == typeid(Muon);
  const Tensor flag = skip.defined() && skip.device() == Device::cuda ? skip : Tensor();
  if (flag.defined() || !skip.defined() || !skip.item<bool>()) {
    !is_built_in ? update_watched(groups, flag) : flag.defined() ? update_unless(groups, flag) : update(groups);
  }
  now_and_on_replay([clock = clock_] { ++clock->steps; });
}

void Optimizer::zero_grad() {
  for (const Slot& slot : slots_) slot.parameter.set_grad({});
}

int64_t Optimizer::steps_taken() const {
  note_host_call();
  return clock().steps;
}
void Optimizer::set_schedule(Schedule schedule) { clock().schedule = std::move(schedule); }

void Optimizer::set_lr(double lr, int group) {
  check_not_negative(name_.c_str(), "lr", lr);
  live_lr(group);
  clock().rates[group] = lr;
  clock().changed_rates.insert(group);
}

double Optimizer::lr(int group) const {
  const auto rate = live_lr(group);
  if (Capture* capture = active_capture())
    capture->valid_while([rate, recorded = rate()] { return rate() == recorded; });
  return rate();
}

std::function<double()> Optimizer::live_lr(int group) const {
  check(group >= 0 && group < std::ssize(clock().rates), "{}: there is no group {} among {}", name_, group,
        clock().rates.size());
  return [clock = clock_, group] {
    note_host_call();
    return clock->lr(group);
  };
}

StateDict Optimizer::state_dict() const {
  StateDict state = {{"steps", full({}, clock().steps)}};
  for (const int group : clock().changed_rates) state[rate_key(group)] = full({}, clock().rates[group], {float64});
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (*slots_[i].updates == 0) continue;
    state[message("{}.updates", i)] = full({}, *slots_[i].updates);
    for (size_t m = 0; m < moment_names_.size(); ++m)
      state[message("{}.{}", i, moment_names_[m])] = slots_[i].moments[m];
  }
  return state;
}

void Optimizer::load_state_dict(StateDict state) {
  StateDict& unread = state;
  const auto take = [&](const std::string& key, const Shape& shape) {
    const auto entry = unread.extract(key);
    check(!entry.empty(), "{}: the state has no \"{}\"", name_, key);
    check(entry.mapped().shape() == shape, "{}: the state's \"{}\" is {}, not {}", name_, key, entry.mapped().shape(),
          shape);
    return entry.mapped();
  };
  const auto take_count = [&](const std::string& key) {
    const auto count = take(key, {}).item<int64_t>();
    check(count >= 0, "{}: the state's \"{}\" is negative: {}", name_, key, count);
    return count;
  };

  // Everything is checked before anything changes.
  const int64_t steps = take_count("steps");
  std::vector<std::pair<int64_t, Tensors>> loaded(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!unread.contains(message("{}.updates", i))) continue;
    loaded[i].first = take_count(message("{}.updates", i));
    for (const std::string& moment : moment_names_)
      loaded[i].second.push_back(take(message("{}.{}", i, moment), slots_[i].parameter.shape()));
  }
  std::map<int, double> rates;
  for (int group = 0; group < std::ssize(clock().rates); ++group) {
    if (!unread.contains(rate_key(group))) continue;
    rates[group] = take(rate_key(group), {}).item();
    check_not_negative(name_.c_str(), "lr", rates[group]);
  }
  if (!unread.empty()) fail("{}: the state has an unexpected \"{}\"", name_, unread.begin()->first);

  clock().steps = steps;
  for (const auto& [group, rate] : rates) set_lr(rate, group);
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const auto& [updates, moments] = loaded[i];
    *slot.updates = updates;
    // Moments that exist keep their memory, which a captured step may be using.
    for (size_t m = 0; m < slot.moments.size(); ++m)
      moments.empty() ? zero_(slot.moments[m]) : copy_(slot.moments[m], alias(moments[m]));
    for (size_t m = slot.moments.size(); m < moments.size(); ++m) {
      const Tensor& parameter = slot.parameter;
      const bool adopts = is_sole_owner(moments[m]) && moments[m].device() == parameter.device();
      slot.moments.push_back(adopts ? dense(alias(moments[m]), parameter.dtype())
                                    : copy_of(moments[m], parameter.dtype(), parameter.device()));
    }
  }
}

Tensor clip_grad_norm(const Tensors& parameters, double max_norm) {
  check(max_norm >= 0, "clip_grad_norm: max_norm cannot be negative: {}", max_norm);
  const NoGrad no_grad;
  const Fusion off(false);  // a few scalars are not worth compiling a kernel
  const Tensors reached = with_gradients(parameters);
  if (reached.empty()) return zeros({}, {float64, parameters.empty() ? Device::cpu : parameters.front().device()});

  Tensor norm = sqrt(gradient_sum_of_squares("clip_grad_norm", reached));
  rescale_gradients(reached, minimum(max_norm / (norm + 1e-6), 1));
  return norm;
}

}  // namespace flashgrad::nn
