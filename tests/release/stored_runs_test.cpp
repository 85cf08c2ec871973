// The run folders under tests/fixtures/format1, which commit c43976d wrote.
#include <flashgrad/gpt/evaluation.h>

#include "program.h"

namespace flashgrad::test {
namespace {

class Format1 : public Program, public testing::WithParamInterface<std::string> {
 protected:
  Format1() {
    std::filesystem::copy(fixture("format1/" + GetParam()), scratch / "run");
    write_file(scratch / "text.txt", read_file(fixture("format1/text.txt")));
    std::filesystem::create_directory(scratch / "released");
    write_file(scratch / "released/metrics.jsonl", read_file(fixture("format1/" + GetParam() + ".jsonl")));
  }

  /// The tolerance allows for another CPU's rounding.
  void expect_the_released_losses(const std::string& folder) const {
    EXPECT_TRUE(close(tensor(losses_of(scratch / folder)), tensor(losses_of(scratch / "released")), 1e-5));
    EXPECT_NEAR(gpt::read_metrics(scratch / folder).back().val_loss.value_or(0),
                gpt::read_metrics(scratch / "released").back().val_loss.value_or(9), 1e-5);
  }
};
INSTANTIATE_TEST_SUITE_P(, Format1, testing::Values("gpt2", "gpt2-muon", "modern", "modern-adamw", "no-preset"));

TEST_P(Format1, OpensWithTheLossThatItRecorded) {
  const gpt::LoadedModel best = gpt::load_model(scratch / "run");
  const Tensor tokens = best.tokenizer.encode(gpt::Text::read({scratch / "text.txt"}));
  EXPECT_NEAR(gpt::evaluate(best.model, slice(tokens, 0, tokens.numel() * 9 / 10)).loss,
              best.progress.val_loss.value_or(0), 1e-5);
  EXPECT_TRUE(mentions(succeed(gpt("compare run")), {"run"}));
}

TEST_P(Format1, ResumesWithTheReleasedLosses) {
  succeed(gpt("train --resume run --data text.txt"));
  expect_the_released_losses("run");
}

TEST_P(Format1, ItsSettingsStillGiveTheReleasedLossesFromTheStart) {
  gpt::RunOptions options{.folder = scratch / "anew", .data = {scratch / "text.txt"}};
  for (const auto& setting : gpt::setting_descriptions(gpt::read_checkpoint_info(last("run")).settings)) {
    options.overrides[setting.name] = setting.value;
  }
  options.overrides["dtype"] = "float32";  // what `auto` meant; a new run may take bfloat16
  gpt::RunObserver silent;
  gpt::train(options, silent);
  expect_the_released_losses("anew");
}

}  // namespace
}  // namespace flashgrad::test
