#include "layers.h"

#include <cmath>

#include "../autograd/recomputation.h"
#include "../kernels/check.h"
#include "../ops/in_place.h"
#include "../ops/indexing.h"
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

Tensor new_bias(const Tensor& weight, bool wanted) {
  return wanted ? uniform_for_fan_in({weight.size(0)}, weight.numel() / weight.size(0)) : Tensor();
}

Shape conv_weight_shape(int64_t in_channels, int64_t out_channels, Size2d kernel, int64_t groups) {
  detail::check(groups > 0 && in_channels % groups == 0 && out_channels % groups == 0,
                "Conv2d: {} and {} channels cannot form {} groups", in_channels, out_channels, groups);
  return positive("Conv2d", {out_channels, in_channels / groups, kernel.height, kernel.width});
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : weight(parameter("weight", new_weight(positive("Linear", {out_features, in_features})))),
      bias(parameter("bias", new_bias(weight, options.bias))),
      activation_(options.activation) {}

Embedding::Embedding(int64_t count, int64_t width)
    : weight(parameter("weight", randn(positive("Embedding", {count, width})))) {}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(ids, weight); }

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
  if (training()) detail::once_per_forward([&] { add_(num_batches_tracked, 1); });
  return out;
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, const NormOptions& options)
    : weight(parameter("weight", options.affine ? ones(positive("GroupNorm", {channels})) : Tensor())),
      bias(parameter("bias", options.affine && options.bias ? zeros({channels}) : Tensor())),
      groups_(groups),
      eps_(options.eps.value_or(1e-5)) {
  detail::check(groups > 0 && channels % groups == 0, "GroupNorm: {} channels cannot form {} groups", channels, groups);
}

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel, const Conv2dLayerOptions& options)
    : weight(parameter("weight", new_weight(conv_weight_shape(in_channels, out_channels, kernel, options.groups)))),
      bias(parameter("bias", new_bias(weight, options.bias))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

}  // namespace flashgrad::nn
