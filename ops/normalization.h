// Normalisation layers as functions, vector norms, and RoPE.
#pragma once

#include "../tensor/generator.h"
#include "operand.h"

namespace flashgrad {

/// These two normalise the last dimension only. `weight` and `bias` are optional.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);

struct AddNormOptions {
  Tensor weight;
  Tensor bias;
  bool rms = false;
  double eps = 1e-5;
  double dropout = 0;
  Generator generator = default_generator();
};

struct AddNormResult {
  Tensor sum;         ///< x + dropout(branch)
  Tensor normalized;  ///< its layer or RMS norm
};

/// A residual addition with dropout, and the next block's norm, as one kernel in each direction.
AddNormResult add_norm(const Tensor& x, const Tensor& branch, const AddNormOptions& options = {});

struct BatchNormOptions {
  /// Each is optional, and [channels]. Training updates the running statistics in place, except in a channel whose
  /// batch statistics are not finite. Evaluation normalises with them.
  Tensor weight, bias, running_mean, running_var;
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
};

/// Normalises each channel of x [batch, channels, ...] over all its other dimensions.
Tensor batch_norm(const Tensor& x, const BatchNormOptions& options = {});
/// Normalises each sample of x [batch, channels, ...] in `groups` groups of channels.
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// sum(|x|^ord)^(1 / ord), for any order, computed so that the powers do not overflow. Order 0 counts the nonzero
/// elements, and plus and minus infinity give the largest and the smallest magnitude.
Tensor vector_norm(const Tensor& x, double ord = 2, const Dims& dims = {}, KeepDim keepdim = false);
/// The order comes before the dimensions.
Tensor vector_norm(const Tensor& x, std::initializer_list<int> dims, KeepDim keepdim = false) = delete;

struct NormalizeOptions {
  double p = 2;
  Dims dim = 1;
  double eps = 1e-12;
};

/// x / max(vector_norm(x, p, dim), eps)
Tensor normalize(const Tensor& x, const NormalizeOptions& options = {});

struct RotaryOptions {
  int64_t offset = 0;  ///< the position of the first time step
  double base = 10000;
  bool normalize = false;  ///< RMS-normalises each head first
  double eps = 1e-6;
  /// How many heads are rotated; by default, all. The rest pass through, which suits packed queries, keys and values.
  std::optional<int64_t> heads;
  /// [time] or [batch, time], in place of 0, 1, 2 and so on. The offset is added to them, and they get no gradient.
  Tensor positions{};
  /// size / 2 frequencies, in radians per position, in place of the powers of `base`.
  std::vector<double> frequencies{};
};

/// RoPE on x [batch, time, heads, size]: elements i and i + size / 2 are rotated by position * base^(-2i / size). It
/// has no higher-order gradients.
Tensor rotary(const Tensor& x, const RotaryOptions& options = {});

}  // namespace flashgrad
