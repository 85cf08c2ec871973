#pragma once

#include <cstdint>
#include <memory>

namespace flashgrad {

/// A source of random numbers for any device. Copying the handle shares the sequence. Safe to share among threads.
class Generator {
 public:
  /// All there is to store in order to continue a sequence.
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
  /// Returns the state, and counts one draw.
  State advance() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

/// What random ops use when they are given no generator. It starts from seed 0.
const Generator& default_generator();
void manual_seed(uint64_t seed);

}  // namespace flashgrad
