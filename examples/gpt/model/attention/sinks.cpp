// --attention sinks (Xiao et al., 2023), in the learned form: each head's softmax has an extra logit with no value.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>

namespace flashgrad::gpt {
namespace {

class Sinks : public LayerAttention {
 public:
  explicit Sinks(int64_t heads) : sinks_(parameter("sinks", zeros({heads}))) {}

  Tensor attend(const AttentionInput& in) const override {
    const auto [output, lse] = attention_with_lse(in.q(), in.k(), in.v(), in.options);
    // The real keys' share of the softmax is exp(lse) / (exp(lse) + exp(sink)), where lse is their log-sum-exp.
    const Tensor share = unsqueeze(sigmoid(lse - unsqueeze(sinks_, 1)), -1);
    if (in.wants_map()) in.set_map(attention_weights(in.q(), in.k(), in.options) * share);
    return join_heads(output * flashgrad::to(share, output.dtype()));
  }

 private:
  Tensor& sinks_;
};

}  // namespace

AttentionKind sink_attention() {
  return {.name = "sinks",
          .help = "each head learns a score for attending to nothing",
          .make = [](const AttentionSite& site) { return std::make_unique<Sinks>(site.config.heads); }};
}

}  // namespace flashgrad::gpt
