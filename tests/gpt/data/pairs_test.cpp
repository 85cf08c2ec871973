// --items pairs: tables and JSON Lines as people save them, and a pair's tokens.
#include <flashgrad/gpt/data/corpus.h>

#include "small_models.h"

namespace flashgrad::test {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

class PairFiles : public testing::Test {
 protected:
  gpt::Text read(const std::string& content, const std::string& name = "pairs.csv",
                 const std::string& rule = "pairs:q,a") const {
    write_file(scratch / name, content);
    return gpt::Text::read({scratch / name}, {.items = rule});
  }
  static Pairs pairs_of(const gpt::Text& text) {
    Pairs pairs;
    text.for_each_piece([&](std::u32string_view item) {
      const auto pair = gpt::detail::dialogue_of(item, gpt::detail::ItemRule(text.items()), false);
      pairs.emplace_back(pair.at(0).content, pair.at(1).content);
    });
    return pairs;
  }
  testing::AssertionResult refuses(const std::string& content, const std::vector<std::string>& parts,
                                   const std::string& name = "pairs.csv") const {
    return throws([&] { read(content, name); }, parts);
  }

  ScratchFolder scratch;
};

TEST_F(PairFiles, GiveTheCleanFilesPairsHoweverTheyAreSaved) {
  const std::string clean = "q,a\n1+2,3\n\"x, y;\nz\",\"é \"\"5\"\"\"\n";
  const gpt::Text expected = read(clean);
  EXPECT_EQ(pairs_of(expected), (Pairs{{"1+2", "3"}, {"x, y;\nz", "é \"5\""}}));
  const std::string last = clean.substr(10);
  const std::string swapped = "\"é \"\"5\"\"\",\"x, y;\nz\"";
  const std::string as_json =
      "{\"q\": \"1+2\", \"a\": 3}\n\n{\"A\": \"é \\\"5\\\"\", \"q\": \"x, y;\\nz\", \"n\": [NaN]}";
  const Pairs files = {{"windows.csv", "\xEF\xBB\xBFq,a\r\n1+2,3\r\n\"x, y;\r\nz\",\"é \"\"5\"\"\""},
                       {"semicolons.csv", "sep=;\nq;a\n1+2;3\n" + replaced(last, "\",\"", "\";\"")},
                       {"tabs.tsv", "n\tq\ta\n\t1+2\t3\n\t" + replaced(last, "\",\"", "\"\t\"")},
                       {"bars.txt", "q|a\n1+2|3\n" + replaced(last, "\",\"", "\"|\"")},
                       {"titled.csv", "\"Sums\" of a, and q\nq only,a\n\n" + clean},
                       {"gaps.csv", "q,a,\n\n1+2,3,\n  \n,,\n" + last + ",,\n"},
                       {"spaced.csv", " Q , \"A\"\n 1+2 , 3,\n" + replaced(last, "\",\"", "\" , \"")},
                       {"wrapped.csv", "q\u00A0,\"\u200Ba\n\"\n1+2,3\n" + last},
                       {"reordered.CSV", "id,a,q\n1,3,1+2\n2," + swapped},
                       {"joined.csv", "q,a\n1+2,3\nq,a\n" + last},
                       {"decomposed.csv", replaced(clean, "é", "e\u0301")},
                       {"bare-quotes.csv", "q,a\n1+2,3\n\"x, y;\nz\",é \"5\"\n"},
                       {"lines.jsonl", as_json},
                       {"unnamed", "\n " + as_json}};
  for (const auto& [name, content] : files) {
    const gpt::Text text = read(content, name);
    EXPECT_EQ(text.fingerprint(), expected.fingerprint()) << name;
    EXPECT_EQ(text.notices(), std::vector<std::string>()) << name;
  }
}

TEST_F(PairFiles, KeepWhatTheirCellsSpell) {
  EXPECT_EQ(pairs_of(read("q\ta\n\"Go,\" he said\t\"Va\n\"ok\"\t1,5\n", "raw.tsv")),
            (Pairs{{"\"Go,\" he said", "\"Va"}, {"\"ok\"", "1,5"}}));
  EXPECT_EQ(pairs_of(read("q,a\n\" x \",007\n")), (Pairs{{" x ", "007"}}));
  EXPECT_EQ(pairs_of(read("a,A\n1,2\n", "cases.csv", "pairs:A,a")), (Pairs{{"2", "1"}}));
  EXPECT_EQ(pairs_of(read("ВОПРОС,Réponse\n1,2\n", "names.csv", "pairs:вопрос, RÉPONSE")), (Pairs{{"1", "2"}}));
  EXPECT_EQ(pairs_of(read("\"x, y\";Q: \"z\"\n1;2\n", "marks.csv", "pairs:\"x, y\",q: \"z\"")), (Pairs{{"1", "2"}}));
  // Under a comma, each of these rows would be a header.
  EXPECT_EQ(pairs_of(read("q;a\nb,q,a,c;1\nq,a,a,b;2\n")), (Pairs{{"b,q,a,c", "1"}, {"q,a,a,b", "2"}}));
  EXPECT_EQ(pairs_of(read("a,a\nq,a\n1,2\n")), (Pairs{{"1", "2"}}));
  EXPECT_EQ(pairs_of(read(R"({"x": "\\\" 1.0", "q": 2.50, "a": 123456789012345678901234})"
                          "\n"
                          R"({"q": -1e3, "a": false})",
                          "numbers.jsonl")),
            (Pairs{{"2.50", "123456789012345678901234"}, {"-1e3", "false"}}));
  // Cells reach across the pieces in which a file is read.
  const std::string cell = repeated("é,\n", 30'000);
  EXPECT_EQ(pairs_of(read("q,a\n\"" + cell + "\",1\n2,3")), (Pairs{{cell, "1"}, {"2", "3"}}));
}

TEST_F(PairFiles, TellOfRowsThatTheyLeaveOut) {
  const gpt::Text table = read("q,a\n\"1\n\",2\n\n3,\n,4\nTotal\n");
  EXPECT_EQ(table.item_count(), 1);
  EXPECT_TRUE(contains(table.notices().at(0), "3 row(s) with an empty input or answer, the first on line 5"));
  const gpt::Text lines = read("{\"q\": 1, \"a\": 2}\n{\"q\": 1, \"a\": NaN}\n{\"q\": null, \"a\": 2}", "x.jsonl");
  EXPECT_TRUE(contains(lines.notices().at(0), "2 row(s) with an empty input or answer, the first on line 2"));
}

TEST_F(PairFiles, AreRefusedWithTheCause) {
  EXPECT_TRUE(
      refuses("Title, of it all, and more, yet\nid;Q;result\n1;2;3\n", {"no column \"a\"", R"("id", "Q", "result")"}));
  EXPECT_TRUE(refuses("Title\nx;y\n1,5;2\n", {"no column \"q\"", R"(line 2 has "x", "y")"}));
  EXPECT_TRUE(refuses("q,a,a\n1,2,3\n", {"line 1", "\"a\" twice"}));
  EXPECT_TRUE(refuses("q,a\n1,2\nx, y,3\n", {"line 3 has 3 cells", "quotes"}));
  EXPECT_TRUE(refuses("q,a,note\n1,2,\nx, y,3,\n", {"line 3 has 4 cells"}));
  EXPECT_TRUE(refuses("q,a\n1,2\n\"3,4\n5,6\n", {"line 3 opens a quote"}));
  EXPECT_TRUE(refuses("q,a\n\"Go\" on,2\n\"3\",4\n", {"line 2 opens a quote"}));
  // As R writes a quote, and as it parts cells by default.
  EXPECT_TRUE(refuses("\"q\"\t\"a\"\n\"\\\"Go\\\" on\"\t\"1\"\n", {"line 2 opens a quote"}));
  EXPECT_TRUE(refuses("\"q\" \"a\"\n\"1\" \"2\"\n", {"quotes do not close before a comma"}));
  EXPECT_TRUE(refuses("q,a\n1,2\na,q\n4,3\n", {"line 3 has the header's names in another order"}));
  EXPECT_TRUE(refuses("\"x\ny\",a\n", {R"(has "x\ny", "a")"}));
  EXPECT_TRUE(refuses(std::string("PK\3\4\0\0", 6), {"Save its table as CSV"}, "pairs.xlsx"));
  EXPECT_TRUE(throws([&] { read(R"({"q": 1})", "x.jsonl", "pairs:q,Q"); }, {"lacks the field \"Q\""}));
  EXPECT_TRUE(refuses("q,a\n", {"no row with both"}));
  EXPECT_TRUE(refuses("", {"no rows"}));
  EXPECT_TRUE(refuses("\n{\"q\": 1, \"b\": 2}", {"line 2 lacks the field \"a\"", R"("b", "q")"}, "x.jsonl"));
  EXPECT_TRUE(refuses(R"({"q": 1, "a": [2]})", {"line 1 has a JSON array in \"a\""}, "x.jsonl"));
  for (const char* rule : {"pairs:q", "pairs:q,", "pairs:q,q", "pairs:q,a,b"})
    EXPECT_TRUE(throws([&] { read("q,a\n1,2\n", "x.csv", rule); }, {"two different names"})) << rule;
}

TEST_F(PairFiles, ArePromptAndAnswerInTheTokensThatAnsweringUses) {
  const gpt::Text text = read("q,a\nthe cat,\" sat\"\n");
  const gpt::Tokenizer own = gpt::Tokenizer(text).for_items();
  const gpt::Tokenizer pretrained = gpt::load_model(fixture("llama/smol")).tokenizer;
  std::vector<int64_t> own_prompt = own.encode("the cat");
  for (const bool first : {true, false})
    own_prompt.insert(first ? own_prompt.begin() : own_prompt.end(), own.size() - 1);
  for (const auto& [tokenizer, prompt] :
       {std::pair(own, own_prompt), {pretrained, pretrained.encode("the cat\nAnswer:\n")}}) {
    std::vector<int64_t> answer = tokenizer.encode(" sat");
    answer.push_back(tokenizer.end_of_text().value_or(-1));
    std::vector<int64_t> ids = prompt;
    ids.insert(ids.end(), answer.begin(), answer.end() - 1);
    std::vector<int64_t> targets(prompt.size() - 1, gpt::Batch::padding);
    targets.insert(targets.end(), answer.begin(), answer.end());

    const gpt::detail::Tokens tokens = gpt::detail::encode_items(tokenizer, text);
    const gpt::Batch batch = gpt::detail::make_loader(tokens, {1, std::ssize(ids), 0, cpu})->next();
    EXPECT_EQ(batch.ids.to_vector<int64_t>(), ids);
    EXPECT_EQ(batch.targets.to_vector<int64_t>(), targets);
    gpt::detail::DialogueEncoder encoder(tokenizer, gpt::detail::ItemRule(text.items()));
    EXPECT_EQ(encoder.encode(std::vector<gpt::detail::Message>{{"user", "the cat"}}, true).ids, prompt);
  }
}

}  // namespace
}  // namespace flashgrad::test
