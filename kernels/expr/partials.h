// The derivative of every formula, written once. Tensor ops run these rules as ops, and expressions inline them.
#pragma once

#include "program.h"

namespace flashgrad::detail {

/// Where a formula's derivative is taken: out = formula(a, b, c), and `grad` is the gradient of `out`.
struct Point {
  Value grad = no_value;
  Value a = no_value, b = no_value, c = no_value;
  Value out = no_value;
  /// For a maximum or a minimum: it is one side of a clamp, whose bound `b` wins a tie. Otherwise a tie is shared.
  bool tie_goes_to_bound = false;
  /// Whether a `_backward` formula may be used as one instruction. Otherwise it is expanded, and so can be
  /// differentiated again.
  bool at_once = false;
};

/// Adds to `program` the gradient of operand number `operand`. `no_value` stands for 0.
Value partial(Program& program, Formula formula, int operand, const Point& point);

}  // namespace flashgrad::detail
