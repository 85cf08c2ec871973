// A run's files describe one history, whatever happens to it.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

struct History : testing::Test, Workshop {
  const fs::path folder = scratch / "run";
  int steps_until_stop = 0;

  bool stop_requested() override { return steps_until_stop > 0 && --steps_until_stop == 0; }

  gpt::Progress best() const { return gpt::read_checkpoint_info(checkpoint_path(folder, gpt::Which::best)).progress; }
  std::map<std::string, std::string> files() const {
    std::map<std::string, std::string> contents;
    for (const auto& file : fs::directory_iterator(folder)) contents[file.path().filename()] = read_file(file);
    return contents;
  }
  testing::AssertionResult noticed(const std::vector<std::string>& parts) const {
    return throws([&] { throw Error(notices); }, parts);
  }

  void die_at(int last_step, const gpt::Overrides& changes) {
    on_step = [last_step, step = 0]() mutable {
      if (++step == last_step) throw Error("killed");
    };
    EXPECT_TRUE(throws([&] { train("run", changes); }, {"killed"}));
    on_step = [] {};
  }
};

TEST_F(History, GoesOnFromABestCheckpointThatIsNewerThanTheLast) {
  const gpt::Overrides settings = {{"steps", "50"}, {"eval-every", "10"}, {"dropout", "0.1"}};
  train("whole", settings);
  die_at(33, settings);
  ASSERT_EQ(std::tuple(best().step, gpt::read_checkpoint_info(last("run")).progress.step), std::tuple(30, 0));
  gpt::train({.folder = folder, .resume = true, .stop_after = 31}, *this);
  EXPECT_EQ(std::tuple(outline.steps_taken, best().step, losses_of(folder).size()), std::tuple(30, 30, 31));
  resume("run");
  EXPECT_TRUE(same_tensors(last("run"), last("whole")));
  EXPECT_EQ(losses_of(folder), losses_of(scratch / "whole"));
}

TEST_F(History, ForgetsTheStepsAfterItsNewestCheckpoint) {
  die_at(39, {{"steps", "50"}, {"eval-every", "10"}, {"save-every", "17"}});
  gpt::train({.folder = folder, .resume = true, .stop_after = 35}, *this);
  EXPECT_EQ(std::tuple(outline.steps_taken, best().step, losses_of(folder).size()), std::tuple(34, 30, 35));
  EXPECT_EQ(files().size(), 5);
}

TEST_F(History, GoesOnFromWhicheverCheckpointIsWhole) {
  const gpt::Overrides settings = {{"eval-every", "4"}};
  train("whole", settings);
  for (const std::string name : {"last.safetensors", "best.safetensors"}) {
    train("run", settings, {.overwrite = true, .stop_after = 6});
    std::string bytes = read_file(folder / name);
    bytes[bytes.size() - 100] ^= 1;
    write_file(folder / name, bytes);
    resume("run");
    EXPECT_EQ(outline.steps_taken, name == "last.safetensors" ? 4 : 6);
    EXPECT_TRUE(same_tensors(last("run"), last("whole")));
    EXPECT_TRUE(same_tensors(folder / "best.safetensors", scratch / "whole/best.safetensors"));
  }
  EXPECT_TRUE(noticed({"last.safetensors is damaged", "best.safetensors is damaged"}));
  EXPECT_TRUE(exists(folder / "damaged.safetensors"));
}

TEST_F(History, LosesNoMetricToAnEditor) {
  for (const bool in_place : {false, true}) {
    std::string opened;
    on_step = [&, step = 0]() mutable {
      if (++step == 2) opened = read_file(folder / "metrics.jsonl");
      if (step != 5) return;
      if (!in_place) fs::remove(folder / "metrics.jsonl");
      write_file(folder / "metrics.jsonl", opened);
    };
    train("run");
    EXPECT_EQ(losses_of(folder).size(), 10);
    fs::remove_all(folder);
  }
}

TEST_F(History, ComparesLossesOnlyOnTheSameSequences) {
  train("run", {{"eval-windows", "1"}, {"eval-every", "5"}, {"steps", "20"}}, {.stop_after = 10});
  const gpt::Progress before = best();
  resume("run", {{"eval-windows", "20"}, {"lr", "0"}, {"muon-lr", "0"}});
  const std::vector<gpt::Metric> metrics = gpt::detail::comparable(gpt::read_metrics(folder));
  ASSERT_EQ(before.step, 10);
  EXPECT_NE(best().val_loss, before.val_loss);
  EXPECT_EQ(best().val_loss, metrics.back().val_loss);
  EXPECT_EQ(metrics[9].val_loss, best().val_loss);
  EXPECT_FALSE(metrics[4].val_loss);
}

TEST_F(History, ResumesWithWhatIsLeftOfTheMetrics) {
  train("run", {}, {.stop_after = 4});
  std::string lines = read_file(folder / "metrics.jsonl");
  write_file(folder / "metrics.jsonl", "\n" + lines.replace(0, lines.find('\n'), "oops\n") + "\n");
  EXPECT_TRUE(throws([&] { gpt::read_metrics(folder); }, {"metrics.jsonl", "line 2"}));
  gpt::train({.folder = folder, .resume = true, .stop_after = 6}, *this);
  EXPECT_TRUE(noticed({"line 2", "lacks 1 of the 4 steps taken, from step 1"}));
  EXPECT_EQ(gpt::read_metrics(folder).size(), 5);
  fs::remove(folder / "metrics.jsonl");
  resume("run");
  EXPECT_TRUE(noticed({"lacks 6 of the 6 steps"}));
  EXPECT_EQ(gpt::read_metrics(folder).front().step, 7);
}

TEST_F(History, StaysWholeUntilItsReplacementHasSaved) {
  train("run");
  const auto before = files();
  for (const char* lr : {"1e60", "1e4"}) {
    EXPECT_TRUE(throws([&] { train("run", {{"lr", lr}}, {.overwrite = true}); }, {"diverged", "earlier run"}));
    EXPECT_TRUE(files() == before);
  }
  for (const int last_step : {1, 7}) {
    steps_until_stop = last_step;
    const gpt::RunResult result = train("run", {}, {.overwrite = true});
    EXPECT_TRUE(result.outcome == gpt::RunResult::stopped && result.kept_earlier_run);
    EXPECT_TRUE(files() == before);
  }
  train("run", {{"steps", "1"}}, {.overwrite = true});
  EXPECT_EQ(std::tuple(best().step, losses_of(folder).size(), files().size()), std::tuple(1, 1, 5));
}

TEST_F(History, FollowsItsFolderWhenThatIsRenamed) {
  on_step = [&] {
    if (exists(folder)) fs::rename(folder, scratch / "renamed");
  };
  EXPECT_TRUE(equivalent(train("run").folder, scratch / "renamed"));
  EXPECT_EQ(gpt::read_checkpoint_info(last("renamed")).progress.step, 10);
  EXPECT_EQ(losses_of(scratch / "renamed").size(), 10);
}

TEST_F(History, StopsWhenItsFolderIsGoneAndLeavesTheNextRunAlone) {
  // At step 10, only the last saves are still to come.
  for (const int removed_at : {3, 10}) {
    std::map<std::string, std::string> of_the_next;
    on_step = [&, step = 0]() mutable {
      if (++step != removed_at) return;
      fs::remove_all(folder);
      gpt::RunObserver silent;
      gpt::train({.folder = folder, .data = {text()}, .overrides = small({{"steps", "2"}})}, silent);
      of_the_next = files();
    };
    EXPECT_TRUE(throws([&] { train("run"); }, {folder.string(), "was removed"}));
    EXPECT_TRUE(files() == of_the_next);
    fs::remove_all(folder);
  }
}

TEST_F(History, HonoursALockOnItsFileAsAnotherMachineWouldHoldIt) {
  fs::create_directory(folder);
  const int lock = open((folder / ".lock").c_str(), O_RDWR | O_CREAT, 0600);
  ASSERT_EQ(flock(lock, LOCK_EX), 0);
  EXPECT_TRUE(throws([&] { train("run"); }, {"in use"}));
  ::close(lock);
  EXPECT_EQ(train("run").last.step, 10);
}

}  // namespace
}  // namespace flashgrad::test
