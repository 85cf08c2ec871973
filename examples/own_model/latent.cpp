// --architecture latent: keys and values are expanded from a small latent, and only that is cached (DeepSeek-V2).
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct LatentAttention : gpt::Attention {
  using Attention::Attention;
  int64_t rank = std::max<int64_t>(config.width / config.setting<int64_t>("compression"), 1);
  fg::nn::Linear& query = add_input("query", config.width, config.attention_width());
  fg::nn::Linear& compress = add_input("compress", config.width, rank);
  fg::nn::Linear& expand = add_input("expand", rank, 2 * config.kv_width(), 2);
  fg::nn::Linear& mix = add_output("mix", config.attention_width(), config.width);

  fg::Tensor forward(const fg::Tensor& x, const gpt::Pass& pass) const override {
    const auto as_heads = [&](const fg::Tensor& t) { return fg::unflatten(t, 2, {-1, config.head_size()}); };
    const fg::Tensor latents = pass.remember("latents", fg::rms_norm(compress(x)));  // with the cached ones
    const fg::Tensors keys_and_values = fg::chunk(as_heads(expand(latents)), 2, 2);
    const fg::Tensor q = rope(as_heads(query(x)), pass).transpose(1, 2);
    const fg::Tensor k = rope(keys_and_values[0], 0).transpose(1, 2);
    const fg::Tensor v = keys_and_values[1].transpose(1, 2);
    return mix(gpt::join_heads(fg::attention(q, k, v, attention_options(pass))));
  }
};

const bool has_latent = gpt::register_model({
    .name = "latent",
    .help = "modern, with multi-head latent attention",
    .base = "modern",
    .settings = {{.name = "compression", .help = "width / the latent's size", .by_default = 2, .least = 1}},
    .attention = gpt::make_part<LatentAttention>,
});
