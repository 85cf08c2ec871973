// sample, score and eval on a model of items.
#include <nlohmann/json.hpp>
#include <set>

#include "program.h"

namespace flashgrad::test {
namespace {

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

class Lists : public Program {
 protected:
  std::string learn(size_t count, const std::string& steps) {
    write_file(scratch / "text.txt", made_up_names(count));
    names = lines_of(made_up_names(count));
    return succeed(gpt(train(
        "run", {{"items", "lines"}, {"context", "16"}, {"steps", steps}, {"eval-every", steps}, {"dropout", "0"}})));
  }
  std::vector<std::string> sample(const std::string& flags) const {
    return lines_of(succeed(gpt("sample run --device cpu " + flags)));
  }
  int64_t copies_in(const std::vector<std::string>& items) const {
    return std::ranges::count_if(items, [&](const std::string& item) { return std::ranges::count(names, item) > 0; });
  }

  std::vector<std::string> names;
};

TEST_F(Lists, SampleWritesWholeItemsAndNewOnesWithoutTheTrainingFile) {
  learn(300, "150");
  remove(scratch / "text.txt");
  const std::vector<std::string> plain = sample("--samples 600 --seed 1");
  ASSERT_EQ(plain.size(), 600);
  EXPECT_GT(copies_in(plain), 0);
  EXPECT_EQ(std::ranges::count(plain, ""), 0);
  EXPECT_EQ(sample("--samples 5 --seed 1 --no-cache"), std::vector(plain.begin(), plain.begin() + 5));
  const auto other = sample("--samples 3 --seed 2");
  EXPECT_EQ(std::search(plain.begin(), plain.end(), other.begin(), other.end()), plain.end());
  for (const std::string& item : sample("--samples 20 --prompt ki")) EXPECT_TRUE(item.starts_with("ki")) << item;

  const std::vector<std::string> fresh = sample("--samples 600 --seed 1 --new");
  EXPECT_EQ(std::set(fresh.begin(), fresh.end()).size(), 600);
  EXPECT_EQ(copies_in(fresh), 0);
  const auto first = nlohmann::json::parse(sample("--samples 2 --seed 1 --json").at(0));
  EXPECT_EQ(first, (nlohmann::json{{"text", plain[0]}, {"whole", true}, {"copy", copies_in({plain[0]}) > 0}}));
  EXPECT_TRUE(mentions(run("sample run --tokens 2").err, {"were cut"}));

  const Outcome few = run("sample run --samples 5 --new --temperature 0");
  EXPECT_EQ(few.status, 1);
  EXPECT_TRUE(mentions(few.err, {"found only", "of the 5 asked for"}));
}

TEST_F(Lists, SampleWritesItemsAsItDrawsThem) {
  learn(100, "20");
  const std::string first = succeed("\"$gpt\" sample run --seed 1 --samples 100000000000 | head -n 3");
  EXPECT_EQ(lines_of(first), sample("--seed 1 --samples 3"));
}

TEST_F(Lists, NewItemsAreNotThoseOfTheRunsThatTheModelStartedFrom) {
  learn(20, "400");
  write_file(scratch / "text.txt", made_up_names(20, 2));
  succeed("mv run source; " + gpt(train("run", {{"context", "16"}, {"steps", "1"}}) + " --init-from source"));
  succeed("rm -r source; " + gpt("train --resume run --steps 2"));
  EXPECT_GT(copies_in(sample("--samples 100 --seed 1")), 20);
  EXPECT_EQ(copies_in(sample("--samples 30 --seed 1 --new")), 0);
}

TEST_F(Lists, TheShareOfCopiesIsWhatADirectCountFinds) {
  const std::string shown = learn(20, "400");
  const gpt::Metric last = gpt::read_metrics(scratch / "run").back();
  const std::string count = std::to_string(last.sampled_items);
  EXPECT_GT(last.copied_items, last.sampled_items / 2);
  EXPECT_EQ(last.copied_items, copies_in(sample("--seed 0 --samples " + count)));
  EXPECT_TRUE(mentions(shown, {std::to_string(last.copied_items) + " of " + count + " sampled items"}));
}

TEST_F(Lists, ScoreGivesEachItemInOrderAndEvalTheirMean) {
  learn(100, "20");
  write_file(scratch / "some.txt", "anbo\r\n\r\nkikikikikikikikikikiki\r\nanbo\r\nr");
  std::vector<nlohmann::json> scores;
  for (const std::string& line : lines_of(succeed(gpt("score run --data some.txt --json"))))
    scores.push_back(nlohmann::json::parse(line));
  ASSERT_EQ(scores.size(), 4);
  EXPECT_EQ(scores[3]["text"], "r");
  EXPECT_EQ(scores[1]["tokens"], 23);
  EXPECT_NEAR(scores[0]["loss"], scores[2]["loss"], 1e-5);
  double sum = 0;
  for (const auto& score : scores) sum += score["loss"].get<double>() * score["tokens"].get<double>();
  const auto all = nlohmann::json::parse(succeed(gpt("eval run --data some.txt --json")));
  EXPECT_EQ(all["tokens"], 35);
  EXPECT_NEAR(all["loss"], sum / 35, 1e-9);
}

TEST_F(Lists, AModelOfOneTextScoresLinesAndEvaluatesAShortText) {
  succeed(gpt(train("run")));
  write_file(scratch / "line.txt", "a cat");
  write_file(scratch / "short.txt", "\na cat\n");
  const auto line = nlohmann::json::parse(succeed(gpt("score run --data line.txt --json")));
  const auto text = nlohmann::json::parse(succeed(gpt("eval run --data short.txt --json")));
  EXPECT_EQ(line["tokens"], 6);
  EXPECT_EQ(text["tokens"], 6);
  EXPECT_NEAR(line["loss"], text["loss"], 1e-6);
  EXPECT_TRUE(mentions(run("sample run --new").err, {"--new", "--items"}));
}

TEST_F(Lists, ItemsOfSeveralLinesAreWrittenApart) {
  std::string poems;
  for (const std::string& name : lines_of(made_up_names(50)))
    poems.append(name).append("\n").append(name).append("\n\n");
  write_file(scratch / "text.txt", poems);
  succeed(
      gpt("sweep" + train("all", {{"items", "paragraphs"}}).substr(5) + " --vary attention=causal,gated --seeds 1"));
  const std::string written = succeed(gpt("sample all/attention=gated,seed=1 --samples 9 --seed 1"));
  EXPECT_EQ(std::ranges::count(lines_of(written), "---"), 8);
}

}  // namespace
}  // namespace flashgrad::test
