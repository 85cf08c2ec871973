// --attention forgetting (Lin et al., 2025): each token has a forget gate for each head, and a key's weight is
// multiplied by all the gates between it and the query. In log space that is a difference of two cumulative sums.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>

namespace flashgrad::gpt {
namespace {

class Forgetting : public LayerAttention {
 public:
  Forgetting(int64_t width, int64_t heads) : gate_(add("gate", nn::Linear(width, heads))) {}

  Tensor attend(const AttentionInput& in) const override {
    // Long sums need more bits than bfloat16 has.
    const Tensor gates = flashgrad::to(transpose(gate_(in.x)), in.x.dtype() == float64 ? float64 : float32);
    const Tensor kept = cumsum(in.remember("log_gates", logsigmoid(gates)), -1);
    AttentionInput decayed = in;
    decayed.options.score = [kept](const Expr& score, const Position& p) {
      return score + (at(kept, p.batch, p.head, p.query) - at(kept, p.batch, p.head, p.key));
    };
    return LayerAttention::attend(decayed);
  }

 private:
  nn::Linear& gate_;
};

}  // namespace

AttentionKind forgetting_attention() {
  return {.name = "forgetting",
          .help = "a learned forget gate decays earlier tokens' weights",
          .make = [](const AttentionSite& site) {
            return std::make_unique<Forgetting>(site.config.width, site.config.heads);
          }};
}

}  // namespace flashgrad::gpt
