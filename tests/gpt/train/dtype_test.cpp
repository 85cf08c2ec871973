#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/report/runs.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

std::string stored_dtype(const Workshop& shop, const std::string& run) {
  return gpt::read_checkpoint_info(shop.last(run)).settings.dtype;
}

TEST(AutoDtype, ANewRunTakesBfloat16WhereTheProcessorHasItAndSaysSo) {
  const bool is_able = device_info(cpu).fast_bfloat16;
  Workshop shop;
  shop.train("auto", {{"dtype", "auto"}});
  EXPECT_EQ(stored_dtype(shop, "auto"), is_able ? "bfloat16" : "float32");
  EXPECT_EQ(shop.notices.find("takes bfloat16") != std::string::npos, is_able);
  shop.train("named", {{"dtype", is_able ? "bfloat16" : "float32"}});
  EXPECT_TRUE(same_tensors(shop.last("auto"), shop.last("named")));
}

/// As if another release or another device had written the run's checkpoints.
void store_dtype(const Workshop& shop, const std::string& run, const std::string& dtype, const std::string& device) {
  for (const gpt::Which which : {gpt::Which::last, gpt::Which::best}) {
    const std::filesystem::path file = gpt::checkpoint_path(shop.scratch / run, which);
    gpt::CheckpointInfo info = gpt::read_checkpoint_info(file);
    info.settings.dtype = dtype;
    info.progress.dtype_chosen_for = device;
    gpt::save_checkpoint(file, info, gpt::load_model(file).model, gpt::read_optimizer_state(file));
  }
}

TEST(AutoDtype, AResumedRunRecordsOnlyARealChange) {
  const std::string chosen = name(gpt::choose_dtype("auto", cpu));
  struct Case {
    std::string stored, chosen_for, expected;
    size_t changes;
  };
  for (const Case& test : {Case{"auto", "", "float32", 0}, Case{chosen, "", chosen, 0}, Case{"float16", "", chosen, 1},
                           Case{"float16", "cpu", "float16", 0}, Case{"float16", "cuda", chosen, 1}}) {
    SCOPED_TRACE(test.stored + " for " + test.chosen_for);
    Workshop shop;
    shop.train("run", {{"eval-every", "2"}}, {.stop_after = 4});
    store_dtype(shop, "run", test.stored, test.chosen_for);
    shop.resume("run", {{"dtype", "auto"}});
    EXPECT_EQ(stored_dtype(shop, "run"), test.expected);
    EXPECT_EQ(gpt::read_checkpoint_info(shop.last("run")).progress.changes.size(), test.changes);
  }
}

TEST(AutoDtype, AStoredAutoIsComparedAlikeOnAnyMachine) {
  Workshop shop;
  for (const char* run : {"released", "gpu", "cpu"}) shop.train(run, {});
  store_dtype(shop, "released", "auto", "");
  store_dtype(shop, "gpu", "bfloat16", "cuda");
  store_dtype(shop, "cpu", "bfloat16", "cpu");
  const auto runs = gpt::detail::read_runs({shop.scratch / "released", shop.scratch / "gpu", shop.scratch / "cpu"});
  EXPECT_EQ(runs[1].settings.values, runs[0].settings.values);
  EXPECT_NE(runs[2].settings.values, runs[0].settings.values);
}

TEST(AutoDtype, ABfloat16RunResumesBitForBit) {
  Workshop shop;
  const gpt::Overrides settings = {{"dtype", "bfloat16"}, {"dropout", "0.1"}, {"width", "64"}};
  shop.train("whole", settings);
  shop.train("parts", settings, {.stop_after = 4});
  shop.resume("parts");
  EXPECT_TRUE(same_tensors(shop.last("parts"), shop.last("whole")));
  EXPECT_EQ(shop.notices.find("--dtype float32 would be quicker") == std::string::npos, device_info(cpu).fast_bfloat16);
}

double stored_scale(const Workshop& shop, const std::string& run) {
  return load_safetensors(shop.last(run)).tensors.at("optimizer.scaler.scale").item();
}

FG_DEVICE_SUITE(Float16Run);

TEST_P(Float16Run, TrainsThroughOverflowsAndResumesBitForBit) {
  const bool is_turing = device_info(device()).compute_capability == 75;
  for (const char* optimizer : {"adamw", "muon"}) {
    SCOPED_TRACE(optimizer);
    Workshop shop;
    const gpt::Overrides settings = {{"device", name(device())}, {"dtype", is_turing ? "auto" : "float16"},
                                     {"optimizer", optimizer},   {"deterministic", "true"},
                                     {"dropout", "0.1"},         {"steps", "16"}};
    for (const char* run : {"whole", "parts"}) {
      shop.train(run, settings, {.stop_after = 2});
      const gpt::CheckpointInfo info = gpt::read_checkpoint_info(shop.last(run));
      const StateDict state = gpt::read_optimizer_state(shop.last(run));
      fill_(state.at("scaler.scale"), 0x1p25);
      gpt::save_checkpoint(shop.last(run), info, *gpt::read_any_model(shop.last(run), info.settings.model), state);
    }
    EXPECT_EQ(stored_dtype(shop, "whole"), "float16");
    EXPECT_EQ(shop.notices.find("takes float16") != std::string::npos, is_turing);
    const auto table = [&] { return load_safetensors(shop.last("parts")).tensors.at("model.tokens.weight"); };
    const Tensor before = table();

    // On a GPU, these are an eager call, a graph capture and two replays.
    gpt::train({.folder = shop.scratch / "parts", .resume = true, .stop_after = 6}, shop);
    EXPECT_EQ(stored_scale(shop, "parts"), 0x1p21);
    EXPECT_TRUE(same(table(), before));
    shop.resume("parts");
    shop.resume("whole");
    EXPECT_FALSE(same(table(), before));
    EXPECT_TRUE(same_tensors(shop.last("parts"), shop.last("whole")));
  }
}

TEST(Float16OnTheCpu, NamesFloat32WhenNoScaleHelps) {
  Workshop shop;
  const auto train = [&] { shop.train("run", {{"dtype", "float16"}, {"lr", "1e5"}, {"steps", "60"}}); };
  EXPECT_TRUE(throws(train, {"diverged", "loss scale", "--dtype float32"}));
  shop.resume("run", {{"dtype", "float32"}, {"lr", "0.001"}});
  EXPECT_EQ(losses_of(shop.scratch / "run").size(), 60);
}

TEST(Float16OnTheCpu, MayTakeOverFromAnotherDtype) {
  Workshop shop;
  shop.train("run", {}, {.stop_after = 4});
  shop.resume("run", {{"dtype", "float16"}});
  EXPECT_GE(stored_scale(shop, "run"), 1024);
}

}  // namespace
}  // namespace flashgrad::test
