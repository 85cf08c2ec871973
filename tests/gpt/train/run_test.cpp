// Whole runs, through the library.
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/train/pace.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using gpt::Overrides;
using gpt::RunResult;
using gpt::Which;

FG_DEVICE_SUITE(Resuming);

TEST_P(Resuming, GivesTheSameBitsAsAnUnbrokenRun) {
  for (const std::string preset : {"tiny", "tiny-fast"}) {
    Workshop shop(prose(200));
    const Overrides settings = {
        {"preset", preset}, {"dropout", "0.2"}, {"device", name(device())}, {"deterministic", "true"}};
    shop.train("whole", settings);
    EXPECT_EQ(shop.train("broken", settings, {.stop_after = 5}).outcome, RunResult::stopped);
    EXPECT_EQ(losses_of(shop.scratch / "broken").size(), 5);
    EXPECT_EQ(shop.resume("broken").outcome, RunResult::finished);
    EXPECT_TRUE(same_tensors(shop.last("broken"), shop.last("whole")));
    EXPECT_EQ(losses_of(shop.scratch / "broken"), losses_of(shop.scratch / "whole"));
    EXPECT_EQ(shop.notices, "");
  }
}

TEST(Checkpoints, WrittenOn_cuda_WorkOnTheCpu) {
  FG_SKIP_WITHOUT_CUDA();
  Workshop shop(prose(200));
  const RunResult result =
      shop.train("run", {{"device", "cuda"}, {"steps", "3"}, {"dtype", "float32"}, {"split", "last"}});
  const gpt::LoadedModel loaded = gpt::load_model(shop.scratch / "run");
  const Tensor val = slice(loaded.tokenizer.encode(gpt::Text::read({shop.text()})), 0, 180);
  EXPECT_NEAR(gpt::evaluate(loaded.model, val).loss, result.last.val_loss.value_or(0), 1e-4);
  EXPECT_EQ(shop.resume("run", {{"device", "cpu"}, {"steps", "5"}}).last.step, 5);
}

TEST(Runs, LearnAndRecordIt) {
  Workshop shop;
  const RunResult result = shop.train("run", {{"steps", "50"}, {"eval-every", "20"}, {"split", "last"}});
  std::vector<int64_t> evaluated;
  for (const gpt::Metric& metric : gpt::read_metrics(shop.scratch / "run")) {
    EXPECT_GT(metric.step_ms, 0);
    EXPECT_EQ(metric.val_loss.has_value(), !metric.sample.empty());
    if (metric.val_loss) evaluated.push_back(metric.step);
  }
  EXPECT_EQ(evaluated, (std::vector<int64_t>{20, 40, 50}));
  EXPECT_LT(result.last.val_loss.value_or(9), 0.7 * losses_of(shop.scratch / "run").front());
  EXPECT_TRUE(fs::exists(shop.scratch / "run/report.html"));

  const gpt::LoadedModel last = gpt::load_model(shop.scratch / "run", {.checkpoint = Which::last});
  const Tensor val = slice(last.tokenizer.encode(gpt::Text::read({shop.text()})), 0, 1800);
  EXPECT_NEAR(gpt::evaluate(last.model, val).loss, result.last.val_loss.value_or(0), 1e-6);
  EXPECT_EQ(shop.notices, "");
}

TEST(Runs, SayWhenTheyOverfitAndKeepTheBest) {
  Workshop shop(prose(60));
  // A text read backwards has the same letters, so it gains from the first steps and loses from the rest.
  const std::string other = prose(300, 2);
  write_file(shop.scratch / "val.txt", std::string(other.rbegin(), other.rend()) + "é");
  const RunResult result = shop.train("run", {{"steps", "60"}, {"eval-every", "15"}, {"dropout", "0"}},
                                      {.val_data = {shop.scratch / "val.txt"}});
  EXPECT_EQ(shop.outline.train_tokens, 60);
  EXPECT_EQ(shop.outline.val_tokens, 301);
  EXPECT_NE(shop.notices.find("overfits"), std::string::npos);
  const gpt::Progress best = gpt::load_model(shop.scratch / "run").progress;
  EXPECT_LT(best.step, 60);
  EXPECT_LT(best.val_loss, result.last.val_loss);
}

TEST(Runs, AreTheSameHoweverTheTextWasSaved) {
  Workshop shop;
  std::string windows_style = "\xEF\xBB\xBF";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : prose(2000)) {
    windows_style += letter == '\n' ? "\r\n" : std::string(1, letter);
    utf16 += {letter == '\n' ? '\r' : letter, '\0'};
  }
  shop.train("clean");
  for (const std::string& content : {windows_style, utf16}) {
    write_file(shop.text(), content);
    shop.train("saved", {}, {.overwrite = true});
    EXPECT_TRUE(same_tensors(shop.last("saved"), shop.last("clean")));
  }
}

TEST(Runs, RefuseBadInputByNameAndWriteNothing) {
  Workshop shop;
  const std::vector<std::pair<Overrides, std::vector<std::string>>> cases = {
      {{{"width", "100"}, {"heads", "3"}}, {"--width 100", "--heads 3"}},
      {{{"width", "6"}}, {"--width 6", "even"}},
      {{{"width", "1024"}}, {"--width 1024", "256"}},
      {{{"layers", "0"}}, {"--layers", "not 0"}},
      {{{"batch", "-4"}}, {"--batch", "not -4"}},
      {{{"steps", "1e3"}}, {"--steps", "1e3"}},
      {{{"dropout", "1"}}, {"--dropout", "not 1"}},
      {{{"lr", "nan"}}, {"--lr", "nan"}},
      {{{"steps", "5"}, {"minutes", "1"}}, {"--steps", "--minutes"}},
      {{{"accumulate", "5"}}, {"--batch 4", "--accumulate 5"}},
      {{{"preset", "huge"}}, {"huge", "tiny-fast"}},
      {{{"dtype", "half"}}, {"--dtype", "half"}},
      {{{"attention", "linear"}}, {"linear", "window:N"}},
      {{{"attention", "window"}}, {"window:N"}},
      {{{"attention", "window:0"}}, {"window:N", "not 0"}},
      {{{"attention", "window:2.5"}}, {"whole", "2.5"}},
      {{{"attention", "alibi:2"}}, {"alibi:2"}},
      {{{"architecture", "lstm"}}, {"lstm", "gpt2|", "modern"}},
      {{{"kv-heads", "3"}}, {"--heads 2", "--kv-heads 3"}},
      {{{"attention", "differential"}, {"width", "12"}}, {"differential", "multiple of 4, not 6"}},
      {{{"colour", "red"}}, {"colour"}},
      {{{"context", "200"}}, {"text.txt", "2000 characters", "--context 200", "2001"}},
      {{{"width", "262144"}, {"heads", "4096"}, {"layers", "100"}}, {"GiB", "--width (262144)", "--layers (100)"}},
      {{{"batch", "16000000"}, {"width", "512"}, {"context", "190"}}, {"--accumulate", "--checkpoint-activations"}},
  };
  for (const auto& test : cases) EXPECT_TRUE(throws([&] { shop.train("run", test.first); }, test.second));

  for (const size_t size : {0, 10}) {
    write_file(shop.text(), prose(size));
    EXPECT_TRUE(throws(
        [&] {
          shop.train("run", {{"context", "64"}});
        },
        {"has " + std::to_string(size) + " characters", "641"}));
  }
  EXPECT_TRUE(throws([&] { shop.train("run", {}, {.data = {"no/such.txt"}}); }, {"no/such.txt"}));
  EXPECT_TRUE(throws([&] { shop.resume("run"); }, {"no run to resume"}));
  EXPECT_FALSE(fs::exists(shop.scratch / "run"));
}

TEST(Runs, StopWhenTheyDivergeAndKeepAGoodCheckpoint) {
  Workshop shop;
  EXPECT_TRUE(throws(
      [&] {
        shop.train("run", {{"preset", "tiny"}, {"lr", "1e12"}, {"save-every", "1"}});
      },
      {"diverged at step", "--lr"}));
  const gpt::LoadedModel kept = gpt::load_model(shop.last("run"));
  for (const Tensor& parameter : kept.model.parameters()) EXPECT_TRUE(all(isfinite(parameter)).item<bool>());
  EXPECT_GE(std::ssize(losses_of(shop.scratch / "run")), kept.progress.step);
}

TEST(Runs, GuardTheirFolder) {
  Workshop shop;
  shop.on_step = [&] {
    EXPECT_TRUE(throws([&] { shop.train("run", {}, {.overwrite = true}); }, {"another process"}));
    EXPECT_TRUE(throws([&] { shop.resume("run"); }, {"another process"}));
  };
  shop.train("run");
  const std::string before = read_file(shop.last("run"));
  write_file(shop.scratch / "run/notes.txt", "mine");
  EXPECT_TRUE(throws([&] { shop.train("run"); }, {"--overwrite", "--resume"}));
  EXPECT_TRUE(throws([&] { shop.train("run", {{"heads", "3"}}, {.overwrite = true}); }, {"--heads"}));
  EXPECT_EQ(read_file(shop.last("run")), before);

  shop.train("run", {{"steps", "3"}}, {.overwrite = true});
  EXPECT_EQ(losses_of(shop.scratch / "run").size(), 3);
  EXPECT_EQ(gpt::load_model(shop.scratch / "run").progress.step, 3);
  EXPECT_EQ(read_file(shop.scratch / "run/notes.txt"), "mine");
}

TEST(Resumption, ExtendsAFinishedRunOnlyWhenAsked) {
  Workshop shop;
  shop.train("run", {}, {.data = {shop.scratch.path()}});
  const std::string before = read_file(shop.last("run"));
  EXPECT_EQ(shop.resume("run").outcome, RunResult::was_finished);
  EXPECT_TRUE(throws([&] { shop.resume("run", {{"steps", "4"}}); }, {"--steps 4", "10"}));
  EXPECT_EQ(read_file(shop.last("run")), before);
  EXPECT_EQ(shop.resume("run", {{"steps", "15"}}).last.step, 15);
  EXPECT_EQ(losses_of(shop.scratch / "run").size(), 15);
}

TEST(Resumption, NamesWhatHasChanged) {
  Workshop shop;
  shop.train("run", {}, {.stop_after = 5});
  EXPECT_TRUE(throws([&] { shop.resume("run", {{"width", "32"}}); }, {"--width 32", "16"}));
  EXPECT_TRUE(throws([&] { shop.resume("run", {{"attention", "alibi"}}); }, {"--attention alibi", "causal"}));
  fs::rename(shop.text(), shop.scratch / "moved.txt");
  EXPECT_TRUE(throws([&] { shop.resume("run"); }, {"text.txt", "--data"}));
  write_file(shop.text(), prose(2000, 2));
  EXPECT_TRUE(throws([&] { shop.resume("run"); }, {"text.txt", "changed", "--init-from"}));
  EXPECT_EQ(shop.resume("run", {{"width", "16"}, {"batch", "2"}}, {shop.scratch / "moved.txt"}).last.step, 10);
  EXPECT_EQ(shop.notices, "--batch changes from 4 to 2\n");
  const std::vector<gpt::SettingChange> changes = gpt::read_checkpoint_info(shop.last("run")).progress.changes;
  ASSERT_EQ(changes.size(), 1);
  EXPECT_EQ(std::tie(changes[0].step, changes[0].name, changes[0].before, changes[0].after),
            std::tuple(5, "batch", "4", "2"));
}

TEST(Resumption, NeedsNoMoreMemoryThanAFreshRun) {
  Workshop shop(prose(200));
  reset_peak_memory(cpu);
  shop.train("run", {{"preset", "tiny"}, {"width", "128"}, {"steps", "2"}});
  const int64_t fresh = memory_stats(cpu).peak_bytes;
  reset_peak_memory(cpu);
  shop.resume("run", {{"steps", "4"}});
  EXPECT_LE(memory_stats(cpu).peak_bytes, fresh);
}

TEST(FineTuning, KeepsOldIdsAndRowsAndAddsNewOnes) {
  for (const std::string architecture : {"gpt2", "modern"}) {
    const auto repeated = [](const std::string& part) {
      std::string text;
      while (text.size() < 300) text += part;
      return text;
    };
    Workshop shop(repeated("abc"));
    shop.train("old", {{"architecture", architecture}});
    write_file(shop.text(), repeated("bcd!"));
    const gpt::RunOptions from_old = {.init_from = shop.scratch / "old"};
    EXPECT_TRUE(throws([&] { shop.train("new", {{"layers", "2"}}, from_old); }, {"--layers 2", "has 1"}));
    shop.train("new", {{"lr", "0"}, {"context", "4"}, {"attention", "relative"}}, from_old);

    const gpt::LoadedModel tuned = gpt::load_model(shop.scratch / "new");
    EXPECT_EQ(tuned.tokenizer.encode("abc!d"), (std::vector<int64_t>{0, 1, 2, 3, 4}));
    const StateDict weights = tuned.model.weights();
    EXPECT_EQ(weights.at("tokens.weight").size(0), 5);
    for (const auto& [name, old] : gpt::load_model(shop.scratch / "old").model.weights()) {
      const int64_t rows = std::min(old.size(0), weights.at(name).size(0));
      EXPECT_TRUE(same(slice(weights.at(name), 0, 0, rows), slice(old, 0, 0, rows))) << name;
    }
  }
}

TEST(Minutes, TheFitEndsOnTimeThoughTheMachineSlowsDown) {
  gpt::detail::TimeFit fit(60, 30);
  double clock = 0;
  for (int64_t step = 1, last = 1; step <= last; ++step) {
    const double step_s = step == 1 ? 5 : clock < 20 ? 0.02 : 0.05;
    clock += step_s;
    fit.took_steps(1, step_s);
    last = fit.last_step(step, clock, 300).value_or(step + 1);
    if (step % 300 != 0 && step != last) continue;
    clock += 30 * step_s;
    fit.took_evaluation(30 * step_s);
  }
  EXPECT_NEAR(clock, 60, 0.5);
}

TEST(Minutes, TheTimeLeftCountsEvaluationsAndSamples) {
  gpt::detail::TimeFit fit(0, 3);
  for (int step = 0; step < 10; ++step) fit.took_steps(1, 2);
  // Ten more steps of 2 s and an evaluation of 6 s make 46 s in all, and each of the two samples may take a twentieth.
  EXPECT_NEAR(fit.seconds_left(10, 1, 20).value_or(0), 20 + 6 + 2 * 2.3, 1e-9);
  fit.took_evaluation(4.1, 0.1);
  EXPECT_NEAR(fit.seconds_left(10, 1, 24).value_or(0), 20 + 4.1 + 0.3, 1e-9);
}

TEST(Runs, CutASampleShortWhenAskedToStop) {
  struct Impatient : Workshop {
    int asked = 0;
    bool stop_requested() override { return ++asked == 4; }
  } shop;
  const RunResult result = shop.train("run", {{"eval-every", "1"}});
  EXPECT_EQ(std::tuple(result.outcome, result.last.step), std::tuple(RunResult::stopped, 2));
  EXPECT_EQ(gpt::read_metrics(shop.scratch / "run").front().sample.size(), 3);
}

TEST(Minutes, ARunEndsEvaluatedAndCanBeExtended) {
  Workshop shop;
  const RunResult result = shop.train("run", {{"minutes", "0.002"}});
  EXPECT_EQ(result.outcome, RunResult::finished);
  const std::vector<gpt::Metric> metrics = gpt::read_metrics(shop.scratch / "run");
  EXPECT_TRUE(metrics.back().val_loss.has_value());
  EXPECT_EQ(shop.resume("run").outcome, RunResult::was_finished);
  const int64_t steps = result.last.step + 2;
  EXPECT_EQ(shop.resume("run", {{"steps", std::to_string(steps)}}).last.step, steps);
  EXPECT_EQ(std::ssize(losses_of(shop.scratch / "run")), steps);
}

}  // namespace
}  // namespace flashgrad::test
