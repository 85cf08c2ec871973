// Each part of the built-in GPTs, rewritten in plain ops as a user would. The tests check that they train like the
// built-in parts, and `flashgrad-bench parts` times them.
#pragma once

#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace flashgrad::restated {

using gpt::Architecture;
using gpt::Pass;

struct PlainMlp : gpt::Mlp {
  using Mlp::Mlp;
  nn::Linear* gate =
      config.architecture == Architecture::llama ? &add_input("gate", config.width, config.hidden_width()) : nullptr;
  nn::Linear& up = add_input("up", config.width, config.hidden_width());
  nn::Linear& down = add_output("down", config.hidden_width(), config.width);

  Tensor forward(const Tensor& x, const Pass& /*pass*/) const override {
    if (gate != nullptr) return down(silu((*gate)(x)) * up(x));
    return down(config.architecture == Architecture::gpt2 ? gelu(up(x)) : square(relu(up(x))));
  }
};

struct PlainAttention : gpt::Attention {
  using Attention::Attention;
  nn::Linear& q = add_input("q", config.width, config.attention_width());
  nn::Linear& k = add_input("k", config.width, config.kv_width());
  nn::Linear& v = add_input("v", config.width, config.kv_width());
  gpt::Heads& heads = add_heads();
  nn::Linear& mix = add_output("mix", config.attention_width(), config.width);

  Tensor forward(const Tensor& x, const Pass& pass) const override {
    return mix(heads(x, cat({q(x), k(x), v(x)}, -1), pass));
  }
};

struct PlainBlock : gpt::Block {
  using Block::Block;
  void forward(gpt::Residual& stream, const Pass& pass) const override {
    Tensor x = stream.value();
    x = x + dropout(attention(norm1(x), pass), config.dropout, training());
    stream = x + dropout(mlp(norm2(x), pass), config.dropout, training());
  }
};

struct PlainStack : gpt::Stack {
  using Stack::Stack;
  void forward(gpt::Residual& x, const gpt::Blocks& blocks, const Pass& pass) const override {
    for (const gpt::Block& block : blocks) {
      block(x, pass);
      x = x.value();
    }
  }
};

struct PlainLoss : gpt::Loss {
  using Loss::Loss;
  Tensor forward(const Tensor& features, const gpt::OutputLayer& output, const gpt::Batch& batch) const override {
    return -mean(gather(log_softmax(output.logits(features), -1), -1, unsqueeze(batch.targets, -1)));
  }
};

struct PlainAdamW : nn::Optimizer {
  explicit PlainAdamW(const gpt::OptimizerSite& site)
      : Optimizer("PlainAdamW", {"mean", "square"}), groups(site.groups) {
    for (const gpt::ParameterGroup& group : groups) add_group(group.parameters, group.lr);
  }
  std::vector<gpt::ParameterGroup> groups;

  void update(const std::vector<std::vector<const Slot*>>& slots) override {
    for (const auto& group : slots) {
      if (group.empty()) continue;
      // These scalars are the same for the whole group.
      const Slot& first = *group[0];
      const auto scalar = [&](const Tensor& x) { return flashgrad::to(x, first.parameter.dtype()); };
      const Tensor step_size = scalar(lr_tensor(first) / (1 - pow(0.9, updates_tensor(first))));
      const Tensor unbiased = scalar(1 / (1 - pow(0.99, updates_tensor(first))));
      const Tensor kept = scalar(1 - lr_tensor(first) * groups[first.group].weight_decay);
      for (const Slot* slot : group) {
        const Tensor &weight = slot->parameter, &m = slot->moments[0], &v = slot->moments[1];
        copy_(m, lerp(m, weight.grad(), 0.1));
        copy_(v, lerp(v, square(weight.grad()), 0.01));
        copy_(weight, kept * weight - step_size * m / (sqrt(v * unbiased) + 1e-8));
      }
    }
  }
};

/// Registers --architecture "gpt2-mlp", "llama-block" and so on, and --optimizer "plain-adamw" and "plain-muon".
inline bool register_all() {
  for (const std::string base : {"gpt2", "modern", "llama"}) {
    gpt::register_model({.name = base + "-mlp", .base = base, .mlp = gpt::make_part<PlainMlp>});
    gpt::register_model({.name = base + "-attention", .base = base, .attention = gpt::make_part<PlainAttention>});
    gpt::register_model({.name = base + "-block", .base = base, .block = gpt::make_part<PlainBlock>});
    gpt::register_model({.name = base + "-stack", .base = base, .stack = gpt::make_part<PlainStack>});
    gpt::register_model({.name = base + "-loss", .base = base, .loss = gpt::make_part<PlainLoss>});
  }
  const auto plain = [](const gpt::OptimizerSite& site) { return std::make_unique<PlainAdamW>(site); };
  gpt::register_optimizer({.name = "plain-adamw", .make = plain});
  return gpt::register_optimizer({.name = "plain-muon", .make = plain, .make_for_matrices = gpt::make_muon});
}

}  // namespace flashgrad::restated
