// Prints a program as C++, for the GPU's run-time compiler.
#pragma once

#include <string>

#include "program.h"

namespace flashgrad::detail {

/// Device functions to call in place of some floating-point formulas, such as {Formula::tanh, "fast_tanh"}.
using FormulaOverrides = std::map<Formula, std::string>;

/// The source refers to a ProgramArguments called `arguments`, and names value 7 `v7`.
struct Printer {
  const Program& program;
  std::vector<std::string> inputs;  ///< the source of each input
  std::vector<bool> narrow;         ///< optional: which integers fit 32 bits
  FormulaOverrides overrides;
  /// A value that varies with these inputs is divided by a constant through its reciprocal, which may round otherwise.
  unsigned inexact_inputs = 0;
  bool as_lone_ops = false;    ///< whether formulas are evaluated as the built-in elementwise kernels do
  std::vector<bool> in_packs;  ///< optional: which values are arrays, of which element `i` is meant

  std::string name(Value value) const;
  /// The expression for a value, from the names of its operands. A reduction is left to the caller.
  std::string definition(Value value) const;
  /// Statements that define `results` and all that they need.
  std::string statements(const std::vector<Value>& results) const;
  /// The same for their bounds, from inputs that are Intervals.
  std::string bound_statements(const std::vector<Value>& results) const;
};

/// The C++ type that stores `dtype`.
const char* type_name(DType dtype);

/// The program's numbers and the addresses of its tensors.
ProgramArguments arguments_of(const Program& program);
/// Numbers fill the arguments from the front, and each tensor takes two from the back.
constexpr int tensor_argument(int tensor) { return ProgramArguments::capacity - 1 - 2 * tensor; }
constexpr int gradient_argument(int tensor) { return tensor_argument(tensor) - 1; }

}  // namespace flashgrad::detail
