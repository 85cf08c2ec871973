// Groups of runs, and the verdicts on them.
#include <flashgrad/gpt/report/comparison.h>

#include <nlohmann/json.hpp>

#include "small_models.h"

namespace flashgrad::test {
namespace {

using Json = nlohmann::json;

class Groups : public testing::Test {
 protected:
  /// A run of two steps, whose best validation loss is at the first.
  void add(double lr, int64_t seed, double loss, int64_t steps_taken = 2, const std::string& text = "text") {
    const std::filesystem::path run = runs.emplace_back(folder / ("run" + std::to_string(runs.size())));
    create_directory(run);
    gpt::save_checkpoint(
        run / "last.safetensors",
        {{.steps = 2, .seed = seed, .lr = lr}, tokenizer_of("ab"), {.step = steps_taken, .text_digest = text}}, model);
    std::string lines;
    for (int64_t step = 1; step <= steps_taken; ++step) {
      lines +=
          gpt::to_json_line({.step = step, .tokens_per_s = 1000, .val_loss = loss + static_cast<double>(step - 1)});
    }
    write_file(run / "metrics.jsonl", lines);
  }
  Json groups() const { return Json::parse(gpt::Comparison(runs).json()).at("groups"); }
  std::string table() const { return gpt::Comparison(runs).table(); }

  ScratchFolder folder;
  gpt::Gpt model{small_config(2)};
  std::vector<std::filesystem::path> runs;
};

TEST_F(Groups, HaveSciPysIntervals) {
  const Json scipy = Json::parse(read_file(fixture("intervals.json")));
  for (const Json& pair : scipy.at("critical_t")) {
    EXPECT_NEAR(gpt::detail::critical_t(pair[0]), pair[1], 1e-8) << pair;
  }
  const Json& expected = scipy.at("groups");
  for (size_t i = 0; i < expected.size(); ++i) {
    for (size_t run = 0; run < expected[i]["seeds"].size(); ++run) {
      add(static_cast<double>(i + 1), expected[i]["seeds"][run], expected[i]["losses"][run]);
    }
  }
  const Json found = groups();
  ASSERT_EQ(found.size(), expected.size());
  for (size_t i = 0; i < found.size(); ++i) {
    SCOPED_TRACE(found[i].dump());
    EXPECT_EQ(found[i].at("runs").size(), expected[i]["seeds"].size());
    for (const char* key : {"mean", "stddev", "difference"}) EXPECT_NEAR(found[i].at(key), expected[i][key], 1e-12);
    ASSERT_EQ(found[i].at("interval").size(), expected[i]["interval"].size());
    for (size_t end = 0; end < found[i]["interval"].size(); ++end) {
      EXPECT_NEAR(found[i]["interval"][end], expected[i]["interval"][end], 1e-9);
    }
  }
  EXPECT_EQ(found[0]["parameters"], gpt::detail::count_weights(model));

  gpt::Comparison(runs).write_page(folder / "page.html");
  for (const std::string& text : {table(), read_file(folder / "page.html")}) {
    for (const char* part : {"lr=2 is better than lr=1", "between lr=3 and lr=1 is within the noise (paired over 3",
                             "lr=4 is worse than lr=1", "between lr=5 and lr=1 is within the noise (unpaired"}) {
      EXPECT_TRUE(contains(text, part)) << part << "\n" << table();
    }
  }
}

TEST_F(Groups, OfOneSeedGetNoVerdict) {
  add(1, 1, 2.0);
  add(2, 1, 1.5);
  EXPECT_EQ(groups()[1]["difference"], -0.5);
  EXPECT_TRUE(groups()[1]["interval"].is_null() && groups()[1]["stddev"].is_null());
  EXPECT_TRUE(contains(table(), "at least two seeds"));
}

TEST_F(Groups, CountNoSeedTwiceAndEqualLossesAsNoise) {
  for (const int64_t seed : {1, 2, 1, 2}) add(1, seed, static_cast<double>(seed));
  runs.push_back(runs[0] / ".");
  ASSERT_EQ(groups().size(), 2);
  EXPECT_EQ(groups()[0]["runs"].size(), 2);
  EXPECT_EQ(groups()[1]["interval"], Json({0, 0}));
  EXPECT_EQ(groups()[1]["verdict"], "within noise");
}

TEST_F(Groups, LeaveOutUnfinishedRunsAndOtherTexts) {
  for (const int64_t seed : {1, 2}) {
    add(1, seed, static_cast<double>(seed));
    add(2, seed, 0.5, 1);
    add(3, seed, 0.5, 0);
    add(1, seed, 0.5, 2, "another");
  }
  add(1, 3, 9, 1);
  const Json found = groups();
  ASSERT_EQ(found.size(), 4);
  EXPECT_EQ(found[0]["mean"], 1.5);
  EXPECT_TRUE(contains(table(), "run8 has not finished (step 1 of 2), and is left out"));
  EXPECT_EQ(found[1]["verdict"], "unfinished");
  EXPECT_TRUE(found[2]["mean"].is_null());
  EXPECT_EQ(found[3]["verdict"], "other data");
  for (const Json& group : found) EXPECT_TRUE(group["interval"].is_null());
}

}  // namespace
}  // namespace flashgrad::test
