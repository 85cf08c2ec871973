// The op table. rows.cpp holds it, ../table_test.cpp checks its cases, and bench/ops.cpp times them.
#pragma once

#include <flashgrad/flashgrad.h>

namespace flashgrad::test {

using Input = const Tensor&;

/// `tested` and `timed` are sets of inputs, with "|" between the sets. An input is a shape after an optional kind, as
/// in "positive[2,3]". The tests' values are the same in every run, and exact in bfloat16; the benchmark's are random.
///
///   kind         in the tests                                                in the benchmark
///   (none)       distinct floats between -2 and 2, off any op's kinks        normal
///   positive     the same above 0                                            from 0.5 to 1.5
///   unit         the same between 0 and 1                                    from 0 to 1
///   fixed        like (none), but requiring no gradient                      likewise
///   transposed   like (none), as the tests try strided inputs anyway         normal, and column-major
///   belowN       integers from 0 to N - 1                                    likewise
///   mask         bools                                                       likewise
///   ties         few different values, with 0 among them
///   extreme      from -1024 to 1024, with 0 and tiny values
///   nonfinite    infinities and NaN among others, requiring no gradient
///   int          integers from -9 to 9, but not 0
struct OpRow {
  const char* code;
  Tensor (*function)(Input a, Input b, Input c, Input d);
  /// The same in Python, with the names that in_pytorch.py offers. By default it is `code`, with brackets for braces.
  const char* pytorch = nullptr;
  const char* tested = "";
  const char* timed = "";
  /// False if PyTorch's results differ by design, as its random numbers do.
  bool equals_pytorch = true;
  /// A plain op's gradient can be differentiated again. A fused op's must refuse.
  bool fused = false;
};

/// Starts a row, from an expression in the inputs a, b, c and d.
#define OP(...)                                                                                \
  .code = #__VA_ARGS__,                                                                        \
  .function = []([[maybe_unused]] Input a, [[maybe_unused]] Input b, [[maybe_unused]] Input c, \
                 [[maybe_unused]] Input d) -> Tensor { return __VA_ARGS__; }

std::span<const OpRow> op_rows();

/// A row with one of its sets of inputs.
struct OpCase {
  OpRow row;
  std::string inputs;

  std::string title() const { return row.code + (" on " + inputs); }
  std::string pytorch() const;
  std::string fixture_name() const { return pytorch() + " on " + inputs; }
  /// The tests' inputs: on the CPU, with floats in float64. Cases share these tensors.
  const Tensors& values() const;
  /// The benchmark's inputs, with floats in float32.
  Tensors random_values(Device device) const;
  /// Too large for finite differences.
  bool large() const;
  /// Whether finite differences mean anything at these inputs.
  bool smooth() const;
  Tensor operator()(Tensors arguments) const;
};

std::vector<OpCase> tested_cases();
std::vector<OpCase> timed_cases();

}  // namespace flashgrad::test
