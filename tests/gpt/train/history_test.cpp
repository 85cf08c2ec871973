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

TEST_F(History, ForgetsTheStepsAfterTheLastSave) {
  die_at(33, {{"steps", "50"}, {"eval-every", "10"}});
  ASSERT_EQ(best().step, 30);
  resume("run", {{"steps", "4"}});
  EXPECT_EQ(best().step, 4);
  EXPECT_EQ(best().val_loss, gpt::read_metrics(folder).back().val_loss);
  EXPECT_EQ(losses_of(folder).size(), 4);
  EXPECT_EQ(read_file(folder / "report.html").find("Step 30"), std::string::npos);
}

TEST_F(History, GoesBackToTheBestOfTheLastSave) {
  die_at(33, {{"steps", "50"}, {"eval-every", "5"}, {"save-every", "17"}});
  ASSERT_EQ(best().step, 30);
  gpt::train({.folder = folder, .resume = true, .stop_after = 18}, *this);
  EXPECT_EQ(best().step, 15);
  EXPECT_EQ(read_file(folder / "report.html").find("Step 30"), std::string::npos);
  EXPECT_EQ(files().size(), 4);
}

TEST_F(History, ComparesLossesOnlyOnTheSameWindows) {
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

TEST_F(History, StaysWholeUntilItsReplacementHasSteppedAndSaved) {
  train("run");
  const auto before = files();
  EXPECT_TRUE(throws([&] { train("run", {{"lr", "1e60"}}, {.overwrite = true}); }, {"diverged", "earlier run"}));
  EXPECT_TRUE(files() == before);
  fs::create_directory(folder / ".first.safetensors");
  EXPECT_TRUE(throws([&] { train("run", {}, {.overwrite = true}); }, {"cannot write"}));
  fs::remove(folder / ".first.safetensors");
  EXPECT_TRUE(files() == before);
  train("run", {{"steps", "1"}}, {.overwrite = true});
  EXPECT_EQ(std::tuple(best().step, losses_of(folder).size(), files().size()), std::tuple(1, 1, 4));
}

TEST_F(History, FollowsItsFolderWhenThatIsRenamedOrRemoved) {
  on_step = [&] {
    if (exists(folder)) fs::rename(folder, scratch / "renamed");
  };
  EXPECT_TRUE(equivalent(train("run").folder, scratch / "renamed"));
  EXPECT_EQ(gpt::read_checkpoint_info(last("renamed")).progress.step, 10);
  EXPECT_EQ(losses_of(scratch / "renamed").size(), 10);

  on_step = [&] { fs::remove_all(folder); };
  train("run");
  EXPECT_EQ(gpt::read_checkpoint_info(last("run")).progress.step, 10);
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
