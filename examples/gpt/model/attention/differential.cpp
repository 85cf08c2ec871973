// --attention differential (Ye et al., 2024): the two halves of q and k give two attention maps, and the second, times
// a learned lambda, is subtracted from the first. Each head's output is then normalised.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>

#include <cmath>

namespace flashgrad::gpt {
namespace {

class Differential : public LayerAttention {
 public:
  explicit Differential(const AttentionSite& site)
      : first_lambda_(0.8 - 0.6 * std::exp(-0.3 * static_cast<double>(site.layer))),
        lambda_(parameter("lambda", full({site.config.heads, 1, 1}, first_lambda_))) {
    const int64_t multiple = site.config.architecture == Architecture::gpt2 ? 2 : 4;
    if (site.config.head_size() % multiple == 0) return;
    throw Error("--attention differential halves each head, so --width / --heads must be a multiple of " +
                std::to_string(multiple) + ", not " + std::to_string(site.config.head_size()));
  }

  Tensor attend(const AttentionInput& in) const override {
    const Tensor q = in.q();
    const Tensor k = in.k();
    const Tensor v = in.v();
    const auto difference = [&](const auto& of) {
      // The even and the odd elements, since RoPE pairs each element with one in the head's other half.
      const Tensor first = of(slice(q, -1, 0, to_end, 2), slice(k, -1, 0, to_end, 2));
      const Tensor second = of(slice(q, -1, 1, to_end, 2), slice(k, -1, 1, to_end, 2));
      return first - flashgrad::to(lambda_, second.dtype()) * second;
    };
    const auto map = [&](const Tensor& q, const Tensor& k) { return attention_weights(q, k, in.options); };
    const auto output = [&](const Tensor& q, const Tensor& k) { return attention(q, k, v, in.options); };
    if (in.wants_map()) in.set_map(difference(map));
    return join_heads(rms_norm(difference(output)) * (1 - first_lambda_));
  }

 private:
  double first_lambda_;
  Tensor& lambda_;
};

}  // namespace

AttentionKind differential_attention() {
  return {.name = "differential",
          .help = "the difference of two softmax attention maps",
          .make = [](const AttentionSite& site) { return std::make_unique<Differential>(site); }};
}

}  // namespace flashgrad::gpt
