#include <chrono>
#include <csignal>
#include <regex>
#include <thread>

#include "program.h"

namespace flashgrad::test {
namespace {

template <class Base>
struct Sweeping : Base {
  static std::string sweep(const std::string& folder, const std::string& flags, gpt::Overrides changes = {}) {
    changes.insert({"preset", "tiny"});
    return "sweep" + Base::train(folder, changes).substr(5) + " " + flags;
  }
};
using Sweeps = Sweeping<Program>;
using SweepJob = Sweeping<Job>;

TEST_F(Sweeps, TrainTheGridAsSingleRunsWouldAndCompareIt) {
  const std::string log =
      succeed(gpt(sweep("all", "--vary lr=0.01,1e-5 --vary attention=window:2,causal --seeds 2 --seed 5")));
  EXPECT_TRUE(mentions(log, {"run 8 of 8", "95% interval", "attention=window:2 lr=1e-05 is worse", "compare.html"}));
  succeed(gpt(train("alone", {{"preset", "tiny"}, {"lr", "1e-5"}, {"seed", "6"}})));
  EXPECT_TRUE(same_tensors(last("all/attention=causal,lr=1e-5,seed=6"), last("alone")));
  EXPECT_TRUE(exists(scratch / "all/compare.html"));

  EXPECT_TRUE(succeed(gpt("compare all --json")).starts_with(R"({"groups":[{"label":"attention=window:2 lr=0.01")"));
  EXPECT_TRUE(succeed(gpt("compare all/* --json")).starts_with(R"({"groups":[{"label":"attention=causal lr=0.01")"));
}

TEST_F(Sweeps, GoOnWhereTheyStoppedAndTakeMoreSeeds) {
  const std::string command = sweep("all", "--vary dropout=0,0.1 --seeds 1");
  EXPECT_TRUE(mentions(succeed(gpt(command + " --stop-after 4")), {"sweep --resume all"}));
  EXPECT_FALSE(exists(scratch / "all/dropout=0.1,seed=1"));
  EXPECT_TRUE(mentions(succeed(gpt(command)), {"resumed"}));

  const std::string finished = read_file(last("all/dropout=0,seed=1"));
  EXPECT_TRUE(mentions(succeed(gpt("sweep --resume all --seeds 2")), {"paired over 2 seeds"}));
  EXPECT_EQ(read_file(last("all/dropout=0,seed=1")), finished);

  EXPECT_TRUE(mentions(run(command + " --lr 0.5").err, {"no --lr", "--lr 0.5", "--overwrite"}));
  EXPECT_TRUE(mentions(run(command + " --heads 3 --overwrite").err, {"--heads 3"}));
  EXPECT_EQ(read_file(last("all/dropout=0,seed=1")), finished);
  succeed(gpt(command + " --lr 0.5 --overwrite"));
  EXPECT_EQ(gpt::read_checkpoint_info(last("all/dropout=0,seed=1")).settings.lr, 0.5);
  EXPECT_FALSE(exists(scratch / "all/dropout=0,seed=2"));
}

TEST_F(Sweeps, TakeAnotherEncodingOnlyForTheSameText) {
  succeed(gpt(sweep("all", "--seeds 2 --stop-after 4")));
  std::string wide;
  for (const char ascii : read_file(scratch / "text.txt")) wide += {ascii, '\0'};
  write_file(scratch / "text.txt", wide);
  EXPECT_TRUE(mentions(run("sweep --resume all --encoding bytes").err, {"--encoding bytes", "--overwrite"}));
  EXPECT_TRUE(mentions(run("sweep --resume all --encoding utf-16be").err, {"cannot be ranked"}));
  EXPECT_TRUE(mentions(succeed(gpt("sweep --resume all --encoding utf-16le")), {"resumed", "run 2 of 2"}));
}

TEST_F(Sweeps, KeepTheHyperparametersThatThePresetFastHadWhenTheyBegan) {
  const auto settings_of_second_seed = [&](const std::string& folder) {
    succeed(gpt("sweep --resume " + folder + " --seeds 2"));
    const gpt::Settings s = gpt::read_checkpoint_info(last(folder + "/lr=0.02,seed=2")).settings;
    return std::tuple(s.model.dropout, s.model.attention_dropout, s.muon_lr);
  };
  const std::string flags = "--vary lr=0.02 --seeds 1";
  succeed(gpt(sweep("new", flags, {{"preset", "fast"}})));
  EXPECT_EQ(settings_of_second_seed("new"), std::tuple(0.0, 0.1, 0.14));

  succeed(gpt(sweep("old", flags, {{"preset", "fast"}, {"dropout", "0.1"}, {"muon-lr", "0.08"}})));
  const std::filesystem::path record = scratch / "old/sweep.json";
  write_file(record, std::regex_replace(read_file(record), std::regex(R"re("(dropout|muon-lr)":[^,]*,)re"), ""));
  // A run that began before format 3 has no id.
  for (const gpt::Which which : {gpt::Which::last, gpt::Which::best}) {
    const std::filesystem::path file = gpt::checkpoint_path(scratch / "old/lr=0.02,seed=1", which);
    gpt::CheckpointInfo info = gpt::read_checkpoint_info(file);
    info.progress.run_id.clear();
    gpt::save_checkpoint(file, info, gpt::load_model(file).model, gpt::read_optimizer_state(file));
  }
  EXPECT_EQ(settings_of_second_seed("old"), std::tuple(0.1, 0.1, 0.08));
}

TEST_F(Sweeps, KeepASourceThatIsOneOfTheRunsThatTheyReplace) {
  succeed(gpt(sweep("all", "--seeds 2")));
  succeed(gpt(train("alone", {{"preset", "tiny"}, {"seed", "2"}}) + " --init-from all/seed=1"));
  const std::string source = read_file(scratch / "all/seed=1/best.safetensors");
  succeed(gpt(sweep("all", "--seeds 1 --init-from all/seed=1 --overwrite")));
  EXPECT_NE(read_file(scratch / "all/seed=1/best.safetensors"), source);
  succeed("mv all moved; " + gpt("sweep --resume moved --seeds 2"));
  EXPECT_TRUE(same_tensors(last("moved/seed=2"), last("alone")));
  EXPECT_EQ(succeed("cat moved/source-*/best.safetensors"), source);
}

TEST_F(Sweeps, StayUntilARunOfTheirReplacementHasSaved) {
  succeed(gpt(sweep("all", "--seeds 2")));
  const std::string before = succeed("cat all/sweep.json all/*/*");
  for (const std::string flags : {"--seeds 2 --lr 1e12", "--vary lr=1e12,1e13 --seeds 1"}) {
    EXPECT_EQ(run(sweep("all", flags + " --overwrite")).status, 1);
    EXPECT_EQ(succeed("cat all/sweep.json all/*/*"), before);
  }

  // The run that is still to be replaced is kept, and not compared.
  succeed(gpt(sweep("all", "--seeds 2 --overwrite --lr 0.02 --stop-after 4")));
  EXPECT_EQ(saved_step("all/seed=2"), 10);
  EXPECT_EQ(succeed(gpt("compare all")).find("seed=2"), std::string::npos);
  succeed(gpt("sweep --resume all"));
  EXPECT_EQ(gpt::read_checkpoint_info(last("all/seed=2")).settings.lr, 0.02);
}

TEST_F(Sweeps, GoOnPastADamagedLastCheckpoint) {
  succeed(gpt(sweep("all", "--seeds 1")));
  write_file(last("all/seed=1"), "damaged");
  EXPECT_TRUE(mentions(succeed(gpt("sweep --resume all --seeds 2")), {"run 2 of 2"}));
  EXPECT_EQ(saved_step("all/seed=1"), 10);
}

TEST_F(Sweeps, ReadAPipeOnce) {
  std::string command = sweep("all", "--seeds 2");
  succeed("cat text.txt | \"$gpt\" " + command.replace(command.find("text.txt"), 8, "/dev/stdin"));
  succeed(gpt(train("alone", {{"preset", "tiny"}, {"seed", "2"}})));
  EXPECT_TRUE(same_tensors(last("all/seed=2"), last("alone")));
}

TEST_F(Sweeps, KnowTheirTextAndSourceByContent) {
  succeed(gpt(train("base")));
  succeed(gpt(sweep("all", "--seeds 1 --init-from base")));
  succeed("mv text.txt moved.txt; cp -r base copy");
  succeed(gpt("sweep --resume all --seeds 2 --data moved.txt"));
  succeed(gpt("train --resume base --data moved.txt --steps 30"));
  EXPECT_TRUE(mentions(run("sweep --resume all --seeds 3").err, {"other weights", "--init-from"}));
  EXPECT_FALSE(exists(scratch / "all/seed=3"));
  EXPECT_TRUE(mentions(succeed(gpt("sweep --resume all --seeds 3 --init-from copy")), {"run 3 of 3"}));
  write_file(scratch / "moved.txt", prose(2000, 2));
  EXPECT_TRUE(mentions(run("sweep --resume all --seeds 4").err, {"moved.txt", "has changed"}));
  EXPECT_FALSE(exists(scratch / "all/seed=4"));
}

TEST_F(Sweeps, SaveAndExitOnASignal) {
  const pid_t process = start(gpt(sweep("all", "--seeds 2", {{"steps", "1000000"}})));
  for (int waits = 0; waits < 60000 && !exists(scratch / "all/seed=1/metrics.jsonl"); ++waits) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  kill(process, SIGTERM);
  EXPECT_EQ(finish(process).status, 128 + SIGTERM);
  EXPECT_GT(saved_step("all/seed=1"), 0);
  EXPECT_FALSE(exists(scratch / "all/seed=2"));
}

TEST_F(Sweeps, OutliveARunThatDiverges) {
  const std::string command = gpt(sweep("all", "--vary lr=0.01,1e12,0.02 --seeds 2"));
  EXPECT_TRUE(
      mentions(succeed(command), {"run 5 of 6  diverged", "lr=1e12,seed=2", "no verdict", "paired over 2 seeds"}));
  EXPECT_EQ(saved_step("all/lr=0.02,seed=2"), 10);
  EXPECT_TRUE(mentions(shell(command).err, {"not tried again"}));
}

TEST_F(Sweeps, DoNotLearnTheirOwnFiles) {
  create_directory(scratch / "texts");
  write_file(scratch / "texts/more.txt", prose(500));
  const std::string log = succeed(gpt(sweep("texts/all", "--vary bias=false,true --seeds 2 --data texts")));
  EXPECT_TRUE(mentions(log, {"paired over 2 seeds"}));
  succeed(gpt("train --resume texts/all/bias=true,seed=1 --steps 12"));
}

TEST_F(Sweeps, RefuseAMistakeAnywhereInTheGridBeforeTraining) {
  for (const auto& [flags, part] : {std::pair{"--vary attention=causal,gatd", "gated"},
                                    {"--vary heads=2,3", "with heads=3: --width 16"},
                                    {"--vary accumulate=1,5", "--accumulate 5"},
                                    {"--vary context=8,500", "--context 500"},
                                    {"--vary colour=red", "attention"},
                                    {"--vary seed=1,2", "--seeds"},
                                    {"--vary lr", "NAME=A,B"},
                                    {"--vary lr=1,", "empty"},
                                    {"--vary lr=1,1", "twice"},
                                    {"--vary lr=1 --vary lr=2", "twice"},
                                    {"--seeds 0", "--seeds"},
                                    {"--vary lr=1,2 --seeds 9000", "10000"},
                                    {"--resume all", "no sweep"}}) {
    const Outcome outcome = run(sweep("all", flags));
    EXPECT_EQ(outcome.status, 1) << flags;
    EXPECT_TRUE(mentions(outcome.err, {part}));
    EXPECT_FALSE(exists(scratch / "all")) << flags;
  }
}

TEST_F(Sweeps, TakeOverNoOtherRun) {
  succeed(gpt(train("runs/seed=1")));
  EXPECT_TRUE(mentions(run(sweep("runs", "")).err, {"runs/seed=1", "not this sweep's"}));
  EXPECT_TRUE(mentions(run(sweep("runs/seed=1", "")).err, {"a single run"}));
  write_file(scratch / "runs/sweep.json", "{}");
  EXPECT_TRUE(mentions(run(sweep("runs", "--overwrite")).err, {"sweep.json"}));
  EXPECT_EQ(read_file(scratch / "runs/sweep.json"), "{}");
  EXPECT_TRUE(mentions(run(train("runs")).err, {"holds a sweep"}));
}

TEST_F(SweepJob, RunsOnTwoRanksThroughADivergence) {
  const std::string log = succeed(mpirun(2, sweep("all", "--vary lr=1e12,0.01 --seeds 2 --save-every 1")));
  EXPECT_TRUE(mentions(log, {"run 4 of 4", "diverged"}));
  EXPECT_EQ(saved_step("all/lr=0.01,seed=2"), 10);
}

TEST_F(Program, RunsWithDifferentTokenizersAreComparedInBitsPerByte) {
  const std::string table =
      succeed(gpt("sweep" + train("all").substr(5) + " --vary tokenizer=characters,bpe:270 --seeds 2"));
  EXPECT_TRUE(mentions(table, {"bits per byte", "paired over 2 seeds"}));
  const gpt::Metric last = gpt::read_metrics(scratch / "all/tokenizer=characters,seed=1").back();
  EXPECT_TRUE(mentions(succeed(gpt("compare all")), {std::to_string(*last.val_bits_per_byte).substr(0, 4)}));
}

}  // namespace
}  // namespace flashgrad::test
