// The one table of op cases. rows.cpp holds it, and ../table_test.cpp the checks that every case goes through.
#pragma once

#include <flashgrad/flashgrad.h>

namespace flashgrad::test {

using Input = const Tensor&;

/// A plain op's gradient can be differentiated again. A fused op's must refuse.
enum Derivatives : unsigned char { plain, fused };

struct OpRow {
  /// Sets of inputs, with "|" between them. An input is a shape after an optional kind, as in "positive[2,3]":
  ///   (none)     distinct reals between -2 and 2, none a multiple of 1/64, so that no op sits on a kink
  ///   positive   the same above 0
  ///   unit       the same between 0 and 1
  ///   fixed      the same, but requiring no gradient
  ///   ties       few different values, with 0 among them
  ///   extreme    from -1024 to 1024, with 0 and tiny values
  ///   nonfinite  infinities and NaN among others, requiring no gradient
  ///   int        integers from -9 to 9, but not 0
  ///   belowN     integers from 0 to N - 1
  ///   mask       bools
  /// bfloat16 holds all of these exactly, so that every dtype starts from the same numbers.
  const char* inputs;
  const char* code;
  Tensor (*function)(Input a, Input b, Input c, Input d);
  /// The same in Python, among the names of torch and torch.nn.functional. Null if PyTorch has no counterpart.
  const char* pytorch;
  Derivatives derivatives = plain;
};

/// Fills in `code` and `function` from an expression in the inputs a, b, c and d.
#define OP(...)                                                                                  \
#__VA_ARGS__, []([[maybe_unused]] Input a, [[maybe_unused]] Input b, [[maybe_unused]] Input c, \
                   [[maybe_unused]] Input d) -> Tensor { return __VA_ARGS__; }

/// For `pytorch`: the C++ code reads the same in Python, once its braces are brackets.
inline constexpr const char* alike = "";

std::span<const OpRow> op_rows();

/// A row with one of its sets of inputs.
struct OpCase {
  OpRow row;
  std::string inputs;

  std::string title() const { return row.code + (" on " + inputs); }
  /// The PyTorch expression and the inputs, which name this case in the fixture.
  std::string fixture_name() const;
  /// On the CPU, with reals in float64. Cases share these tensors.
  const Tensors& values() const;
  /// Too large for finite differences.
  bool large() const;
  /// Whether finite differences mean anything at these inputs.
  bool smooth() const;
  Tensor operator()(Tensors arguments) const;
};

std::vector<OpCase> cases_of(std::span<const OpRow> rows);

}  // namespace flashgrad::test
