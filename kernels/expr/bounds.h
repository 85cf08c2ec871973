// Interval arithmetic on a program, on the host.
#pragma once

#include <span>

#include "../portable/interval.h"
#include "program.h"

namespace flashgrad::detail {

class Bounds {
 public:
  /// Prepares to bound `results` and all that they need. `may_read` allows a look into captured tensors, which must
  /// then be on the CPU.
  Bounds(const Program& program, const std::vector<Value>& results, bool may_read);

  void compute(std::span<const Interval> inputs);
  Interval operator[](Value value) const { return value == no_value ? Interval{} : bounds_[value]; }

 private:
  template <class T>
  Interval bound(const Instruction& instruction, std::span<const Interval> inputs) const;

  const Program& program_;
  std::vector<Value> order_;
  std::vector<Interval> bounds_;
  bool may_read_;
};

/// An index that must lie in [0, last_index] at every position.
struct IndexCheck {
  Value index = no_value;
  Value last_index = no_value;
  int tensor = 0;
  int dim = 0;
};

/// The checks that `result`'s reads need while the inputs stay within their bounds: those that intervals cannot settle.
/// A read counts only where `&&`, `||` and `where` reach it; conditions that depend on the inputs in `unknown` are
/// taken to go both ways.
std::vector<IndexCheck> index_checks(Program& program, Value result, std::span<const Interval> inputs,
                                     unsigned unknown = 0);

}  // namespace flashgrad::detail
