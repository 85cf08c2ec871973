// flashgrad-gpt as a process: its flags, its signals, and several ranks under mpirun.
#include <chrono>
#include <csignal>
#include <thread>

#include "program.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

TEST_F(Program, TrainsThenSamplesAndEvaluates) {
  const std::string log = succeed(gpt(train("run", {{"dropout", "0.2"}}) + " --profile"));
  EXPECT_TRUE(mentions(log, {"run on cpu", "epochs", "FLOP/s", "step 10/10", "tokens/s", "A sample"}));
  EXPECT_EQ(log.find_first_of("\r\033"), std::string::npos);
  EXPECT_EQ(succeed(gpt("sample run --prompt the --tokens 20 --seed 1 --top-k 3 --device cpu")).size(), 3 + 20 + 1);

  const std::string result = succeed(gpt("eval run --data text.txt --json --device cpu"));
  EXPECT_TRUE(mentions(result, {R"({"loss":)", R"("windows":249)"}));
  EXPECT_EQ(succeed(gpt("eval run --data text.txt --json --device cpu")), result);

  write_file(scratch / "odd.txt", prose(50) + "éé");
  const Outcome unseen = run("eval run --data odd.txt --device cpu");
  EXPECT_EQ(unseen.status, 1);
  EXPECT_TRUE(mentions(unseen.err, {"é", "2", "--replace-unseen"}));
  succeed(gpt("eval run --data odd.txt --replace-unseen ' ' --device cpu"));
  EXPECT_TRUE(mentions(succeed(gpt("train --resume run")), {"has finished"}));
}

TEST_F(Program, ComparesAndExports) {
  succeed(gpt(train("classic", {{"preset", "tiny"}})));
  succeed(gpt(train("alibi", {{"preset", "tiny"}, {"attention", "alibi"}})));
  EXPECT_TRUE(mentions(succeed(gpt("compare classic alibi")), {"classic", "alibi", "causal"}));
  EXPECT_TRUE(fs::exists(scratch / "compare.html"));
  EXPECT_TRUE(mentions(run("export alibi --to refused").err, {"alibi"}));

  succeed(gpt("export classic --to exported"));
  const std::string options = " --prompt the --tokens 30 --temperature 0 --samples 2";
  const std::string text = succeed(gpt("sample classic" + options));
  EXPECT_TRUE(mentions(text, {"\n---\nthe"}));
  EXPECT_EQ(succeed(gpt("sample exported" + options)), text);
  succeed(gpt("train --data text.txt --init-from exported --out tuned --steps 2 --batch 2 --device cpu"));
}

TEST_F(Program, ComparesIntoNoFileButItsOwnPage) {
  succeed(gpt(train("run")));
  const std::string text = read_file(scratch / "text.txt");
  for (const std::string file : {"text.txt", "run/best.safetensors", "run"}) {
    EXPECT_TRUE(mentions(run("compare run --out " + file).err, {file, "not replaced"}));
  }
  EXPECT_EQ(read_file(scratch / "text.txt"), text);
  for (int again = 0; again < 2; ++again) succeed(gpt("compare run --out new/page.html"));
}

TEST_F(Program, GivesAdviceThatCanBeFollowed) {
  EXPECT_TRUE(mentions(succeed(gpt(train("\"it's mine\"") + " --stop-after 1")), {"--resume 'it'\\''s mine'"}));
  succeed(gpt("train --resume 'it'\\''s mine'"));

  succeed(gpt(train("run")));
  EXPECT_TRUE(mentions(run("train --resume run/last.safetensors").err, {"takes a run's folder"}));
  EXPECT_TRUE(mentions(run("sample run/best.safetensors --checkpoint last").err, {"--checkpoint", "is a file"}));
  fs::remove(last("run"));
  EXPECT_TRUE(mentions(run(train("run")).err, {"--resume run"}));
  EXPECT_TRUE(mentions(succeed(gpt("train --resume run")), {"has finished"}));
  fs::remove(last("run"));
  fs::remove(scratch / "run/best.safetensors");
  EXPECT_TRUE(mentions(run(train("run")).err, {"cannot be resumed", "--overwrite"}));
}

TEST_F(Program, ExplainsItself) {
  EXPECT_TRUE(mentions(succeed(gpt("--version")), {"flashgrad-gpt 0."}));
  EXPECT_TRUE(
      mentions(succeed(gpt("train --help")), {"--eval-every", "[default: ", "tiny-fast", "window:N", "Examples:"}));
  for (const auto& [arguments, part] : {std::pair{"", "Examples:"},
                                        {"trian", "trian"},
                                        {"train --stpes 3", "--stpes"},
                                        {"train --out run", "--data"},
                                        {"train --data text.txt --out text.txt", "text.txt"},
                                        {"sample nowhere", "nowhere"}}) {
    const Outcome outcome = run(arguments);
    EXPECT_GT(outcome.status, 0) << arguments;
    EXPECT_TRUE(mentions(outcome.err, {part}));
  }
}

TEST_F(Program, TakesFromAConfigFileWhatTheCommandLineLeavesOut) {
  write_file(scratch / "run.toml",
             "# a comment\nsteps = 7\neval_every = 2\nbias = true\nval-data = [\"text.txt\"]\n[train]\nlr = 0.002\n"
             "[sample]\ntokens = 4\n");
  succeed(gpt(train("run", {{"steps", "3"}}) + " --config run.toml"));
  const gpt::Settings settings = gpt::read_checkpoint_info(last("run")).settings;
  EXPECT_EQ(std::tuple(settings.steps, settings.eval_every, settings.model.bias, settings.lr, settings.val_data.size()),
            std::tuple(3, 2, true, 0.002, 1));
  write_file(scratch / "bad.toml", "stpes = 7\n");
  EXPECT_TRUE(mentions(run(train("other") + " --config bad.toml").err, {"bad.toml", "stpes"}));
}

TEST_F(Program, SavesAndExitsOnASignal) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const std::string folder = "run" + std::to_string(signal);
    const auto inherited = std::signal(signal, SIG_DFL);
    const pid_t process = start(gpt(train(folder, {{"steps", "1000000"}})));
    std::signal(signal, inherited);
    for (int waits = 0; waits < 60000 && !fs::exists(scratch / folder / "metrics.jsonl"); ++waits)
      std::this_thread::sleep_for(1ms);
    kill(process, signal);
    const Outcome outcome = finish(process);
    EXPECT_EQ(outcome.status, 128 + signal);
    EXPECT_TRUE(mentions(outcome.out, {"--resume " + folder}));
    EXPECT_GT(saved_step(folder), 0);
    EXPECT_EQ(std::ssize(losses_of(scratch / folder)), saved_step(folder));
  }
}

TEST_F(Program, SaysThatARunDivergedThoughItsLossIsFinite) {
  for (const char* steps : {"1", "10"}) {
    const Outcome outcome = run(train(steps, {{"preset", "tiny"}, {"warmup", "0"}, {"lr", "1e4"}, {"steps", steps}}));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(mentions(outcome.err, {"diverged", "where guessing gives", "--lr"}));
  }
  // The first step's loss is taken before its update, so the checkpoint of that step is already ruined.
  run(train("saved", {{"preset", "tiny"}, {"warmup", "0"}, {"lr", "1e4"}, {"save-every", "1"}}));
  EXPECT_TRUE(mentions(run("train --resume saved --lr 1e-4").err, {"diverged at step 2"}));
}

TEST_F(Program, OutlivesAClosedPipe) {
  shell("\"$gpt\" " + train("run") + " 2>&1 | true");
  EXPECT_EQ(saved_step("run"), 10);
}

TEST_F(Program, KeepsItsCheckpointWhenTheDiskIsFull) {
  succeed(gpt(train("whole")));
  succeed(gpt(train("run") + " --stop-after 5"));
  const Outcome outcome = shell("ulimit -f 16; " + gpt("train --resume run --save-every 1"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"last.safetensors"}));
  EXPECT_EQ(saved_step("run"), 5);
  succeed(gpt("train --resume run"));
  EXPECT_TRUE(same_tensors(last("run"), last("whole")));
  EXPECT_EQ(losses_of(scratch / "run"), losses_of(scratch / "whole"));

  EXPECT_EQ(shell("ulimit -f 4; " + gpt(train("run") + " --init-from run --overwrite")).status, 1);
  EXPECT_TRUE(same_tensors(last("run"), last("whole")));
}

TEST_F(Program, FiftyKillsChangeNoWeight) {
  constexpr int wanted_kills = sanitized ? 10 : 50;
  constexpr int64_t steps = int64_t{12} * wanted_kills;
  const gpt::Overrides settings = {{"steps", std::to_string(steps)}, {"dropout", "0.1"}, {"eval-every", "25"}};
  succeed(gpt(train("whole", settings)));
  succeed(gpt(train("run", settings) + " --stop-after 1"));

  // Each leg may take a few steps and no more, so that a slow test cannot let the run finish unharmed. The kills
  // spread over a leg's length, which is learned on the way.
  std::mt19937 random(1);
  std::chrono::duration<double> leg = 20ms;
  int kills = 0;
  for (int64_t step = 1; kills < wanted_kills && step + 6 < steps;) {
    const pid_t process = start(gpt("train --resume run --save-every 2 --stop-after " + std::to_string(step + 6)));
    std::this_thread::sleep_for(leg * std::uniform_real_distribution(0.2, 1.0)(random));
    kill(process, SIGKILL);
    const Outcome outcome = finish(process);
    ASSERT_TRUE(outcome.status == 0 || outcome.status == -SIGKILL) << outcome.err;
    if (outcome.status != 0) ++kills;
    const int64_t before = std::exchange(step, saved_step("run"));
    leg *= step == before + 6 ? 0.8 : step == before ? 1.15 : 1;
  }
  EXPECT_EQ(kills, wanted_kills);

  succeed(gpt("train --resume run --save-every 0"));
  EXPECT_TRUE(same_tensors(last("run"), last("whole")));
  EXPECT_TRUE(same_tensors(scratch / "run/best.safetensors", scratch / "whole/best.safetensors"));
  EXPECT_EQ(losses_of(scratch / "run"), losses_of(scratch / "whole"));
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch / "run"), {}), 5) << "a kill left a file behind";
}

TEST_F(Job, TwoRanksFollowOneAndResumeAsThree) {
  const gpt::Overrides settings = {{"preset", "tiny"}, {"steps", "60"}, {"batch", "7"}, {"eval-every", "25"}};
  succeed(gpt(train("one", settings)));
  const std::string log = succeed(mpirun(2, train("many", settings) + " --accumulate 2 --stop-after 50"));
  EXPECT_TRUE(mentions(log, {"2 ranks"}));
  EXPECT_EQ(log.find("vocabulary"), log.rfind("vocabulary")) << "more than one rank spoke";
  succeed(mpirun(3, "train --resume many"));
  EXPECT_TRUE(close(tensor(losses_of(scratch / "many")), tensor(losses_of(scratch / "one")), 1e-6));
  EXPECT_NEAR(gpt::read_metrics(scratch / "many").back().val_loss.value_or(0),
              gpt::read_metrics(scratch / "one").back().val_loss.value_or(9), 1e-5);
}

TEST_F(Job, TwoRanksTrainOnAShortListWithTheDefaultBatch) {
  write_file(scratch / "text.txt", made_up_names(30));
  succeed(mpirun(2, "train --data text.txt --items lines --out run --steps 3 --device cpu --threads 1"));
  EXPECT_EQ(saved_step("run"), 3);
}

TEST_F(Job, RanksDrawDifferentMasks) {
  // The text is one sequence, so ranks that shared their masks would have the loss of the first alone.
  write_file(scratch / "text.txt", prose(9));
  const auto arguments = [](const std::string& folder, const std::string& batch) {
    return train(folder, {{"preset", "tiny"}, {"steps", "1"}, {"batch", batch}, {"dropout", "0.5"}}) +
           " --val-data text.txt";
  };
  succeed(gpt(arguments("one", "1")));
  succeed(mpirun(2, arguments("two", "2")));
  EXPECT_GT(std::abs(losses_of(scratch / "two").at(0) - losses_of(scratch / "one").at(0)), 1e-4);
}

TEST_F(Job, ARankThatFailsEndsItAndLeavesTheCheckpoint) {
  succeed(gpt(train("run") + " --stop-after 5"));
  const Outcome outcome = shell(mpirun(1, "train --resume run : -n 1 \"$gpt\" train --resume run --data lost.txt"));
  EXPECT_GT(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.err, {"lost.txt"}));
  EXPECT_EQ(saved_step("run"), 5);
}

}  // namespace
}  // namespace flashgrad::test
