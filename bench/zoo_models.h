// Eight models as a user writes them from their papers, in plain ops. peers/zoo_models.py has the same ones.
#pragma once

#include <flashgrad/flashgrad.h>

namespace zoo {

namespace fg = flashgrad;
namespace nn = fg::nn;
using fg::Tensor;

inline nn::Linear linear(int64_t in, int64_t out) { return {in, out, {.bias = false}}; }
inline Tensor rms(const Tensor& x) { return x * fg::rsqrt(fg::mean(x * x, -1, true) + 1e-6); }

/// Causal attention with RoPE, on heads of size 64.
struct Attention : nn::Module {
  Attention(int64_t width, int64_t time)
      : qkv(add("qkv", linear(width, 3 * width))),
        mix(add("mix", linear(width, width))),
        angles(buffer("angles", fg::unsqueeze(fg::arange(time) * 1.0, 1) * fg::exp(fg::arange(32) * -0.2878))) {}
  nn::Linear &qkv, &mix;
  Tensor& angles;

  fg::Tensors heads(const Tensor& x) const {
    return fg::chunk(fg::transpose(fg::unflatten(qkv(x), 2, {-1, 64}), 1, 2), 3, 1);
  }
  Tensor rope(const Tensor& x) const {
    const Tensor c = fg::to(fg::cos(angles), x.dtype()), s = fg::to(fg::sin(angles), x.dtype());
    const fg::Tensors half = fg::chunk(x, 2, -1);
    return fg::cat({half[0] * c - half[1] * s, half[0] * s + half[1] * c}, -1);
  }
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v) const {
    return mix(fg::flatten(fg::transpose(fg::attention(rope(q), rope(k), v, {.causal = true}), 1, 2), 2));
  }
  Tensor operator()(const Tensor& x) const {
    const fg::Tensors h = heads(x);
    return attend(h[0], h[1], h[2]);
  }
};

struct LlamaBlock : nn::Module {
  LlamaBlock(int64_t width, int64_t time)
      : attention(add("attention", Attention(width, time))),
        gate(add("gate", linear(width, 3 * width))),
        up(add("up", linear(width, 3 * width))),
        down(add("down", linear(3 * width, width))),
        gain1(parameter("gain1", fg::ones({width}))),
        gain2(parameter("gain2", fg::ones({width}))) {}
  Attention& attention;
  nn::Linear &gate, &up, &down;
  Tensor &gain1, &gain2;

  Tensor operator()(Tensor x, const Tensor&) const {
    x = x + attention(rms(x) * gain1);
    const Tensor h = rms(x) * gain2;
    return x + down(fg::silu(gate(h)) * up(h));
  }
};

/// Learned skips from the embedding, normalised queries and keys, values mixed with the embedding, a squared ReLU.
struct SpeedrunBlock : nn::Module {
  SpeedrunBlock(int64_t width, int64_t time)
      : attention(add("attention", Attention(width, time))),
        up(add("up", linear(width, 4 * width))),
        down(add("down", linear(4 * width, width))),
        mixes(parameter("mixes", fg::full({3}, 0.5))) {}
  Attention& attention;
  nn::Linear &up, &down;
  Tensor& mixes;

  Tensor operator()(Tensor x, const Tensor& first) const {
    const fg::Tensors m = fg::unbind(fg::to(mixes, x.dtype()));
    x = m[0] * x + m[1] * first;
    const fg::Tensors h = attention.heads(rms(x));
    const Tensor embedded = fg::transpose(fg::unflatten(first, 2, {-1, 64}), 1, 2);
    x = x + attention.attend(rms(h[0]), rms(h[1]), h[2] + m[2] * embedded);
    return x + down(fg::square(fg::relu(up(rms(x)))));
  }
};

/// Each of 8 experts picks the quarter of the tokens that suit it best.
struct ExpertsBlock : nn::Module {
  ExpertsBlock(int64_t width, int64_t time)
      : attention(add("attention", Attention(width, time))),
        router(add("router", linear(width, 8))),
        up(parameter("up", 0.02 * fg::randn({8, width, 2 * width}))),
        down(parameter("down", 0.02 * fg::randn({8, 2 * width, width}))) {}
  Attention& attention;
  nn::Linear& router;
  Tensor &up, &down;

  Tensor operator()(Tensor x, const Tensor&) const {
    x = x + attention(rms(x));
    const Tensor rows = fg::flatten(rms(x), 0, 1);
    const auto [shares, picks] =
        fg::topk(fg::transpose(fg::softmax(fg::to(router(rows), fg::float32))), rows.size(0) / 4);
    const Tensor taken = fg::unflatten(fg::index_select(rows, 0, fg::flatten(picks)), 0, {8, -1});
    const Tensor made = fg::matmul(fg::gelu(fg::matmul(taken, up)), down);
    const Tensor weighed = fg::flatten(made * fg::to(fg::unsqueeze(shares, -1), made.dtype()), 0, 1);
    const Tensor places = fg::expand(fg::reshape(picks, {-1, 1}), weighed.shape());
    return fg::reshape(fg::scatter_add(fg::flatten(x, 0, 1), 0, places, weighed), x.shape());
  }
};

struct GruBlock : nn::Module {
  GruBlock(int64_t width, int64_t)
      : input(add("input", linear(width, 3 * width))), past(add("past", linear(width, 3 * width))) {}
  nn::Linear &input, &past;

  Tensor operator()(const Tensor& x, const Tensor&) const {
    fg::Tensors states = {fg::zeros_like(fg::select(x, 1, 0))};
    for (const Tensor& now : fg::unbind(input(x), 1)) {
      const fg::Tensors a = fg::chunk(now, 3, -1), b = fg::chunk(past(states.back()), 3, -1);
      const Tensor keep = fg::sigmoid(a[0] + b[0]);
      states.push_back(keep * states.back() + (1 - keep) * fg::tanh(a[1] + fg::sigmoid(a[2] + b[2]) * b[1]));
    }
    return x + fg::stack(fg::Tensors(states.begin() + 1, states.end()), 1);
  }
};

/// x, `steps` later along the time dimension, with `value` before its start.
inline Tensor delayed(const Tensor& x, int64_t steps, double value = 0) {
  std::vector<int64_t> amounts(2 * x.dim() - 2);
  amounts[amounts.size() - 2] = steps;
  return fg::pad(fg::slice(x, 1, 0, -steps), amounts, value);
}

/// A selective state space layer, with a causal convolution by shifts and a scan by doubling.
struct MambaBlock : nn::Module {
  static constexpr int64_t state = 4;

  MambaBlock(int64_t width, int64_t)
      : in(add("in", linear(width, 2 * width))),
        select(add("select", linear(width, width + 2 * state))),
        out(add("out", linear(width, width))),
        taps(parameter("taps", 0.3 * fg::randn({4, width}))),
        log_decay(parameter("log_decay", fg::rand({width, state}))),
        skip(parameter("skip", fg::ones({width}))) {}
  nn::Linear &in, &select, &out;
  Tensor &taps, &log_decay, &skip;

  Tensor operator()(const Tensor& x, const Tensor&) const {
    const fg::Tensors halves = fg::chunk(in(rms(x)), 2, -1), tap = fg::unbind(taps);
    Tensor u = halves[0] * tap[0];
    for (int64_t back = 1; back < 4; ++back) u = u + delayed(halves[0], back) * tap[back];
    u = fg::silu(u);
    const fg::Tensors chosen = fg::split(select(u), {x.size(2), state, state}, -1);
    const Tensor step = fg::unsqueeze(fg::softplus(chosen[0]), -1);
    Tensor decay = fg::exp(step * -fg::exp(log_decay));
    Tensor h = step * fg::unsqueeze(u, -1) * fg::unsqueeze(chosen[1], 2);
    for (int64_t span = 1; span < x.size(1); span *= 2) {
      h = h + decay * delayed(h, span);
      if (2 * span < x.size(1)) decay = decay * delayed(decay, span, 1);
    }
    return x + out((fg::sum(h * fg::unsqueeze(chosen[2], 2), -1) + skip * u) * fg::silu(halves[1]));
  }
};

template <class Block>
struct Language : nn::Module {
  Language(int64_t layers, int64_t width, int64_t time, int64_t vocabulary, double cap = 0)
      : tokens(add("tokens", nn::Embedding(vocabulary, width))),
        blocks(add("blocks", nn::ModuleList<Block>(layers, [&](int64_t) { return Block(width, time); }))),
        head(add("head", linear(width, vocabulary))),
        cap(cap) {}
  nn::Embedding& tokens;
  nn::ModuleList<Block>& blocks;
  nn::Linear& head;
  double cap;

  Tensor operator()(const Tensor& ids) const {
    const Tensor first = tokens(ids);
    Tensor x = first;
    for (const Block& block : blocks) x = block(x, first);
    const Tensor logits = head(rms(x));
    return cap > 0 ? cap * fg::tanh(logits / cap) : logits;
  }
};

struct VitBlock : nn::Module {
  explicit VitBlock(int64_t width)
      : norm1(add("norm1", nn::LayerNorm(width))),
        norm2(add("norm2", nn::LayerNorm(width))),
        attention(add("attention", nn::SelfAttention(width, width / 64))),
        up(add("up", nn::Linear(width, 4 * width))),
        down(add("down", nn::Linear(4 * width, width))) {}
  nn::LayerNorm &norm1, &norm2;
  nn::SelfAttention& attention;
  nn::Linear &up, &down;

  Tensor operator()(Tensor x) const {
    x = x + attention(norm1(x));
    return x + down(fg::dropout(fg::gelu_exact(up(norm2(x))), 0.1));
  }
};

inline nn::Sequential vit(int64_t layers, int64_t width) {
  nn::Sequential model(nn::Conv2d(3, width, 4, {.stride = 4}),
                       [](const Tensor& x) { return fg::transpose(fg::flatten(x, 2)); });
  for (int64_t layer = 0; layer < layers; ++layer) model.push_back(VitBlock(width));
  model.push_back(nn::Sequential([](const Tensor& x) { return fg::mean(x, 1); }, nn::Linear(width, 10)));
  return model;
}

/// A layer of a Kolmogorov-Arnold network: each edge is a learned sum of 8 Gaussian bumps, beside a SiLU.
struct KanLayer : nn::Module {
  KanLayer(int64_t in, int64_t out)
      : bumps(add("bumps", linear(8 * in, out))),
        base(add("base", nn::Linear(in, out))),
        centres(buffer("centres", fg::linspace(-2, 2, 8))) {}
  nn::Linear &bumps, &base;
  Tensor& centres;

  Tensor operator()(const Tensor& x) const {
    const Tensor normal = (x - fg::mean(x, -1, true)) / fg::sqrt(fg::var(x, -1, {.keepdim = true}) + 1e-5);
    const Tensor basis = fg::exp(-fg::square((fg::unsqueeze(normal, -1) - centres) * 1.75));
    return bumps(fg::flatten(basis, -2)) + base(fg::silu(x));
  }
};

/// On runs of 48 neighbouring pixels, whose features are averaged.
inline nn::Sequential kan(int64_t layers, int64_t width) {
  nn::Sequential model([](const Tensor& x) { return fg::reshape(x, {x.size(0), -1, 48}); }, KanLayer(48, width));
  for (int64_t layer = 1; layer < layers; ++layer) model.push_back(KanLayer(width, width));
  model.push_back(nn::Sequential([](const Tensor& x) { return fg::mean(x, 1); }, KanLayer(width, 10)));
  return model;
}

inline nn::Sequential convolution(int64_t in, int64_t out) {
  return nn::Sequential(nn::Conv2d(in, out, 3, {.padding = 1, .bias = false}), nn::BatchNorm(out), nn::ReLU());
}

struct Stage : nn::Module {
  Stage(int64_t in, int64_t out)
      : down(add("down", nn::Sequential(convolution(in, out), nn::MaxPool2d(2)))),
        branch(add("branch", nn::Sequential(convolution(out, out), convolution(out, out)))) {}
  nn::Sequential &down, &branch;

  Tensor operator()(const Tensor& input) const {
    const Tensor x = down(input);
    return x + branch(x);
  }
};

inline nn::Sequential resnet(int64_t width) {
  return nn::Sequential(
      convolution(3, width), Stage(width, 2 * width), Stage(2 * width, 4 * width),
      [](const Tensor& x) {
        return fg::mean(x, {2, 3});
      },
      nn::Linear(4 * width, 10));
}

}  // namespace zoo
