// examples/own_model. The test of the installation runs these again, on a copy that it has built as a user would.
#include "program.h"

namespace flashgrad::test {
namespace {

template <class Base>
struct OnOwnGpt : Base {
  OnOwnGpt() {
    const char* copy = std::getenv("FLASHGRAD_OWN_GPT");
    this->program = copy != nullptr ? copy : FLASHGRAD_OWN_GPT;
  }
};
using OwnGpt = OnOwnGpt<Program>;
using OwnJob = OnOwnGpt<Job>;

const std::vector<gpt::Overrides> own_choices = {{{"architecture", "own"}, {"expansion", "2"}, {"layers", "2"}},
                                                 {{"attention", "gated"}},
                                                 {{"architecture", "experts"}},
                                                 {{"architecture", "parallel"}},
                                                 {{"architecture", "latent"}},
                                                 {{"architecture", "unet"}, {"layers", "2"}},
                                                 {{"architecture", "after-next"}},
                                                 {{"optimizer", "lion"}}};

TEST_F(OwnGpt, TrainsResumesSamplesAndReports) {
  for (gpt::Overrides settings : own_choices) {
    const std::string choice = settings.begin()->second;
    settings.insert({{"dropout", "0.2"}, {"preset", "tiny-fast"}, {"steps", "20"}});
    succeed(gpt(train("whole", settings) + " --overwrite"));
    EXPECT_LT(losses_of(scratch / "whole").back(), 0.8 * losses_of(scratch / "whole").front());
    EXPECT_TRUE(
        mentions(succeed(gpt(train("run", settings) + " --overwrite --stop-after 7")), {"own-gpt train --resume"}));
    succeed(gpt("train --resume run"));
    EXPECT_TRUE(same_tensors(last("run"), last("whole")));

    const std::string sample = "sample run --tokens 60 --seed 1 --device cpu";
    EXPECT_EQ(succeed(gpt(sample)), succeed(gpt(sample + " --no-cache")));
    EXPECT_TRUE(mentions(succeed(gpt("eval run --data text.txt --device cpu")), {"nats"}));
    EXPECT_TRUE(mentions(read_file(scratch / "run/report.html"), {"<td>" + choice + "</td>", "Samples"}));
    if (choice != "lion") {
      EXPECT_TRUE(mentions(run("export run --to exported").err, {"cannot express"}));
    }
  }
}

TEST_F(Program, RecurrentLayersTrainResumeAndSample) {
  for (const std::string attention : {"delta", "hybrid:2"}) {
    const gpt::Overrides settings = {{"attention", attention}, {"layers", "2"}, {"steps", "20"}};
    succeed(gpt(train("whole", settings) + " --overwrite"));
    EXPECT_LT(losses_of(scratch / "whole").back(), 0.8 * losses_of(scratch / "whole").front());
    succeed(gpt(train("run", settings) + " --overwrite --stop-after 7"));
    succeed(gpt("train --resume run"));
    EXPECT_TRUE(same_tensors(last("run"), last("whole")));
    const std::string sample = "sample run --tokens 60 --seed 1 --device cpu";
    EXPECT_EQ(succeed(gpt(sample)), succeed(gpt(sample + " --no-cache")));
  }
}

/// Experts balance their load within each rank's rows, as they would within each micro-batch.
gpt::Overrides in_two_parts(gpt::Overrides settings) {
  if (settings.begin()->second == "experts") settings["accumulate"] = "2";
  return settings;
}

std::vector<double> auxiliary_losses_of(const std::filesystem::path& folder) {
  std::vector<double> losses = {0};
  for (const gpt::Metric& metric : gpt::read_metrics(folder)) {
    for (const auto& [name, loss] : metric.aux_losses) losses.push_back(loss);
  }
  return losses;
}

TEST_F(OwnJob, TwoRanksFollowOne) {
  for (gpt::Overrides settings : own_choices) {
    settings.insert({"preset", "tiny"});
    succeed(gpt(train("one", in_two_parts(settings)) + " --overwrite"));
    EXPECT_TRUE(mentions(succeed(mpirun(2, train("two", settings) + " --overwrite")), {"2 ranks"}));
    EXPECT_TRUE(close(tensor(losses_of(scratch / "two")), tensor(losses_of(scratch / "one")), 1e-6));
    EXPECT_TRUE(
        close(tensor(auxiliary_losses_of(scratch / "two")), tensor(auxiliary_losses_of(scratch / "one")), 1e-6));
  }
}

TEST_F(OwnJob, RanksShareItemsAndResumeThem) {
  write_file(scratch / "text.txt", made_up_names(100));
  for (gpt::Overrides settings : own_choices) {
    settings.insert({{"preset", "tiny"}, {"items", "lines"}, {"context", "16"}});
    succeed(gpt(train("one", in_two_parts(settings)) + " --overwrite"));
    succeed(mpirun(2, train("two", settings) + " --overwrite"));
    EXPECT_TRUE(close(tensor(losses_of(scratch / "two")), tensor(losses_of(scratch / "one")), 1e-6));
    EXPECT_NEAR(*gpt::read_metrics(scratch / "two").back().val_loss,
                *gpt::read_metrics(scratch / "one").back().val_loss, 1e-5);

    settings.insert({"dropout", "0.2"});
    succeed(mpirun(2, train("whole", settings) + " --overwrite"));
    succeed(mpirun(2, train("run", settings) + " --overwrite --stop-after 6"));
    succeed(mpirun(2, "train --resume run"));
    EXPECT_TRUE(same_tensors(last("run"), last("whole")));
  }
}

TEST_F(OwnGpt, SweepsItsOwnSettingAndIsComparedWithoutItsCode) {
  EXPECT_TRUE(mentions(succeed(gpt("train --help")), {"--expansion", "a stack of GRUs", "own-gpt train"}));
  succeed(gpt("sweep" + train("all").substr(5) + " --vary architecture=gpt2,own --vary expansion=1,2 --seeds 1"));
  const std::string groups = succeed(gpt("compare all --json"));
  EXPECT_TRUE(mentions(groups, {"all/architecture=gpt2,seed=1", "architecture=own expansion=2"}));

  program = FLASHGRAD_GPT_PROGRAM;
  EXPECT_EQ(succeed(gpt("compare all --json")), groups);
  const std::string own = " all/architecture=own,expansion=2,seed=1";
  for (const std::string command : {"sample", "eval --data text.txt --", "export --to new", "train --resume",
                                    "train --data text.txt --out new --init-from"}) {
    const Outcome outcome = run(command + own);
    EXPECT_EQ(outcome.status, 1) << command;
    EXPECT_TRUE(mentions(outcome.err, {"--architecture own", "lacks", "gpt2|modern"}));
  }
  EXPECT_FALSE(exists(scratch / "new"));
}

TEST_F(OwnGpt, LeavesARunOfItsOptimizerToBeSampledButNotResumedByOthers) {
  succeed(gpt(train("run", {{"optimizer", "lion"}, {"lion-ratio", "3"}}) + " --stop-after 4"));
  EXPECT_TRUE(mentions(run("train --resume run --lion-ratio 4").err, {"--lion-ratio 4", "has 3"}));
  program = FLASHGRAD_GPT_PROGRAM;
  succeed(gpt("sample run --tokens 5 --device cpu"));
  succeed(gpt("export run --to exported --device cpu"));
  EXPECT_TRUE(mentions(run("train --resume run").err, {"needs the program that trained it", "lion"}));
}

TEST_F(OwnGpt, SaysThatASettingWhichItIgnoresHadNoEffect) {
  const std::string sweep = "sweep" + train("all", {{"architecture", "own"}}).substr(5);
  const std::vector<std::string> verdict = {"  no effect", "--attention had no effect"};
  EXPECT_TRUE(mentions(succeed(gpt(sweep + " --vary attention=causal,alibi --seeds 1")), verdict));

  // On a GPU the losses drift apart, and the model's code has to show it.
  const std::filesystem::path run = scratch / "all/attention=alibi,seed=1";
  std::string lines;
  for (gpt::Metric metric : gpt::read_metrics(run)) {
    metric.train_loss += 1e-3 * static_cast<double>(metric.step - 1);
    lines += gpt::to_json_line(metric);
  }
  write_file(run / "metrics.jsonl", lines);
  EXPECT_TRUE(mentions(succeed(gpt("compare all")), verdict));

  // Dropout of this rate changes the first loss no more than rounding does, but the model reads it.
  succeed(gpt(train("dropped", {{"architecture", "own"}, {"dropout", "1e-5"}})));
  EXPECT_TRUE(mentions(succeed(gpt("compare all/attention=causal,seed=1 dropped")), {"too few seeds"}));
}

}  // namespace
}  // namespace flashgrad::test
