// The standard layers, with PyTorch's parameter names and initial distributions.
#pragma once

#include "../ops/convolution.h"
#include "../ops/indexing.h"
#include "../ops/matmul.h"
#include "../ops/normalization.h"
#include "../ops/random.h"
#include "../ops/unary.h"
#include "../ops/views.h"
#include "module.h"

namespace flashgrad::nn {

struct LinearOptions {
  bool bias = true;
  Activation activation = Activation::none;  ///< fused into the matmul
};

class Linear : public Module {
 public:
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options = {});
  /// Uses these tensors as its parameters, and draws no random numbers. The bias may be undefined.
  Linear(Tensor weight, Tensor bias, Activation activation = Activation::none);
  virtual Tensor operator()(const Tensor& x) const { return linear(x, weight, bias, activation_); }

  Tensor& weight;  ///< [out_features, in_features]
  Tensor& bias;

 protected:
  Activation activation() const { return activation_; }

 private:
  Activation activation_;
};

/// LoRA (Hu et al., 2021): freezes a Linear and learns a low-rank update, weight + (alpha / rank) lora_b lora_a, which
/// starts at zero. With a 16-bit base, the output has the base's dtype. With rank 0, it is just the Linear, unfrozen.
class LoraLinear : public Linear {
 public:
  /// `alpha` defaults to the rank.
  LoraLinear(Linear base, int64_t rank, std::optional<double> alpha = {});
  Tensor operator()(const Tensor& x) const override;

  /// The weight with the update added, for an equivalent plain Linear, in at least float32.
  Tensor merged_weight() const;

  Tensor& lora_a;  ///< [rank, in_features]
  Tensor& lora_b;  ///< [out_features, rank]

 private:
  double scale_;
};

class Embedding : public Module {
 public:
  /// The row of `padding_idx` starts as zeros.
  Embedding(int64_t count, int64_t width, const EmbeddingOptions& options = {});
  /// Uses this tensor as its parameter, and draws no random numbers.
  explicit Embedding(Tensor weight, const EmbeddingOptions& options = {});
  Tensor operator()(const Tensor& ids) const;

  Tensor& weight;

 private:
  EmbeddingOptions options_;
};

struct NormOptions {
  bool affine = true;         ///< whether there are parameters at all
  bool bias = true;           ///< RMSNorm never has one
  std::optional<double> eps;  ///< by default 1e-5, or 1e-6 for RMSNorm
};

/// What LayerNorm and RMSNorm share.
class Norm : public Module {
 public:
  Tensor operator()(const Tensor& x) const;
  /// x + dropout(branch) and its norm, fused. Dropout acts in training mode only.
  AddNormResult add_and_normalize(const Tensor& x, const Tensor& branch, double dropout = 0) const;

  Tensor& weight;
  Tensor& bias;

 protected:
  Norm(int64_t width, const NormOptions& options, bool rms);

 private:
  bool rms_;
  double eps_;
};

struct LayerNorm : Norm {
  explicit LayerNorm(int64_t width, const NormOptions& options = {}) : Norm(width, options, false) {}
};

struct RMSNorm : Norm {
  explicit RMSNorm(int64_t width, const NormOptions& options = {}) : Norm(width, options, true) {}
};

struct BatchNormLayerOptions {
  bool affine = true;
  double momentum = 0.1;
  double eps = 1e-5;
};

/// For [batch, channels, ...] of any rank. In eval mode it uses its running statistics.
class BatchNorm : public Module {
 public:
  explicit BatchNorm(int64_t channels, const BatchNormLayerOptions& options = {});
  Tensor operator()(const Tensor& x) const;

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 private:
  BatchNormLayerOptions options_;
};

class GroupNorm : public Module {
 public:
  GroupNorm(int64_t groups, int64_t channels, const NormOptions& options = {});
  Tensor operator()(const Tensor& x) const { return group_norm(x, groups_, weight, bias, eps_); }

  Tensor& weight;
  Tensor& bias;

 private:
  int64_t groups_;
  double eps_;
};

class Dropout : public Module {
 public:
  explicit Dropout(double rate = 0.5) : rate_(rate) {}
  Tensor operator()(const Tensor& x) const { return dropout(x, rate_, training()); }

 private:
  double rate_;
};

struct Conv2dLayerOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel, const Conv2dLayerOptions& options = {});
  Tensor operator()(const Tensor& x) const { return conv2d(x, weight, bias, options_); }

  Tensor& weight;
  Tensor& bias;

 private:
  Conv2dOptions options_;
};

struct ConvTranspose2dLayerOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  int64_t groups = 1;
  bool bias = true;
  Size2d dilation = 1;
};

class ConvTranspose2d : public Module {
 public:
  ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
                  const ConvTranspose2dLayerOptions& options = {});
  Tensor operator()(const Tensor& x) const { return conv_transpose2d(x, weight, bias, options_); }

  Tensor& weight;  ///< [in_channels, out_channels / groups, height, width]
  Tensor& bias;

 private:
  ConvTranspose2dOptions options_;
};

struct Conv1dLayerOptions {
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  bool causal = false;
};

class Conv1d : public Module {
 public:
  Conv1d(int64_t in_channels, int64_t out_channels, int64_t taps, const Conv1dLayerOptions& options = {});
  Tensor operator()(const Tensor& x) const { return conv1d(x, weight, bias, options_); }

  Tensor& weight;
  Tensor& bias;

 private:
  Conv1dOptions options_;
};

class MaxPool2d : public Module {
 public:
  explicit MaxPool2d(Size2d window, const Pool2dOptions& options = {}) : window_(window), options_(options) {}
  Tensor operator()(const Tensor& x) const { return max_pool2d(x, window_, options_); }

 private:
  Size2d window_;
  Pool2dOptions options_;
};

class AvgPool2d : public Module {
 public:
  explicit AvgPool2d(Size2d window, const Pool2dOptions& options = {}) : window_(window), options_(options) {}
  Tensor operator()(const Tensor& x) const { return avg_pool2d(x, window_, options_); }

 private:
  Size2d window_;
  Pool2dOptions options_;
};

class AdaptiveAvgPool2d : public Module {
 public:
  explicit AdaptiveAvgPool2d(Size2d size) : size_(size) {}
  Tensor operator()(const Tensor& x) const { return adaptive_avg_pool2d(x, size_); }

 private:
  Size2d size_;
};

class Upsample : public Module {
 public:
  explicit Upsample(const InterpolateOptions& options) : options_(options) {}
  Tensor operator()(const Tensor& x) const { return interpolate(x, options_); }

 private:
  InterpolateOptions options_;
};

struct Identity : Module {
  Tensor operator()(const Tensor& x) const { return x; }
};
/// Keeps the batch dimension.
struct Flatten : Module {
  Tensor operator()(const Tensor& x) const { return flatten(x, 1); }
};
struct ReLU : Module {
  Tensor operator()(const Tensor& x) const { return relu(x); }
};
struct GELU : Module {
  Tensor operator()(const Tensor& x) const { return gelu(x); }
};
struct SiLU : Module {
  Tensor operator()(const Tensor& x) const { return silu(x); }
};
struct Tanh : Module {
  Tensor operator()(const Tensor& x) const { return tanh(x); }
};
struct Sigmoid : Module {
  Tensor operator()(const Tensor& x) const { return sigmoid(x); }
};

}  // namespace flashgrad::nn
