// The run folders under tests/fixtures/format1 and format2, which commits c43976d and dfe003d wrote.
#include <flashgrad/gpt/evaluation.h>

#include "program.h"

namespace flashgrad::test {
namespace {

/// The tolerance allows for another CPU's rounding.
void expect_the_losses_of(const std::filesystem::path& released, const std::filesystem::path& folder,
                          double tolerance = 1e-5) {
  const ScratchFolder reference;
  write_file(reference / "metrics.jsonl", read_file(released));
  EXPECT_TRUE(close(tensor(losses_of(folder)), tensor(losses_of(reference.path())), tolerance));
  EXPECT_NEAR(gpt::read_metrics(folder).back().val_loss.value_or(0),
              gpt::read_metrics(reference.path()).back().val_loss.value_or(9), tolerance);
}

class Format1 : public Program, public testing::WithParamInterface<std::string> {
 protected:
  Format1() {
    std::filesystem::copy(fixture("format1/" + GetParam()), scratch / "run");
    write_file(scratch / "text.txt", read_file(fixture("format1/text.txt")));
  }

  void expect_the_released_losses(const std::string& folder) const {
    expect_the_losses_of(fixture("format1/" + GetParam() + ".jsonl"), scratch / folder);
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
  for (const auto& setting : gpt::list_settings(gpt::read_checkpoint_info(last("run")).settings)) {
    options.overrides[setting.name] = setting.value;
  }
  options.overrides["dtype"] = "float32";  // what `auto` meant; a new run may take bfloat16
  gpt::RunObserver silent;
  gpt::train(options, silent);
  expect_the_released_losses("anew");
}

class Format2 : public Program {
 protected:
  Format2() {
    std::filesystem::remove(scratch / "text.txt");
    std::filesystem::copy(fixture("format2"), scratch.path(), std::filesystem::copy_options::recursive);
  }
};

class Format2Run : public Format2, public testing::WithParamInterface<std::string> {
 protected:
  Format2Run() {
    if (GetParam() == "registered") program = FLASHGRAD_OWN_GPT;
  }
  static bool has_items() { return GetParam().ends_with("items"); }
  static std::string data() {
    if (GetParam() == "separator-items") return " --data fortunes.txt";
    if (GetParam() == "held-out") return " --data notes";
    return has_items() ? " --data names.txt" : " --data text.txt";
  }
};
INSTANTIATE_TEST_SUITE_P(, Format2Run,
                         testing::Values("llama", "lora", "lora-items", "items", "bpe", "float16", "registered",
                                         "separator-items", "held-out"));

TEST_P(Format2Run, OpensForEveryCommand) {
  EXPECT_FALSE(succeed(gpt("sample " + GetParam() + " --tokens 8 --seed 1" + (has_items() ? " --new" : ""))).empty());
  EXPECT_TRUE(mentions(succeed(gpt("eval " + GetParam() + data())), {"loss "}));
  EXPECT_TRUE(mentions(succeed(gpt("compare " + GetParam())), {GetParam()}));
  succeed(gpt("train --out tuned --steps 1 --batch 1 --device cpu --init-from " + GetParam() + data()));
  EXPECT_EQ(saved_step("tuned"), 1);
}

TEST_P(Format2Run, ResumesWithTheReleasedLossesAndLeavesNothingPrivateInItsCheckpoints) {
  const std::string val_data = GetParam() == "held-out" ? " --val-data notes/held.txt" : "";
  // In two legs, so that the second starts from what the first has migrated.
  succeed(gpt("train --resume " + GetParam() + data() + val_data + " --stop-after 8"));
  for (const char* name : {"best.safetensors", "last.safetensors"}) {
    const std::string bytes = read_file(scratch / GetParam() / name);
    for (const char* secret : {"/tmp/format2", "items.hashes", "text_digest"})
      EXPECT_EQ(bytes.find(secret), std::string::npos) << secret << " in " << name;
  }
  succeed(gpt("train --resume " + GetParam()));
  // Another order of summing may round a 16-bit value the other way.
  expect_the_losses_of(scratch / (GetParam() + ".jsonl"), scratch / GetParam(), GetParam() == "float16" ? 2e-3 : 1e-5);
}

// The release guessed at unmarked UTF-16. It stored "auto" and the decoded text's digest, as it did for UTF-8.
TEST_F(Format2, ARunOnUnmarkedUtf16ResumesOnceThatIsNamed) {
  for (const std::string encoding : {"utf-16le", "utf-16be"}) {
    succeed("iconv -f utf-8 -t " + encoding + " text.txt > wide.txt");
    std::filesystem::copy(scratch / "bpe", scratch / encoding);
    const std::string resume = "train --data wide.txt --resume " + encoding;
    const std::string flag = " --encoding " + encoding;
    EXPECT_TRUE(mentions(run(resume).err, {"wide.txt", flag}));
    succeed(gpt(resume + flag));
    expect_the_losses_of(scratch / "bpe.jsonl", scratch / encoding);
  }
}

TEST_F(Format2, ASweepGoesOnWithTheReleasedLosses) {
  EXPECT_TRUE(mentions(succeed(gpt("compare sweep")), {"lr=0.01,seed=1"}));
  succeed(gpt("sweep --resume sweep --data text.txt"));
  for (const std::string lr : {"0.01", "0.02"})
    expect_the_losses_of(scratch / ("sweep-" + lr + ".jsonl"), scratch / ("sweep/lr=" + lr + ",seed=1"));
}

}  // namespace
}  // namespace flashgrad::test
