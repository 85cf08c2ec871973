#include "layers.h"

#include <cmath>

#include "../autograd/engine.h"
#include "../kernels/check.h"
#include "../ops/arithmetic.h"
#include "../ops/in_place.h"
#include "../ops/matmul_support.h"
#include "init.h"

namespace flashgrad::nn {
namespace {

Shape positive(const char* layer, const Shape& sizes) {
  detail::check(*std::min_element(sizes.begin(), sizes.end()) > 0, "{}: the sizes must be positive, not {}", layer,
                sizes);
  return sizes;
}

Tensor uniform_for_fan_in(const Shape& shape, int64_t fan_in) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  return init::uniform_(empty(shape), -bound, bound);
}

Tensor new_weight(const Shape& shape) { return uniform_for_fan_in(shape, shape.numel() / shape[0]); }

Tensor new_bias(const Tensor& weight, int64_t size, bool wanted) {
  return wanted ? uniform_for_fan_in({size}, weight.numel() / weight.size(0)) : Tensor();
}

Shape conv_weight_shape(const char* layer, int64_t in_channels, int64_t out_channels, Shape kernel, int64_t groups) {
  detail::check(groups > 0 && in_channels % groups == 0 && out_channels % groups == 0,
                "{}: {} and {} channels cannot form {} groups", layer, in_channels, out_channels, groups);
  kernel.insert(0, in_channels / groups);
  kernel.insert(0, out_channels);
  return positive(layer, kernel);
}

Tensor checked_matrix(const char* layer, Tensor weight) {
  detail::check(weight.defined() && weight.dim() == 2, "{}: the weight must be a matrix", layer);
  return weight;
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : weight(parameter("weight", new_weight(positive("Linear", {out_features, in_features})))),
      bias(parameter("bias", new_bias(weight, out_features, options.bias))),
      activation_(options.activation) {}

Linear::Linear(Tensor weight, Tensor bias, Activation activation)
    : weight(parameter("weight", checked_matrix("Linear", std::move(weight)))),
      bias(parameter("bias", std::move(bias))),
      activation_(activation) {}

LoraLinear::LoraLinear(Linear base, int64_t rank, std::optional<double> alpha)
    : Linear(std::move(base)),
      lora_a(parameter("lora_a", rank == 0 ? Tensor()
                                           : flashgrad::to(new_weight(positive("LoraLinear", {rank, weight.size(1)})),
                                                           weight.device()))),
      lora_b(parameter("lora_b", rank == 0 ? Tensor() : zeros({weight.size(0), rank}, {.device = weight.device()}))),
      scale_(alpha && rank > 0 ? *alpha / static_cast<double>(rank) : 1) {
  if (rank == 0) return;
  detail::check(activation() == Activation::none, "LoraLinear: the base cannot have a fused activation");
  if (weight.dtype() == float64) to(float64);
  for (const Tensor& frozen : {weight, bias}) {
    if (frozen.defined()) frozen.set_requires_grad(false).set_grad({});
  }
}

Tensor LoraLinear::operator()(const Tensor& x) const {
  if (!lora_a.defined()) return Linear::operator()(x);
  // The adapters stay float32 when the base has 16 bits.
  const Autocast as_the_base(detail::is_half(weight.dtype()) ? weight.dtype() : detail::modes().autocast);
  // The base runs first, so that backward reaches it last, and its matmul accumulates into the adapter's gradient of x.
  const Tensor base = Linear::operator()(x);
  const Tensor low = linear(x, lora_a);
  return detail::add_linear(base, scale_ == 1 ? low : low * scale_, lora_b);
}

Tensor LoraLinear::merged_weight() const {
  const NoGrad no_grad;
  const Autocast full_precision(float32);
  const auto wide = [dtype = weight.dtype() == float64 ? float64 : float32](const Tensor& x) {
    return flashgrad::to(detach(x), dtype);
  };
  return lora_a.defined() ? wide(weight) + matmul(wide(lora_b), wide(lora_a) * scale_) : wide(weight);
}

Embedding::Embedding(int64_t count, int64_t width, const EmbeddingOptions& options)
    : Embedding(randn(positive("Embedding", {count, width})), options) {
  if (options.padding_idx) init::zeros_(select(detach(weight), 0, *options.padding_idx));
}

Embedding::Embedding(Tensor weight, const EmbeddingOptions& options)
    : weight(parameter("weight", checked_matrix("Embedding", std::move(weight)))), options_(options) {
  const int64_t count = this->weight.size(0), padding = options.padding_idx.value_or(0);
  detail::check(padding >= -count && padding < count, "Embedding: padding_idx {} is outside the {} rows", padding,
                count);
}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(ids, weight, options_); }

Norm::Norm(int64_t width, const NormOptions& options, bool rms)
    : weight(parameter("weight", options.affine ? ones(positive(rms ? "RMSNorm" : "LayerNorm", {width})) : Tensor())),
      bias(parameter("bias", options.affine && options.bias && !rms ? zeros({width}) : Tensor())),
      rms_(rms),
      eps_(options.eps.value_or(rms ? 1e-6 : 1e-5)) {}

Tensor Norm::operator()(const Tensor& x) const {
  return rms_ ? rms_norm(x, weight, eps_) : layer_norm(x, weight, bias, eps_);
}

AddNormResult Norm::add_and_normalize(const Tensor& x, const Tensor& branch, double dropout) const {
  return add_norm(x, branch,
                  {.weight = weight, .bias = bias, .rms = rms_, .eps = eps_, .dropout = training() ? dropout : 0});
}

BatchNorm::BatchNorm(int64_t channels, const BatchNormLayerOptions& options)
    : weight(parameter("weight", options.affine ? ones(positive("BatchNorm", {channels})) : Tensor())),
      bias(parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      running_mean(buffer("running_mean", zeros(positive("BatchNorm", {channels})))),
      running_var(buffer("running_var", ones({channels}))),
      num_batches_tracked(buffer("num_batches_tracked", zeros({}, {int64}))),
      options_(options) {}

Tensor BatchNorm::operator()(const Tensor& x) const {
  Tensor out = batch_norm(x, {weight, bias, running_mean, running_var, training(), options_.momentum, options_.eps});
  if (training()) once_per_forward([&] { add_(num_batches_tracked, 1); });
  return out;
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, const NormOptions& options)
    : weight(parameter("weight", options.affine ? ones(positive("GroupNorm", {channels})) : Tensor())),
      bias(parameter("bias", options.affine && options.bias ? zeros({channels}) : Tensor())),
      groups_(groups),
      eps_(options.eps.value_or(1e-5)) {
  detail::check(groups > 0 && channels % groups == 0, "GroupNorm: {} channels cannot form {} groups", channels, groups);
}

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int64_t taps, const Conv1dLayerOptions& options)
    : weight(parameter("weight",
                       new_weight(conv_weight_shape("Conv1d", in_channels, out_channels, {taps}, options.groups)))),
      bias(parameter("bias", new_bias(weight, out_channels, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups, options.causal} {}

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel, const Conv2dLayerOptions& options)
    : weight(parameter("weight", new_weight(conv_weight_shape("Conv2d", in_channels, out_channels,
                                                              {kernel.height, kernel.width}, options.groups)))),
      bias(parameter("bias", new_bias(weight, out_channels, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

// Its weight has the shape of the reverse convolution's, and PyTorch takes the fan-in from that shape too.
ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
                                 const ConvTranspose2dLayerOptions& options)
    : weight(parameter("weight", new_weight(conv_weight_shape("ConvTranspose2d", out_channels, in_channels,
                                                              {kernel.height, kernel.width}, options.groups)))),
      bias(parameter("bias", new_bias(weight, out_channels, options.bias))),
      options_{options.stride, options.padding, options.output_padding, options.groups, options.dilation} {}

}  // namespace flashgrad::nn
