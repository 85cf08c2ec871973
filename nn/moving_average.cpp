#include "moving_average.h"

#include "../kernels/runtime/capture.h"
#include "../ops/in_place.h"
#include "../tensor/impl.h"

namespace flashgrad::nn {

using namespace detail;

struct MovingAverage::State {
  struct Entry {
    std::string name;
    Tensor source, average;
    bool is_parameter;
    int times_replaced = source.impl().times_replaced;
  };
  std::vector<Entry> entries;
  double decay = 0;
  bool started = false;
  int applied = 0;

  /// Gives each average the device and the precision that its source has now.
  void follow_model() {
    for (auto& [name, source, average, is_parameter, times_replaced] : entries) {
      check(source.impl().times_replaced <= times_replaced,
            "MovingAverage: the model's {} has been replaced; make the average afterwards, or change it with copy_",
            name);
      const DType dtype = is_parameter ? wide(source.dtype()) : source.dtype();
      if (average.defined() && average.dtype() == dtype && average.device() == source.device()) continue;
      average = copy_of(average.defined() ? average : source, dtype, source.device());
    }
  }
};

MovingAverage::MovingAverage(const Module& model, double decay) : state_(std::make_shared<State>()) {
  check(decay >= 0 && decay <= 1, "MovingAverage: the decay must be from 0 to 1, not {}", decay);
  state_->decay = decay;
  for (const auto& [name, x] : model.named_parameters()) state_->entries.push_back({name, x, {}, true});
  for (const auto& [name, x] : model.named_buffers()) state_->entries.push_back({name, x, {}, false});
  state_->follow_model();
}

MovingAverage::State& MovingAverage::state() const {
  check(state_ != nullptr, "MovingAverage: it was moved from");
  return *state_;
}

void MovingAverage::update() {
  const OpScope scope("MovingAverage");
  const NoGrad no_grad;
  State& own = state();
  now_and_on_replay([shared = state_] {
    check(shared->applied == 0, "MovingAverage: update() was called while apply() has the average in the model");
  });
  // The first update, which copies, must not be replayed.
  if (Capture* capture = active_capture(); capture != nullptr && !own.started) {
    capture->valid_while([] { return false; });
  }
  own.follow_model();
  for (const State::Entry& entry : own.entries) {
    if (own.started && entry.is_parameter) {
      lerp_(entry.average, entry.source, 1 - own.decay);
    } else {
      copy_(entry.average, entry.source);
    }
  }
  own.started = true;
}

MovingAverage::Applied MovingAverage::apply() const {
  state();
  return Applied(state_);
}

// The values are copied, and the memory stays where it is, since a captured step reads it there.
MovingAverage::Applied::Applied(std::shared_ptr<State> state) : state_(std::move(state)) {
  const NoGrad no_grad;
  state_->follow_model();
  for (const State::Entry& entry : state_->entries) own_.push_back(copy_of(entry.source));
  for (const State::Entry& entry : state_->entries) copy_(entry.source, entry.average);
  ++state_->applied;
}

MovingAverage::Applied::~Applied() {
  const NoGrad no_grad;
  for (size_t i = 0; i < own_.size(); ++i) copy_(state_->entries[i].source, own_[i]);
  --state_->applied;
}

StateDict MovingAverage::state_dict() const {
  StateDict values;
  for (const State::Entry& entry : state().entries) values[entry.name] = alias(entry.average);
  return values;
}

void MovingAverage::load_state_dict(const StateDict& state) {
  const StateDict own = state_dict();
  for (const auto& [name, average] : own) {
    const auto found = state.find(name);
    check(found != state.end(), "MovingAverage: the state has no {}", name);
    check(found->second.shape() == average.shape(), "MovingAverage: the state's {} is {}, not {}", name,
          found->second.shape(), average.shape());
  }
  for (const auto& [name, value] : state) check(own.contains(name), "MovingAverage: the model has no {}", name);
  const NoGrad no_grad;
  state_->follow_model();
  for (const State::Entry& entry : state_->entries) copy_(entry.average, state.at(entry.name));
  state_->started = true;
}

}  // namespace flashgrad::nn
