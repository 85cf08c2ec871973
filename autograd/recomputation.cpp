#include "recomputation.h"

#include <utility>

#include "engine.h"
#include "fusion.h"

namespace flashgrad {
namespace detail {
namespace {

std::vector<VersionStamp> stamps_of(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

void check_same_run(bool same) {
  check(same,
        "checkpoint: the function did something else when it was run again; a tensor, a number or a mode that it "
        "refers to has changed since the forward pass");
}

}  // namespace

Recomputation::Recomputation(std::function<Tensors(const Tensors&)> function, Tensors inputs)
    : function_(std::move(function)), inputs_(std::move(inputs)), input_stamps_(stamps_of(inputs_)) {}

std::shared_ptr<Recomputation>& Recomputation::active() {
  thread_local std::shared_ptr<Recomputation> current;
  return current;
}

Tensors Recomputation::run() {
  const ScopedValue<std::shared_ptr<Recomputation>> scope(active(), shared_from_this());
  const GradMode recording(true);
  const Autocast autocast(autocast_);
  std::optional<Fusion> as_at_first;
  if (fuses_ != fusion::is_on()) as_at_first.emplace(fuses_);
  ReadLog reads;
  const ScopedValue<ReadLog*> logging(ReadLog::active(), first_run_ ? &first_reads_ : &reads);
  next_entry_ = next_key_ = 0;
  try {
    Tensors outputs = function_(inputs_);
    if (std::exchange(first_run_, false)) {
      first_reads_.close();
    } else {
      check_same_run(next_entry_ == entries_.size() && next_key_ == keys_.size() &&
                     (!saves_on_gpu_ || first_reads_.repeated_by(reads)));
    }
    return outputs;
  } catch (...) {
    for (Entry& entry : entries_) entry.tensor = {};
    throw;
  }
}

std::optional<int> Recomputation::take(const Tensor& x) {
  const auto digest = [&] { return x.device() == Device::cpu ? std::optional(digest_of(x)) : std::nullopt; };
  if (first_run_) {
    const bool from_outside = first_reads_.predates(*x.impl().storage);
    entries_.push_back({x.shape(), from_outside, from_outside ? std::nullopt : digest()});
    saves_on_gpu_ = saves_on_gpu_ || (!from_outside && x.device() != Device::cpu);
  }
  check_same_run(next_entry_ < entries_.size());
  const int position = static_cast<int>(next_entry_++);
  Entry& entry = entries_[position];
  if (entry.from_outside) return std::nullopt;
  if (!first_run_) {
    check_same_run(entry.shape == x.shape() && entry.digest == digest());
    entry.tensor = alias(x);
    entry.stamp = VersionStamp(x);
  }
  return position;
}

Tensor Recomputation::give(int position, const std::string& op) {
  check(!first_run_, "checkpoint: the function cannot differentiate {} while it runs", op);
  Entry& entry = entries_[position];
  if (!entry.tensor.defined()) {
    check(stamps_of(inputs_) == input_stamps_,
          "backward: an input of the checkpoint around {} has been changed in place", op);
    run();
  }
  check(VersionStamp(entry.tensor) == entry.stamp,
        "backward: {} saved a tensor {} that has since been changed in place", op, entry.shape);
  return std::exchange(entry.tensor, {});
}

Live<RandomKey> Recomputation::key(const std::function<Live<RandomKey>()>& draw) {
  if (first_run_) keys_.push_back(draw());
  check_same_run(next_key_ < keys_.size());
  return keys_[next_key_++];
}

}  // namespace detail

void once_per_forward(const std::function<void()>& effect) {
  if (detail::Recomputation::active() && !detail::Recomputation::active()->is_first_run()) return;
  const NoGrad no_grad;
  const detail::ScopedValue<detail::ReadLog*> unlogged(detail::ReadLog::active(), nullptr);
  effect();
}

Tensors checkpoint(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs) {
  // Inside another checkpoint, nothing is being kept anyway.
  if (!grad_enabled() || detail::Recomputation::active()) return function(inputs);
  return std::make_shared<detail::Recomputation>(function, inputs)->run();
}

}  // namespace flashgrad
