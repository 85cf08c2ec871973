// --architecture parallel: attention and the MLP read the same input, as in GPT-J and PaLM.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct ParallelBlock : gpt::Block {
  using Block::Block;

  void forward(gpt::Residual& x, const gpt::Pass& pass) const override {
    const fg::Tensor normalized = norm1(x);
    x += attention(normalized, pass);
    x += mlp(normalized, pass);
  }
};

const bool has_parallel = gpt::register_model({
    .name = "parallel",
    .help = "modern, with attention and the MLP side by side",
    .base = "modern",
    .block = gpt::make_part<ParallelBlock>,
});
