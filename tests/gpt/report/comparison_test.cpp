// Groups of runs, and the verdicts on them.
#include <flashgrad/gpt/report/report.h>
#include <flashgrad/gpt/store/private_file.h>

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
    const gpt::CheckpointInfo info{
        {.steps = 2, .seed = seed, .lr = lr}, tokenizer_of("ab"), {.step = steps_taken, .text_digest = text}};
    gpt::save_checkpoint(run / "last.safetensors", info, model);
    gpt::detail::save_private_file(run, info, {});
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

/// Runs of 100 steps, of which each test changes one thing.
class Likeness : public Groups {
 protected:
  struct Run {
    gpt::CheckpointInfo info;
    int64_t sequences = 50;
    std::map<int64_t, double> val_losses;
    std::string name;
  };

  /// A baseline of two seeds, and two more runs that are better by 1 and have been through `change`.
  void add_pair(
      const std::function<void(Run&)>& change, const std::function<void(Run&)>& change_all = [](Run&) {}) {
    runs.clear();
    for (const int i : {0, 1, 2, 3}) {
      Run run{.info = {{.steps = 100, .seed = i % 2, .eval_every = 50},
                       tokenizer_of("ab"),
                       {.step = 100, .text_digest = "text", .text_tokens = 1000}},
              .val_losses = {{50, 9}, {100, (i < 2 ? 3 : 2) + 0.01 * i * i}},
              .name = "private/run" + std::to_string(made++)};
      run.info.settings.model = model.config();
      change_all(run);
      if (i >= 2) change(run);
      store(run);
    }
  }
  void store(const Run& run) {
    create_directories(runs.emplace_back(folder / run.name));
    gpt::save_checkpoint(runs.back() / "last.safetensors", run.info, gpt::Gpt(run.info.settings.model));
    gpt::detail::save_private_file(runs.back(), run.info, {});
    std::string lines;
    for (const auto& [step, loss] : run.val_losses) {
      lines += gpt::to_json_line({.step = step, .train_loss = loss, .val_loss = loss, .val_windows = run.sequences});
    }
    write_file(runs.back() / "metrics.jsonl", lines);
  }
  std::string verdict(
      const std::function<void(Run&)>& change, const std::function<void(Run&)>& change_all = [](Run&) {}) {
    add_pair(change, change_all);
    return groups().at(1).at("verdict");
  }
  std::string page() const {
    gpt::Comparison(runs).write_page(folder / "page.html");
    return read_file(folder / "page.html");
  }

  int made = 0;
};

TEST_F(Likeness, OfValidationSequencesDecidesWhetherRunsAreRanked) {
  const auto limit = [](int64_t most) {
    return [most](Run& run) {
      run.info.settings.eval_windows = most;
      run.sequences = std::min(run.sequences, most);
    };
  };
  const auto longer = [](Run& run) {
    run.info.settings.model.context *= 2;
    run.sequences = std::min<int64_t>(run.sequences, 25);
  };
  EXPECT_EQ(verdict(limit(4)), "other windows");
  EXPECT_TRUE(groups()[1]["difference"].is_null());
  EXPECT_EQ(verdict(limit(60)), "better");
  EXPECT_EQ(verdict(longer), "better");
  EXPECT_EQ(verdict(longer, limit(60)), "better");
  EXPECT_EQ(verdict(longer, limit(4)), "other windows");
}

TEST_F(Likeness, OfDataTakesInBlocksItemsAndTheirSources) {
  const auto items = [](Run& run) { run.info.settings.items = "lines"; };
  const auto tuned = [](Run& run) { run.info.progress.source_digest = "weights"; };
  EXPECT_EQ(verdict([](Run& run) { run.info.settings.split = "blocks"; }), "other data");
  EXPECT_EQ(verdict([](Run& run) { run.info.settings.split_block = 64; }), "other data");
  EXPECT_EQ(verdict(items), "other data");
  EXPECT_EQ(verdict(tuned), "better");
  EXPECT_EQ(verdict(tuned, items), "other data");
  const auto items_with_val_data = [&](Run& run) {
    items(run);
    run.info.settings.val_data = {"held.txt"};
  };
  EXPECT_EQ(verdict(tuned, items_with_val_data), "better");
}

TEST_F(Likeness, GivesNoCreditForMoreEvaluations) {
  const auto lucky = [](Run& run) {
    run.info.settings.eval_every = 25;
    run.val_losses.insert({{25, 9}, {75, 0.5}});
    run.val_losses[100] += 2;
  };
  EXPECT_EQ(verdict(lucky), "worse");
  EXPECT_TRUE(contains(table(), "--eval-every"));
}

TEST_F(Likeness, OfTextsIsNotTakenForGrantedWithoutDigests) {
  const auto sent = [](Run& run) { run.info.progress.text_digest.clear(); };
  EXPECT_EQ(verdict([](Run& run) { run.info.settings.lr = 1; }, sent), "better");
  EXPECT_TRUE(contains(gpt::Comparison(runs).caveat(), "no record of its text"));
  EXPECT_TRUE(contains(page(), "no record of its text"));
  EXPECT_EQ(verdict(sent), "better");
  add_pair([](Run& run) { run.info.settings.lr = 1; });
  EXPECT_EQ(gpt::Comparison(runs).caveat(), "");
  EXPECT_EQ(verdict([](Run& run) { ++run.info.progress.text_tokens; }, sent), "other data");
  EXPECT_EQ(verdict([](Run& run) { run.info.tokenizer = tokenizer_of("xy"); }, sent), "other data");
}

TEST_F(Likeness, OfSourcesIsByContentAndThePageHasNoPath) {
  add_pair([](Run& run) { run.info.progress.source_digest = "trained further"; },
           [&](Run& run) {
             run.info.settings.init_from =
                 folder / (run.info.settings.seed == 0 ? "base" : "moved") / "best.safetensors";
             run.info.progress.source_digest = "weights";
             if (made <= 2) run.name = made == 1 ? "private/one/run" : "private/two/run";
           });
  ASSERT_EQ(groups().size(), 2);
  EXPECT_EQ(groups()[0]["label"], "init-from=base #1");
  EXPECT_EQ(groups()[1]["label"], "init-from=base #2");
  for (const char* name : {"<td>one/run</td>", "<td>two/run</td>", "<td>run2</td>"})
    EXPECT_TRUE(contains(page(), name)) << name;
  EXPECT_FALSE(contains(page(), "private") || contains(page(), folder.path().filename().string()));
}

TEST_F(Likeness, OfSettingsTakesInTheChangesThatMatter) {
  const auto resumed = [](const std::vector<gpt::SettingChange>& changes) {
    return [changes](Run& run) {
      run.info.settings.seed += 2;
      run.info.progress.changes = changes;
      for (const auto& change : changes)
        gpt::apply_overrides({{change.name, change.after}, {"muon-lr", "0.02"}}, run.info.settings);
    };
  };
  add_pair(resumed({{10, "lr", "0.001", "1"}, {20, "lr", "1", "0.001"}}));
  EXPECT_EQ(groups().at(1)["label"], "lr=0.001, 1 after step 10, 0.001 after step 20");
  add_pair(resumed({{0, "lr", "1", "0.001"}, {9, "threads", "0", "2"}, {9, "clip", "1", "2"}, {9, "clip", "2", "1"}}));
  EXPECT_EQ(groups().size(), 1);
}

TEST_F(Likeness, OfSettingsIsReadFromBothCheckpointsIfNoChangeIsRecorded) {
  add_pair([](Run& run) { run.info.settings.seed += 2; });
  gpt::CheckpointInfo best = gpt::read_checkpoint_info(runs[3] / "last.safetensors");
  best.progress.step = 50;
  best.settings.clip = 2;
  gpt::save_checkpoint(runs[3] / "best.safetensors", best, model);
  EXPECT_EQ(groups().at(1)["label"], "clip=2, 1 after step 50");
}

}  // namespace
}  // namespace flashgrad::test
