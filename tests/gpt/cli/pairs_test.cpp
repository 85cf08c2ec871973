// train, sample, eval, score and export on a model of pairs.
#include <nlohmann/json.hpp>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

/// Each name, and its first syllable.
std::string first_syllables(size_t count) {
  std::string table = "Name;Start\r\n";
  std::istringstream names(made_up_names(count));
  for (std::string name; std::getline(names, name);) table += name + ";" + name.substr(0, 2) + "\r\n";
  return table;
}

gpt::Overrides for_syllables(gpt::Overrides changes = {}) {
  changes.insert({{"items", "pairs:name,start"}, {"context", "32"}, {"batch", "8"}});
  return changes;
}

using PairModels = Program;

TEST_F(PairModels, LearnToAnswerAndShowWhatTheyGetWrong) {
  write_file(scratch / "text.txt", first_syllables(400));
  const std::string log =
      succeed(gpt(train("run", for_syllables({{"steps", "200"}, {"eval-every", "200"}, {"width", "32"}}))));
  EXPECT_TRUE(mentions(log, {"right 100.0% of 40", "40 of 40 answers", "sample run --prompt", "\n right  "}));
  EXPECT_EQ(succeed(gpt("sample run --prompt kiboda")), "ki\n");
  EXPECT_EQ(nlohmann::json::parse(succeed(gpt("sample run --prompt fuanel --json"))),
            (nlohmann::json{{"input", "fuanel"}, {"answer", "fu"}, {"whole", true}}));
  EXPECT_FALSE(contains(run("sample run --prompt kiboda").err, "--seed"));
  EXPECT_TRUE(contains(run("sample run --prompt kiboda --temperature 0.8").err, "--seed"));
  EXPECT_TRUE(mentions(run("sample run").err, {"needs a --prompt"}));
  EXPECT_TRUE(mentions(run("sample run --prompt kiz").err, {"'z'"}));
  EXPECT_TRUE(mentions(run("sample run --prompt " + repeated("an", 16)).err, {"34 tokens", "context is 32"}));
  // Beyond the context, the model would lose sight of its input.
  const Outcome cut = run("sample run --prompt " + repeated("ki", 15));
  EXPECT_EQ(cut.out.size(), 2);
  EXPECT_TRUE(mentions(cut.err, {"was cut", "context of 32"}));

  write_file(scratch / "test.jsonl",
             "{\"name\": \"kiboda\", \"start\": \"ki\"}\n{\"name\": \"fuanel\", \"start\": \"fun\"}");
  EXPECT_TRUE(mentions(succeed(gpt("eval run --data test.jsonl")),
                       {"1 of 2 answers (50.0%)", "input   fuanel\n model  fu\n truth  fun\n"}));
  const auto all = nlohmann::json::parse(succeed(gpt("eval run --data test.jsonl --json")));
  EXPECT_EQ(all["tokens"], 7);
  EXPECT_EQ(all["right_share"], 0.5);
  EXPECT_EQ(all["wrong"], nlohmann::json::parse(R"([{"input": "fuanel", "answer": "fu", "truth": "fun"}])"));
  std::istringstream scores(succeed(gpt("score run --data test.jsonl --json")));
  nlohmann::json right;
  nlohmann::json wrong;
  scores >> right >> wrong;
  EXPECT_EQ(wrong["answer"], "fun");
  EXPECT_NEAR(3 * right["loss"].get<double>() + 4 * wrong["loss"].get<double>(), 7 * all["loss"].get<double>(), 1e-9);
  EXPECT_TRUE(mentions(run("eval run --data test.jsonl --context 8").err, {"never cut"}));

  succeed(gpt("export run --to exported"));
  EXPECT_EQ(succeed(gpt("sample exported --prompt kiboda")), "ki\n");
  EXPECT_TRUE(mentions(succeed(gpt("compare run")), {"right", "100.0%"}));
}

TEST_F(PairModels, AreQuotedByTheReportAloneAndOnlyIfItMay) {
  write_file(scratch / "text.txt", first_syllables(20));
  write_file(scratch / "held.csv", "name,start\n<i>secret</i>,hidden\n");
  succeed(gpt(train("open", for_syllables()) + " --val-data held.csv"));
  EXPECT_TRUE(mentions(read_file(scratch / "open/report.html"),
                       {"0 of 1 answers", "<td>&#60;i&#62;secret&#60;/i&#62;</td>", "<td>hidden</td>"}));
  succeed(gpt(train("closed", for_syllables({{"report-answers", "0"}})) + " --val-data held.csv"));
  const std::string files = succeed("cat open/*.safetensors open/metrics.jsonl closed/*");
  EXPECT_TRUE(contains(files, "0 of 1 answers") && contains(files, "\"right_answers\":0"));
  EXPECT_FALSE(contains(files, "secret") || contains(files, "hidden<") || contains(files, ">&#60;<"));
}

TEST_F(PairModels, ThatWerePretrainedAnswerAsTheirExportDoes) {
  write_file(scratch / "text.txt", first_syllables(20));
  write_file(scratch / "one.csv", "name,start\nkiboda,ki\n");
  succeed(gpt(
      "train --data text.txt --items pairs:name,start --out run --steps 3 --device cpu --dtype float32 --init-from " +
      fixture("chat/model").string()));
  succeed(gpt("export run --to exported"));
  EXPECT_EQ(succeed(gpt("eval exported --data one.csv")), succeed(gpt("eval run --data one.csv")));
  EXPECT_TRUE(mentions(run("chat run </dev/null").err, {"has learned pairs", "sample --prompt"}));
}

TEST_F(Job, RanksWeighEveryAnswerAlike) {
  write_file(scratch / "text.txt", first_syllables(40));
  succeed(gpt(train("one", for_syllables({{"batch", "3"}}))));
  succeed(mpirun(2, train("two", for_syllables({{"batch", "3"}}))));
  EXPECT_TRUE(close(tensor(losses_of(scratch / "two")), tensor(losses_of(scratch / "one")), 1e-4));
  EXPECT_NEAR(gpt::read_metrics(scratch / "two").back().val_loss.value_or(0),
              gpt::read_metrics(scratch / "one").back().val_loss.value_or(9), 1e-4);
}

}  // namespace
}  // namespace flashgrad::test
