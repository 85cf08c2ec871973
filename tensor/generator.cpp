#include "generator.h"

#include <mutex>

namespace flashgrad {

struct Generator::Shared {
  std::mutex mutex;
  State state;
};

Generator::Generator(uint64_t seed) : shared_(std::make_shared<Shared>()) { shared_->state.seed = seed; }

Generator::State Generator::state() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->state;
}

void Generator::set_state(State state) const {
  const std::lock_guard lock(shared_->mutex);
  shared_->state = state;
}

Generator::State Generator::advance() const {
  const std::lock_guard lock(shared_->mutex);
  return {shared_->state.seed, shared_->state.draws++};
}

const Generator& default_generator() {
  static const Generator generator;
  return generator;
}

void manual_seed(uint64_t seed) { default_generator().set_state({.seed = seed}); }

}  // namespace flashgrad
