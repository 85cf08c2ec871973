// Runs on pairs and chats, of which only the answers count.
#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/model/answers.h>
#include <flashgrad/gpt/train/evaluator.h>
#include <flashgrad/gpt/train/findings.h>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

using gpt::detail::Dialogue;

/// Each name, and its first syllable one to three times.
std::string table_of_names(size_t count) {
  std::string table = "name,start\n";
  std::istringstream names(made_up_names(count));
  for (std::string name; std::getline(names, name);)
    table += name + "," + repeated(name.substr(0, 2), static_cast<int>(name.size() / 2 - 2)) + "\n";
  return table;
}

gpt::Overrides on_pairs(gpt::Overrides changes = {}) {
  changes.insert({{"items", "pairs:name,start"}, {"context", "40"}});
  return changes;
}

/// A whole model whose `loss` cannot take a target that does not count.
struct RunningSum : gpt::LanguageModel {
  using LanguageModel::LanguageModel;
  Tensor& table = parameter("table", randn({config().vocabulary, config().vocabulary}));

  Tensor logits(const Tensor& ids) const override { return cumsum(embedding(ids, table), 1); }
  Tensor loss(const Tensor& ids, const Tensor& targets, Reduction /*reduction*/) const override {
    EXPECT_GE(min(targets).item<int64_t>(), 0);
    return -squeeze(gather(log_softmax(logits(ids), -1), 2, unsqueeze(targets, 2)), 2);
  }
};

TEST(PackedPairs, HaveTheLossOfTheirAnswersAlone) {
  const Workshop shop(table_of_names(7));
  const gpt::Text text = gpt::Text::read({shop.text()}, {.items = "pairs:name,start"});
  const gpt::Tokenizer tokenizer = gpt::Tokenizer(text).for_items();
  const gpt::detail::Tokens pairs = gpt::detail::encode_items(tokenizer, text);
  gpt::ModelConfig config = small_config(tokenizer.size());
  config.context = pairs.size();
  const gpt::Gpt packing = random_model(config);
  RunningSum separating(config);
  separating.eval();

  for (const gpt::LanguageModel* model : std::array<const gpt::LanguageModel*, 2>{&packing, &separating}) {
    double sum = 0;
    int64_t count = 0;
    text.for_each_piece([&](std::u32string_view item) {
      const Dialogue pair = gpt::detail::dialogue_of(item, gpt::detail::ItemRule(text.items()), false);
      std::vector<int64_t> ids = tokenizer.encode(pair[0].content);
      ids.insert(ids.begin(), tokenizer.size() - 1);
      ids.push_back(ids[0]);
      std::vector<int64_t> answer = tokenizer.encode(pair[1].content);
      answer.push_back(ids[0]);
      for (const int64_t id : answer) {
        sum -= log_softmax(model->next_logits(tensor(ids, {1, -1})), -1).to_vector<double>().at(id);
        ids.push_back(id);
        ++count;
      }
    });
    const gpt::Batch all = gpt::detail::make_loader(pairs, {1, config.context, 0, cpu})->next();
    EXPECT_NEAR(model->training_losses(all).main.item(), sum / count, 1e-4);
    const gpt::detail::Evaluator evaluator(pairs, {.context = 40});
    EXPECT_NEAR(evaluator.measure(*model).loss, sum, 1e-3);
    EXPECT_EQ(evaluator.measure(*model).tokens, count);
    EXPECT_EQ(evaluator.bytes_per_token(tokenizer), 1);
  }
}

TEST(PackedPairs, StayWholeSoEveryRowHasAnAnswer) {
  const Workshop shop(table_of_names(30));
  const gpt::Text text = gpt::Text::read({shop.text()}, {.items = "pairs:name,start"});
  const gpt::Tokenizer tokenizer = gpt::Tokenizer(text).for_items();
  const gpt::Batch batch =
      gpt::detail::make_loader(gpt::detail::encode_items(tokenizer, text), {50, 29, 0, cpu})->next();
  const int64_t end = tokenizer.size() - 1;
  const Tensor ends = sum(batch.targets == end, 1);
  EXPECT_GE(min(ends).item<int64_t>(), 1);
  EXPECT_TRUE(same(2 * ends, sum(batch.ids == end, 1)));
}

TEST(PairRuns, AreTheSameInPartsAndAfterAStop) {
  Workshop shop(table_of_names(40));
  shop.train("whole", on_pairs());
  shop.train("parts", on_pairs({{"accumulate", "4"}}));
  EXPECT_TRUE(close(tensor(losses_of(shop.scratch / "parts")), tensor(losses_of(shop.scratch / "whole")), 1e-4));
  shop.train("run", on_pairs(), {.stop_after = 3});
  shop.resume("run");
  EXPECT_TRUE(same_tensors(shop.last("run"), shop.last("whole")));
}

TEST(PairRuns, ValidateOnInputsThatTheyHaveNotTrainedOn) {
  const std::string table = table_of_names(40);
  std::string more = table;
  std::istringstream names(made_up_names(40));
  for (std::string name; std::getline(names, name);) more.append(name).append(",a\n").append(name).append(",b\n");
  Workshop shop(more);
  shop.train("run", on_pairs({{"tokenizer", "bpe:270"}}));
  EXPECT_EQ(shop.outline.val_items, 12);
  EXPECT_EQ(gpt::read_metrics(shop.scratch / "run").back().answered_items, 12);

  write_file(shop.scratch / "val.csv",
             "name,start\n" + made_up_names(1).substr(0, made_up_names(1).size() - 1) + ",c\nx,y\n");
  shop.train("given", on_pairs(), {.val_data = {shop.scratch / "val.csv"}});
  EXPECT_TRUE(mentions(shop.notices, {"1 of the 2 validation inputs are also training inputs"}));
}

TEST(PairRuns, NeverCutAPair) {
  Workshop shop(table_of_names(20) + "long " + repeated("an", 300) + ",an\n");
  EXPECT_TRUE(
      throws([&] { shop.train("run", on_pairs()); }, {"1 pair(s)", "number 21", "\"long anan", "--context 609"}));
  const gpt::RunOptions options{.folder = shop.scratch / "chosen",
                                .data = {shop.text()},
                                .overrides = {{"items", "pairs:name,start"}, {"steps", "1"}, {"device", "cpu"}}};
  gpt::train(options, shop);
  EXPECT_EQ(shop.outline.settings.model.context, 640);
}

TEST(PairRuns, FromScratchTakeMoreStepsAndHeadsThanAList) {
  const auto chosen = [](int64_t tokens, bool has_answers) {
    return gpt::choose_settings({}, {.flops_per_s = 7e10,
                                     .vocabulary = 12,
                                     .train_tokens = tokens,
                                     .val_tokens = tokens / 9,
                                     .item_tokens = 13,
                                     .has_answers = has_answers});
  };
  EXPECT_EQ(std::pair(chosen(220'000, true).steps, chosen(220'000, true).model.dropout), std::pair(1200L, 0.0));
  EXPECT_EQ(std::pair(chosen(60'000, true).steps, chosen(60'000, true).model.dropout), std::pair(1200L, 0.1));
  EXPECT_EQ(std::pair(chosen(60'000, true).model.layers, chosen(60'000, true).model.heads), std::pair(3L, 6L));
  const gpt::Workload few{
      .flops_per_s = 7e10, .vocabulary = 12, .train_tokens = 900, .item_tokens = 9, .has_answers = true};
  EXPECT_EQ(gpt::choose_settings({{"width", "64"}}, few).model.heads, 4);
  EXPECT_LT(chosen(60'000, false).steps, 300);
  EXPECT_EQ(chosen(1'000'000, true).steps, chosen(1'000'000, false).steps);

  const std::vector<gpt::Metric> wavering = {{.step = 1, .train_loss = 0.01, .val_loss = 0.001},
                                             {.step = 2, .train_loss = 0.001, .val_loss = 0.003}};
  EXPECT_FALSE(gpt::detail::find_overfitting(wavering, {.settings = {.items = "pairs:a,b"}}));
}

TEST(Grades, CountWhatSingleGreedyAnswersGetRight) {
  Workshop shop(table_of_names(300));
  shop.train("run", on_pairs({{"steps", "150"}, {"width", "32"}, {"eval-every", "150"}}));
  const gpt::LoadedAnyModel loaded = gpt::load_any_model(shop.scratch / "run");
  gpt::detail::Answerer answerer(*loaded.model, loaded.tokenizer, gpt::detail::ItemRule(loaded.settings.items));
  std::vector<Dialogue> pairs;
  std::istringstream names(made_up_names(6, 2));
  for (std::string name; std::getline(names, name);) {
    const auto own = answerer.answer(answerer.question(name), {.tokens = 12, .temperature = 0}, {});
    ASSERT_TRUE(own.whole && !own.text.empty()) << name;
    for (const std::string& truth : {own.text, own.text + "a", own.text.substr(0, own.text.size() - 1), "k" + own.text})
      pairs.push_back(gpt::detail::pair_of(name, truth));
  }
  gpt::detail::Grades grades{.most_examples = 4};
  EXPECT_FALSE(answerer.grade(pairs, grades, [] { return true; }));
  EXPECT_TRUE(answerer.grade(pairs, grades));
  EXPECT_EQ(std::pair(grades.right, grades.answered), std::pair(6L, 24L));
  ASSERT_EQ(grades.examples().size(), 4);
  for (const auto& [input, answer, truth] : grades.examples()) {
    EXPECT_EQ(answer, answerer.answer(answerer.question(input), {.temperature = 0}, {}).text);
    EXPECT_NE(answer, truth);
  }
}

TEST(ChatRuns, LearnTheTemplatesIdsOfTheRepliesAlone) {
  const std::string first =
      R"({"messages": [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "sat"},)"
      R"( {"role": "user", "content": "on"}, {"role": "assistant", "content": "a mat"}]})";
  Workshop shop(first);
  const gpt::LoadedAnyModel source = gpt::load_any_model(fixture("chat/model"));
  const auto [ids, learned] =
      gpt::detail::ChatTemplate(source.tokenizer).encode(gpt::detail::read_messages(first), false);
  const Tensor row = tensor(ids, {1, -1});
  const std::vector<double> losses =
      source.model->loss(slice(row, 1, 0, -1), slice(row, 1, 1), Reduction::none).to_vector<double>();
  double sum = 0;
  for (size_t i = 1; i < ids.size(); ++i) sum += learned[i] ? losses[i - 1] : 0;

  write_file(shop.scratch / "val.jsonl", replaced(first, "a cat", "a dog"));
  const auto train = [&](const std::filesystem::path& from) {
    gpt::train({.folder = shop.scratch / "run",
                .data = {shop.text()},
                .val_data = {shop.scratch / "val.jsonl"},
                .overrides = {{"items", "chat"}, {"steps", "1"}, {"device", "cpu"}, {"dtype", "float32"}},
                .init_from = from},
               shop);
  };
  EXPECT_TRUE(throws([&] { train({}); }, {"--items chat needs --init-from"}));
  EXPECT_TRUE(throws([&] { train(fixture("gpt2/bpe")); }, {"chat template"}));
  train(fixture("chat/model"));
  EXPECT_NEAR(losses_of(shop.scratch / "run").at(0), sum / std::ranges::count(learned, true), 1e-4);
  EXPECT_TRUE(mentions(read_file(shop.scratch / "run/report.html"), {"<td>on</td>", "<td>a mat</td>"}));
}

}  // namespace
}  // namespace flashgrad::test
