// Three models that are not transformers, ported line for line from peers/ported_models.py.
#pragma once

#include <flashgrad/flashgrad.h>

namespace ported {

namespace fg = flashgrad;
namespace nn = fg::nn;
using fg::none, fg::range, fg::Tensor;

struct ResidualBlock : nn::Module {
  ResidualBlock(int64_t in, int64_t out, int64_t time_width)
      : norm1(add("norm1", nn::GroupNorm(2, in))),
        norm2(add("norm2", nn::GroupNorm(2, out))),
        conv1(add("conv1", nn::Conv2d(in, out, 3, {.padding = 1}))),
        conv2(add("conv2", nn::Conv2d(out, out, 3, {.padding = 1}))),
        time(add("time", nn::Linear(time_width, out))),
        skip(in != out ? &add("skip", nn::Conv2d(in, out, 1)) : nullptr) {}
  nn::GroupNorm &norm1, &norm2;
  nn::Conv2d &conv1, &conv2;
  nn::Linear& time;
  nn::Conv2d* skip;

  Tensor operator()(const Tensor& x, const Tensor& t) const {
    const Tensor h = conv1(silu(norm1(x))) + time(t)[{range(), range(), none, none}];
    return conv2(silu(norm2(h))) + (skip ? (*skip)(x) : x);
  }
};

/// Predicts the noise in images [batch, 3, height, width] at diffusion steps [batch].
struct UNet : nn::Module {
  explicit UNet(int64_t width) : w(width) {}
  int64_t w;
  nn::Sequential& time = add("time", nn::Sequential(nn::Linear(w, 4 * w), nn::SiLU(), nn::Linear(4 * w, 4 * w)));
  nn::Conv2d& stem = add("stem", nn::Conv2d(3, w, 3, {.padding = 1}));
  ResidualBlock& down1 = add("down1", ResidualBlock(w, w, 4 * w));
  nn::Conv2d& shrink = add("shrink", nn::Conv2d(w, w, 3, {.stride = 2, .padding = 1}));
  ResidualBlock& down2 = add("down2", ResidualBlock(w, 2 * w, 4 * w));
  ResidualBlock& middle = add("middle", ResidualBlock(2 * w, 2 * w, 4 * w));
  ResidualBlock& up2 = add("up2", ResidualBlock(4 * w, w, 4 * w));
  nn::ConvTranspose2d& grow = add("grow", nn::ConvTranspose2d(w, w, 4, {.stride = 2, .padding = 1}));
  ResidualBlock& up1 = add("up1", ResidualBlock(2 * w, w, 4 * w));
  nn::Conv2d& head = add("head", nn::Conv2d(w, 3, 1));

  Tensor operator()(const Tensor& images, const Tensor& steps) const {
    const Tensor angles = steps[{range(), none}] * exp(-9.2 * arange(w / 2, like(images)) / (w / 2));
    const Tensor t = time(fg::cat({sin(angles), cos(angles)}, 1));
    const Tensor large = down1(stem(images), t);
    const Tensor small = down2(shrink(large), t);
    Tensor x = interpolate(middle(avg_pool2d(small, 2), t), {.scale_factor = 2});
    x = grow(up2(fg::cat({x, small}, 1), t));
    return head(up1(fg::cat({x, large}, 1), t));
  }
};

/// Gives each word of sentences [batch, time], which end in padding of 0, the logits of its tag.
struct Tagger : nn::Module {
  Tagger(int64_t words, int64_t width, int64_t tags)
      : embed(add("embed", nn::Embedding(words, width, {.padding_idx = 0}))),
        lstm(add("lstm", nn::LSTM(width, 2 * width, {.num_layers = 2, .bidirectional = true}))),
        head(add("head", nn::Linear(4 * width, tags))) {}
  nn::Embedding& embed;
  nn::LSTM& lstm;
  nn::Linear& head;

  Tensor operator()(const Tensor& ids) const { return head(lstm(embed(ids), {.lengths = (ids != 0).sum(1)}).output); }
};

struct GraphAttention : nn::Module {
  GraphAttention(int64_t in, int64_t heads, int64_t width)
      : project(add("project", nn::Linear(in, heads * width, {.bias = false}))),
        of_source(parameter("of_source", 0.1 * fg::randn({heads, width}))),
        of_target(parameter("of_target", 0.1 * fg::randn({heads, width}))) {}
  nn::Linear& project;
  Tensor &of_source, &of_target;

  Tensor operator()(const Tensor& x, const Tensor& edges) const {
    const Tensor source = edges[0], target = edges[1];
    const Tensor h = project(x).reshape({x.size(0), of_source.size(0), -1});
    const Tensor a = fg::einsum("nhd,hd->nh", {h, of_source}), b = fg::einsum("nhd,hd->nh", {h, of_target});
    const Tensor scores = leaky_relu(a[source] + b[target], 0.2);
    const Tensor index = target[{range(), none}].expand(scores.shape());
    const Tensor peak = scatter_reduce(zeros_like(a), 0, index, scores.detach(), "amax", {.include_self = false});
    Tensor weights = exp(scores - peak[target]);
    weights = weights / index_add(zeros_like(a), 0, target, weights)[target];
    return index_add(zeros_like(h), 0, target, weights[{fg::ellipsis, none}] * h[source]);
  }
};

/// Classifies the nodes [nodes, features] of a graph whose edges are [2, edges] (Veličković et al., 2018).
struct Gat : nn::Module {
  Gat(int64_t features, int64_t heads, int64_t width, int64_t classes)
      : first(add("first", GraphAttention(features, heads, width))),
        second(add("second", GraphAttention(heads * width, heads, classes))) {}
  GraphAttention &first, &second;

  Tensor operator()(const Tensor& x, const Tensor& edges) const {
    return second(elu(first(x, edges).flatten(1)), edges).mean(1);
  }
};

}  // namespace ported
