// --architecture unet: U-Net skip connections from early blocks to late ones, and a token embedding added to each
// block's attention values (modded-nanogpt).
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct UNet : gpt::Stack {
  using Stack::Stack;
  int64_t skips = config.layers / 2;
  fg::Tensor& skip_gains = parameter("skip_gains", fg::zeros({skips}));
  fg::Tensor& value_gains = parameter("value_gains", fg::full({config.layers}, 0.5));
  fg::nn::Embedding& values = add_embedding("values", config.kv_width());

  void forward(gpt::Residual& x, const gpt::Blocks& blocks, const gpt::Pass& pass) const override {
    const fg::Tensor embedded = values(pass.ids);
    fg::Tensors early;
    for (int64_t i = 0; i < config.layers; ++i) {
      const int64_t mirrored = config.layers - 1 - i;
      if (mirrored < skips) x = x.value() + skip_gains[mirrored] * early[mirrored];
      gpt::Pass with_values = pass;
      with_values.value_embedding = value_gains[i] * embedded;
      blocks[i](x, with_values);
      if (i < skips) early.push_back(x.value());
    }
  }
};

const bool has_unet = gpt::register_model({
    .name = "unet",
    .help = "modern, with U-Net skips and value embeddings",
    .base = "modern",
    .stack = gpt::make_part<UNet>,
});
