// Putting tensors together and taking them apart.
#pragma once

#include "operand.h"

namespace flashgrad {

Tensor cat(const Tensors& parts, Dim dim = 0);
Tensor stack(const Tensors& parts, Dim dim = 0);
/// Views of `size` each; the last may be shorter.
Tensors split(const Tensor& x, int64_t size, Dim dim = 0);
Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, Dim dim = 0);
Tensors chunk(const Tensor& x, int64_t chunks, Dim dim = 0);
Tensors unbind(const Tensor& x, Dim dim = 0);
/// `amounts` holds (before, after) for the last dimension, then for the one before it, and so on. Negative ones cut.
Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, Number value = 0);
Tensor repeat(const Tensor& x, const Shape& repeats);
Tensor repeat_interleave(const Tensor& x, int64_t repeats, Dim dim);

}  // namespace flashgrad
