// Runs on items and on blocks.
#include <flashgrad/gpt/train/findings.h>

#include "program.h"

namespace flashgrad::test {
namespace {

TEST(ItemRuns, ResumeBitForBitWithinAnItem) {
  Workshop shop(made_up_names(20));
  const gpt::Overrides settings = {{"items", "lines"}, {"dropout", "0.1"}, {"steps", "20"}, {"accumulate", "2"}};
  shop.train("whole", settings);
  shop.train("run", settings, {.stop_after = 9});
  shop.resume("run");
  EXPECT_TRUE(same_tensors(shop.last("run"), shop.last("whole")));
  EXPECT_TRUE(throws([&] { shop.resume("run", {{"items", "paragraphs"}, {"steps", "30"}}); }, {"--items", "lines"}));
}

TEST(ItemRuns, EqualItemsStayOnOneSideWhateverTheOrderAndSeed) {
  const std::string names = made_up_names(60);
  Workshop shop(names);
  shop.train("once", {{"items", "lines"}});
  const gpt::RunOutline once = shop.outline;
  EXPECT_EQ(once.train_items, 54);
  EXPECT_EQ(once.val_items, 6);
  EXPECT_EQ(once.train_tokens + once.val_tokens, names.size());

  const size_t middle = names.find('\n', 200) + 1;
  write_file(shop.text(), names.substr(middle) + names + names + names.substr(0, middle));
  shop.train("thrice", {{"items", "lines"}, {"seed", "5"}});
  EXPECT_EQ(shop.outline.val_items, 18);
  EXPECT_EQ(shop.outline.val_tokens, 3 * once.val_tokens);

  write_file(shop.text(), "ann\nann\n");
  EXPECT_TRUE(throws([&] { shop.train("one", {{"items", "lines"}}); }, {"one different item"}));
}

TEST(ItemRuns, FineTuningKeepsTheRulesOfItsSource) {
  Workshop shop(made_up_names(300));
  const auto stored = [&](const char* run) { return gpt::read_checkpoint_info(shop.last(run)); };
  shop.train("library");
  shop.train("preset", {{"preset", "tiny"}});
  shop.train("blocks", {{"split", "blocks"}});
  shop.train("from-blocks", {}, {.init_from = shop.scratch / "blocks"});
  shop.train("from-preset", {}, {.init_from = shop.scratch / "preset"});
  EXPECT_EQ(stored("library").settings.split, "content");
  for (const char* run : {"preset", "from-preset"}) EXPECT_EQ(stored(run).settings.split, "last") << run;
  for (const char* run : {"blocks", "from-blocks"}) EXPECT_EQ(stored(run).settings.split, "blocks") << run;

  shop.train("items", {{"items", "lines"}}, {.init_from = shop.scratch / "library"});
  EXPECT_EQ(stored("items").tokenizer.end_of_text(), stored("library").tokenizer.size());
  shop.train("again", {}, {.init_from = shop.scratch / "items"});
  EXPECT_EQ(shop.outline.val_items, 30);
  shop.train("text", {{"items", "none"}}, {.init_from = shop.scratch / "items"});
  EXPECT_FALSE(stored("text").tokenizer.is_for_items());
}

TEST(BlockRuns, ValidateOnAllOfATextAndResume) {
  Workshop shop(prose(9000) + std::string(1000, 'z'));
  const double last = *shop.train("last", {{"steps", "40"}, {"split", "last"}}).last.val_loss;
  const double blocks = *shop.train("blocks", {{"steps", "40"}, {"split", "blocks"}}).last.val_loss;
  EXPECT_NEAR(shop.outline.val_tokens, 1000, 3);
  EXPECT_LT(blocks, 0.8 * last);
  shop.train("run", {{"steps", "40"}, {"split", "blocks"}}, {.stop_after = 9});
  shop.resume("run");
  EXPECT_TRUE(same_tensors(shop.last("run"), shop.last("blocks")));
  EXPECT_GT(gpt::read_metrics(shop.scratch / "run").back().longest_copy, 2);
}

TEST(Overfitting, IsToldFromOneEvaluationAndWithdrawnByABetterOne) {
  Workshop shop(made_up_names(20));
  shop.train("run", {{"items", "lines"}, {"steps", "300"}, {"eval-every", "300"}, {"dropout", "0"}, {"context", "16"}});
  EXPECT_TRUE(mentions(shop.notices, {"overfits", "far above"}));
  EXPECT_TRUE(mentions(read_file(shop.scratch / "run/report.html"), {"overfits", "were copies"}));

  // After the validation text has been learned too, the loss on it is lower than ever.
  write_file(shop.scratch / "val.txt", "zzzz zzzz zzzz zzzz");
  write_file(shop.text(), prose(200) + "zzzz zzzz zzzz zzzz");
  shop.notices.clear();
  shop.train("turns", {{"steps", "400"}, {"eval-every", "20"}, {"dropout", "0"}},
             {.val_data = {shop.scratch / "val.txt"}});
  EXPECT_TRUE(mentions(shop.notices, {"overfits", "withdrawn"}));

  const std::vector<gpt::Metric> gap = {{.step = 10, .train_loss = 1, .val_loss = 3}};
  const auto with_text_of = [](int64_t tokens) { return gpt::CheckpointInfo{.progress = {.text_tokens = tokens}}; };
  EXPECT_TRUE(gpt::detail::find_overfitting(gap, with_text_of(1000)));
  EXPECT_FALSE(gpt::detail::find_overfitting(gap, with_text_of(1'000'000)));
}

}  // namespace
}  // namespace flashgrad::test
