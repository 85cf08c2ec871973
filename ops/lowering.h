// From a user's expression, which holds tensors, to a program that a kernel can run.
#pragma once

#include <unordered_map>

#include "../kernels/expr/program.h"
#include "expr.h"

namespace flashgrad::detail {

/// An instruction whose operands are still expressions, and whose type is not yet known.
struct ExprNode {
  Instruction::Kind kind = Instruction::Kind::formula;
  Formula formula = Formula::copy;
  std::vector<Expr> operands;  ///< for a read, its index
  Number number;
  Tensor tensor;
  int slot = 0;
  int depth = 0;
};

class Lowering {
 public:
  /// Captured tensors must be on `device`.
  Lowering(const char* op, Program& program, Device device) : op_(op), program_(program), device_(device) {}

  /// Says what a `placeholder()` stands for.
  void bind(const Expr& placeholder, Value value);
  Value lower(const Expr& expression);

  /// In the order of the program's tensors.
  const Tensors& captured() const { return captured_; }

 private:
  Value lower_read(const Tensor& tensor, const std::vector<Value>& index);

  const char* op_;
  Program& program_;
  Device device_;
  Tensors captured_;
  std::unordered_map<const ExprNode*, Value> values_;
  std::vector<Expr> held_;  ///< so that no other node can take an address that `values_` knows
};

}  // namespace flashgrad::detail
