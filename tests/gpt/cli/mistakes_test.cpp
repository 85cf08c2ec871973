// A wrong command, flag, value or model gets help.
#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

using Mistakes = Program;

TEST_F(Mistakes, InTheCommandLineGetTheRightWord) {
  for (const auto& [arguments, advice] : {std::pair{"trian --data x", "Did you mean train?"},
                                          {"generate run", "Did you mean sample?"},
                                          {"--data x", "a command must come before \"--data\""},
                                          {"xyzzy", "The commands are train, sweep"},
                                          {"train book.txt", "Did you mean --data book.txt?"},
                                          {"train config.py", "in a TOML file with --config"},
                                          {"sample run KING", "Did you mean --prompt KING?"},
                                          {"train --stpes 3", "Did you mean --steps?"},
                                          {"train -data x", "Did you mean --data?"},
                                          {"train --learning-rate 1", "Use --lr."},
                                          {"train --xyzzy", "train has no flag --xyzzy.\n"},
                                          {"train --vary lr=1", "--vary is a flag of sweep."},
                                          {"train --max_new_tokens=5", "--tokens is a flag of sample and chat."},
                                          {"sample run --prompt --x --temp 1", ": sample has no flag --temp. Did you"},
                                          {"sample run --checkpoint bset", "Did you mean best?"}}) {
    const Outcome outcome = run(arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_TRUE(mentions(outcome.err, {advice}));
  }
}

TEST_F(Mistakes, ThatAreNanoGptsFlagsAllGetOurs) {
  const auto expect = [&](const std::string& command, const gpt::Overrides& advice) {
    std::string arguments = command;
    for (const auto& [theirs, ours] : advice) arguments.append(" --").append(theirs).append("=1");
    const Outcome outcome = run(arguments);
    EXPECT_EQ(outcome.status, 2);
    for (const auto& [theirs, ours] : advice) {
      const size_t at = outcome.err.find("no flag --" + theirs + ". ");
      ASSERT_NE(at, std::string::npos) << theirs << " in " << outcome.err;
      EXPECT_TRUE(mentions(outcome.err.substr(at, outcome.err.find('\n', at) - at), {ours}));
    }
  };
  expect("train", {{"batch_size", "Use --batch."},
                   {"block_size", "--context"},
                   {"n_layer", "--layers"},
                   {"n_head", "--heads"},
                   {"n_embd", "--width"},
                   {"max_iters", "--steps"},
                   {"learning_rate", "--lr"},
                   {"eval_interval", "--eval-every"},
                   {"eval_iters", "--eval-windows"},
                   {"out_dir", "Use --out."},
                   {"init_from", "--init-from"},
                   {"dataset", "--data with"},
                   {"compile", "not needed"},
                   {"gradient_accumulation_steps", "--accumulate"},
                   {"warmup_iters", "Use --warmup."},
                   {"grad_clip", "--clip"},
                   {"weight_decay", "--weight-decay"},
                   {"log_interval", "not needed"},
                   {"lr_decay_iters", "not needed"},
                   {"min_lr", "--schedule"},
                   {"beta2", "--optimizer"}});
  expect("sample", {{"start", "--prompt"},
                    {"num_samples", "--samples"},
                    {"max_new_tokens", "--tokens"},
                    {"top_k", "--top-k"},
                    {"out_dir", "as an argument"},
                    {"init_from", "as an argument"}});
}

TEST_F(Mistakes, InAValueOrAConfigFileGetTheNearest) {
  write_file(scratch / "typo.toml", "stpes = 1");
  write_file(scratch / "nano.toml", "n_layer = 1");
  write_file(scratch / "value.toml", "preset = 'tny'");
  for (const auto& [flags, advice] : {std::pair{"--preset bayb", "Did you mean baby?"},
                                      {"--attention windw:8", "Did you mean window?"},
                                      {"--architecture lama", "Did you mean llama?"},
                                      {"--optimizer Adam", "Did you mean adamw?"},
                                      {"--optimizer sgd", "not \"sgd\"\n"},
                                      {"--config typo.toml", "Did you mean --steps?"},
                                      {"--config nano.toml", "Use --layers."},
                                      {"--config value.toml", "Did you mean tiny?"}}) {
    const Outcome outcome = run(train("run") + " " + flags);
    EXPECT_EQ(outcome.status, 1) << flags;
    EXPECT_TRUE(mentions(outcome.err, {advice}));
  }
}

TEST_F(Mistakes, AHubNameGetsItsDownloadAndAMistypedPathDoesNot) {
  const std::string error = run("sample HuggingFaceTB/SmolLM2-135M").err;
  ASSERT_TRUE(mentions(error, {"\n  hf download"}));
  // A shell function shows the arguments that the real program would get.
  EXPECT_EQ(succeed("hf() { echo \"$@\"; }; touch a.json\n" + error.substr(error.find("  hf download"))),
            "download HuggingFaceTB/SmolLM2-135M --include *.json --include *.safetensors --local-dir SmolLM2-135M\n");
  EXPECT_TRUE(mentions(run(train("run") + " --init-from gpt2").err, {"hf download openai-community/gpt2"}));

  create_directory(scratch / "trained");
  EXPECT_TRUE(mentions(run("sample someone/trained").err, {"Did you mean trained"}));
  for (const std::string path : {"runs/boook", "trained/book", "traind/book", "./a/b", "a/b/c", "book", "'a;b/c'"}) {
    const std::string plain = run("sample " + path).err;
    EXPECT_TRUE(plain.ends_with(" does not exist\n")) << plain;
  }
}

}  // namespace
}  // namespace flashgrad::test
