// --attention delta: the gated delta rule (Yang et al., 2024), a linear attention with a recurrent state of fixed size.
// hybrid:N keeps softmax attention in every Nth layer.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>

#include <cmath>

namespace flashgrad::gpt {
namespace {

class Delta : public LayerAttention {
 public:
  explicit Delta(const ModelConfig& config) : gates_(add("gates", nn::Linear(config.width, 2 * config.heads))) {
    // The heads' initial decay times range from a few tokens to a few dozen.
    const NoGrad no_grad;
    copy_(narrow(gates_.bias, 0, 0, config.heads), linspace(0, 3, config.heads));
  }

  Tensor attend(const AttentionInput& in) const override {
    const Tensors gates =
        chunk(flashgrad::to(transpose(gates_(in.x)), in.x.dtype() == float64 ? float64 : float32), 2, 1);
    Tensor log_decay = logsigmoid(gates[0]);
    if (const Tensor& positions = in.item_positions(); positions.defined())
      log_decay = masked_fill(log_decay, unsqueeze(positions == 0, 1), -HUGE_VAL);
    const auto for_each_head = [&](const Tensor& x) {
      return x.size(1) == in.heads ? x : repeat_interleave(x, in.heads / x.size(1), 1);
    };
    // With unit-norm keys, an update erases exactly what the key reads.
    const Tensor k = rms_norm(in.new_k()) * (1 / std::sqrt(in.qkv.size(3)));
    Tensor& state = in.state()["state"];
    const auto [output, after] = linear_attention(in.q(), for_each_head(k), for_each_head(in.new_v()),
                                                  {.log_decay = log_decay, .beta = sigmoid(gates[1]), .state = state});
    if (in.decoding()) state = after;
    return flatten(rms_norm(transpose(output, 1, 2)), 2);
  }

 private:
  nn::Linear& gates_;
};

}  // namespace

AttentionKind delta_attention() {
  return {.name = "delta",
          .help = "the gated delta rule: a state of fixed size, and no softmax",
          .make = [](const AttentionSite& site) { return std::make_unique<Delta>(site.config); }};
}

AttentionKind hybrid_attention() {
  return {.name = "hybrid",
          .argument = {.label = "N", .whole = true},
          .help = "delta, but every Nth layer is causal",
          .make = [](const AttentionSite& site) -> std::unique_ptr<LayerAttention> {
            if ((site.layer + 1) % static_cast<int64_t>(site.argument) == 0) return fixed_attention({});
            return std::make_unique<Delta>(site.config);
          }};
}

}  // namespace flashgrad::gpt
