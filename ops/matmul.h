#pragma once

#include "operand.h"

namespace flashgrad {

/// Matrix multiplication of floating tensors, broadcast over leading dimensions. A vector counts as a row on the left
/// and as a column on the right. float32 runs in full precision, not TF32.
Tensor matmul(const Tensor& a, const Tensor& b);
/// beta * input + alpha * matmul(a, b), for a [batch, m, k] and b [batch, k, n].
Tensor baddbmm(const Tensor& input, const Tensor& a, const Tensor& b, double beta = 1, double alpha = 1);

/// `swiglu` gives silu(first half) * second half, and so half as many outputs.
enum class Activation : unsigned char { none, gelu, relu_squared, swiglu };

/// activation(x weight^T + bias), for x [..., in], weight [out, in] and an optional bias [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Activation activation = Activation::none);

struct FeedForwardOptions {
  Activation activation = Activation::gelu;
  Tensor up_bias, down_bias;
};

/// An MLP: linear(linear(x, up, up_bias, activation), down, down_bias). GELU or the squared ReLU is fused into the
/// matmuls, in backward too. It has no higher-order gradients.
Tensor feed_forward(const Tensor& x, const Tensor& up, const Tensor& down, const FeedForwardOptions& options = {});

}  // namespace flashgrad
