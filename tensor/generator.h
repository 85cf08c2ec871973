#pragma once

#include <cstdint>
#include <memory>

namespace flashgrad {

/// A counter-based RNG for any device: a value depends only on the seed, the number of ops that drew before, and its
/// position in the tensor. So every device draws the same dropout mask, backward regenerates the mask instead of
/// storing it, and a checkpoint stores two integers. The numbers differ from PyTorch's.
///
/// Copies of a Generator share one sequence. It is thread-safe.
class Generator {
 public:
  /// Save this to resume the sequence later.
  struct State {
    uint64_t seed = 0;
    uint64_t draws = 0;  ///< ops that have drawn so far
  };

  explicit Generator(uint64_t seed = 0);
  // Moving copies, so that no handle is ever empty.
  Generator(const Generator&) = default;
  Generator& operator=(const Generator&) = default;

  State state() const;
  void set_state(State state) const;
  /// Returns the current state, then increments `draws`.
  State advance() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

/// What random ops use when they are given no generator. It starts from seed 0.
const Generator& default_generator();
void manual_seed(uint64_t seed);

}  // namespace flashgrad
