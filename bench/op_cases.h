#pragma once

#include <flashgrad/flashgrad.h>

namespace flashgrad::bench {

struct OpCase {
  /// Sets of inputs, with "|" between them. An input is a shape after an optional kind, as in "positive[2,3]":
  ///   (none)     normal reals that require a gradient
  ///   turned     the same, stored with the last two dimensions in reverse order
  ///   positive   from 0.5 to 1.5
  ///   unit       between 0 and 1
  ///   fixed      normal, requiring no gradient
  ///   belowN     integers from 0 to N - 1
  ///   mask       bools
  const char* inputs;
  const char* code;
  Tensor (*function)(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& d);
  /// Among the names of torch and torch.nn.functional. Left out, it is the code with brackets for braces.
  const char* pytorch = nullptr;
};

std::span<const OpCase> op_cases();

}  // namespace flashgrad::bench
