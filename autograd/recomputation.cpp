#include "recomputation.h"

#include <utility>

#include "engine.h"

namespace flashgrad {
namespace detail {
namespace {

std::vector<uint64_t> versions_of(const Tensors& tensors) {
  std::vector<uint64_t> versions;
  for (const Tensor& x : tensors) {
    if (x.defined()) versions.push_back(x.impl().storage->version);
  }
  return versions;
}

void check_same_run(bool same) { check(same, "checkpoint: the function did something else when it was run again"); }

}  // namespace

Recomputation::Recomputation(std::function<Tensors(const Tensors&)> function, Tensors inputs)
    : function_(std::move(function)), inputs_(std::move(inputs)), input_versions_(versions_of(inputs_)) {}

std::shared_ptr<Recomputation>& Recomputation::active() {
  thread_local std::shared_ptr<Recomputation> current;
  return current;
}

Tensors Recomputation::run() {
  const ScopedValue<std::shared_ptr<Recomputation>> scope(active(), shared_from_this());
  const GradMode recording(true);
  const Autocast autocast(autocast_);
  tensors_.clear();
  next_key_ = 0;
  Tensors outputs = function_(inputs_);
  check_same_run(first_run_ || tensors_.size() == shapes_.size());
  first_run_ = false;
  return outputs;
}

int Recomputation::take(const Tensor& x) {
  if (first_run_) {
    shapes_.push_back(x.shape());
    return static_cast<int>(shapes_.size()) - 1;
  }
  check_same_run(tensors_.size() < shapes_.size() && shapes_[tensors_.size()] == x.shape());
  tensors_.push_back(alias(x));
  return static_cast<int>(tensors_.size()) - 1;
}

Tensor Recomputation::give(int position, const std::string& op) {
  check(!first_run_, "checkpoint: the function cannot differentiate {} while it runs", op);
  if (tensors_.size() != shapes_.size() || !tensors_[position].defined()) {
    check(versions_of(inputs_) == input_versions_,
          "backward: an input of the checkpoint around {} has been changed in place", op);
    run();
  }
  return std::exchange(tensors_[position], {});
}

Live<RandomKey> Recomputation::key(const std::function<Live<RandomKey>()>& draw) {
  if (first_run_) keys_.push_back(draw());
  check_same_run(next_key_ < keys_.size());
  return keys_[next_key_++];
}

}  // namespace detail

Tensors checkpoint(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs) {
  // Inside another checkpoint, nothing is being kept anyway.
  if (!grad_enabled() || detail::Recomputation::active()) return function(inputs);
  return std::make_shared<detail::Recomputation>(function, inputs)->run();
}

}  // namespace flashgrad
