#pragma once

#include "../tensor/generator.h"
#include "creation.h"

namespace flashgrad {

/// Uniform in [0, 1). A generator's state gives the same numbers on every device, except that `randn` may differ in the
/// last bit.
Tensor rand(const Shape& shape, const TensorOptions& options = {}, const Generator& generator = default_generator());
Tensor randn(const Shape& shape, const TensorOptions& options = {}, const Generator& generator = default_generator());
inline Tensor rand_like(const Tensor& x, const Generator& generator = default_generator()) {
  return rand(x.shape(), like(x), generator);
}
inline Tensor randn_like(const Tensor& x, const Generator& generator = default_generator()) {
  return randn(x.shape(), like(x), generator);
}
/// Uniform in [low, high); int64 by default.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options = {},
               const Generator& generator = default_generator());
Tensor randperm(int64_t count, const TensorOptions& options = {}, const Generator& generator = default_generator());

/// Draws `samples` indices from each row of non-negative weights [classes] or [rows, classes]. It waits for a GPU to
/// check the weights, so it cannot be captured.
Tensor multinomial(const Tensor& weights, int64_t samples, bool replacement = false,
                   const Generator& generator = default_generator());

/// Zeroes each element with probability `rate`, rounded to a multiple of 2^-16, and scales up the rest.
Tensor dropout(const Tensor& x, double rate, bool training = true, const Generator& generator = default_generator());

}  // namespace flashgrad
