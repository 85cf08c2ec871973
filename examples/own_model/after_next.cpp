// --architecture after-next: multi-token prediction. Training also predicts token t + 2 (Gloeckle et al., 2024).
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct AfterNext : gpt::Loss {
  using Loss::Loss;
  fg::nn::Linear& ahead = add_input("ahead", config.width, config.width);

  fg::Tensor forward(const fg::Tensor& features, const gpt::OutputLayer& output,
                     const gpt::Batch& batch) const override {
    // Shift the targets left by one. Ignore those that would cross the end of a row, or of a packed document.
    const auto from_next = [](const fg::Tensor& x, double last) { return fg::pad(fg::slice(x, 1, 1), {0, 1}, last); };
    fg::Tensor targets = from_next(batch.targets, gpt::Batch::padding);
    if (batch.positions.defined())
      targets = fg::masked_fill(targets, from_next(batch.positions, 0) == 0, gpt::Batch::padding);

    // Sum and divide by all positions, since a mean over no targets would be NaN.
    const fg::Tensor total = output.cross_entropy(fg::rms_norm(ahead(features)), targets, fg::Reduction::sum);
    gpt::add_loss("after next",
                  total * (config.setting<double>("after-next-weight") / static_cast<double>(targets.numel())));
    return output.cross_entropy(features, batch.targets);
  }
};

const bool has_after_next = gpt::register_model({
    .name = "after-next",
    .help = "modern, with a second loss on the token after next",
    .base = "modern",
    .settings = {{.name = "after-next-weight", .help = "multiplies that loss", .by_default = 0.3, .least = 0}},
    .loss = gpt::make_part<AfterNext>,
});
