// --config, and values as people type them.
#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

class Config : public Program {
 protected:
  Config() {
    write_file(scratch / "C#.txt", prose(2000) + "Track #3 is \"é\"");
    succeed(gpt(train("run") + " --data C#.txt"));
  }
  Outcome with(const std::string& toml, const std::string& command = "sample run --seed 1") const {
    write_file(scratch / "my.toml", toml);
    return run(command + " --config my.toml");
  }
};

TEST_F(Config, MeansWhatTomlSays) {
  EXPECT_EQ(with("prompt = \"Track #3 is\" # why\ntokens = 0").out, "Track #3 is\n");
  EXPECT_EQ(with("\uFEFF[sample]\r\nprompt = '''\r\n\"é\"\r\nis'''\r\ntokens = 0\r\n").out, "\"é\"\nis\n");
  const std::string line = succeed(gpt("sample run --seed 1 --stop '\n' --stop '#'"));
  EXPECT_EQ(with("stop = [\n  \"\\n\",\n  \"#\", # why\n]").out, line);
  EXPECT_EQ(with("data = \"C#.txt\"", "eval run").out, succeed(gpt("eval run --data C#.txt")));
}

TEST_F(Config, ShowsTheQuotesThatAValueLacks) {
  EXPECT_TRUE(mentions(with("\npreset = tiny # why").err, {"my.toml, line 2", R"(preset = "tiny")"}));
  EXPECT_TRUE(mentions(with(R"(data=C:\C#.txt)").err, {"my.toml, line 1", R"(data = "C:\\C#.txt")"}));
  EXPECT_TRUE(mentions(with("data = [text.txt, C#.txt]").err, {"my.toml, line 1", R"(data = ["a.txt", "b.txt"])"}));
}

TEST_F(Config, NamesTheLineOfAMistake) {
  EXPECT_TRUE(mentions(with("tokens = 1\njust words\n").err, {"my.toml, line 2", "steps = 100"}));
  EXPECT_TRUE(mentions(with("tokens = 1\nprompt = \"open\n").err, {"my.toml, line 2"}));
  EXPECT_TRUE(mentions(with("tokens = 1\nprompt =\u00A0\"the\"\n").err, {"my.toml, line 2"}));
  EXPECT_TRUE(mentions(with("tokens = 1\ntokens = 2\n").err, {"my.toml, line 2"}));
  EXPECT_TRUE(mentions(with("\n[smaple]\ntokens = 1\n").err, {"my.toml, line 2", "[smaple]", "[sample]"}));
  EXPECT_TRUE(mentions(with("tokens = \"many\"").err, {"my.toml, line 1", "many"}));
  EXPECT_TRUE(mentions(with("prompt = [\"a\", \"b\"]").err, {"my.toml, line 1", "one value"}));
}

TEST_F(Config, NamesTheLineOfABadValue) {
  const std::string command = "train --data text.txt --out other";
  EXPECT_TRUE(mentions(with("\nbias = 'nope'", command).err, {"my.toml, line 2", "--bias", "true or false", "nope"}));
  EXPECT_TRUE(mentions(with("\nsteps = 'nope'", command).err, {"my.toml, line 2", "--steps", "nope"}));
  EXPECT_TRUE(mentions(with("top_k = 1\ntop-k = 2").err, {"my.toml, line 1", "my.toml, line 2", "--top-k"}));
  EXPECT_TRUE(mentions(run("sample run --json=nope").err, {"--json", "true or false"}));
  EXPECT_EQ(with("json = false\nprompt = 'the'\ntokens = 0").out, "the\n");
}

TEST_F(Config, RefusesAKeyOfManyDots) {
  const std::string key = repeated("a.", 20'000) + "a";
  const std::string quoted = repeated(R"("\"" . '=' . )", 10'000) + "a";
  for (const std::string& line : {key + " = 1", "[" + key + "]", "x = {y = 1, " + key + " = 1}", quoted + " = 1",
                                  R"(x = {y = """#"""", )" + key + " = 1}"}) {
    const Outcome outcome = with("tokens = 1\n" + line);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(mentions(outcome.err, {"my.toml, line 2", "dots"}));
  }
  EXPECT_EQ(with("tokens = 0\nstop = \"" + repeated("Well, no. ... ", 2000) + "\"").status, 0);
}

TEST_F(Config, TheSectionWinsOverTheTop) {
  // One key sorts before its section's name, and one after.
  EXPECT_EQ(with("prompt = 'cat'\ntokens = 5\n[sample]\nprompt = 'the'\ntokens = 0").out, "the\n");
  const std::string command = "train --data text.txt --preset tiny --layers 1 --width 8 --context 8 --threads 1 --out ";
  EXPECT_EQ(with("steps = 3\n[train]\nsteps = 2", command + "steps").status, 0);
  EXPECT_EQ(saved_step("steps"), 2);
  EXPECT_EQ(with("minutes = 5\n[train]\nsteps = 1", command + "minutes").status, 0);
  EXPECT_EQ(saved_step("minutes"), 1);
}

TEST_F(Config, PathsAndTextsAreLiteral) {
  write_file(scratch / "raw", "a");
  const std::string expected = succeed(gpt("eval run --data text.txt C#.txt"));
  for (const std::string name : {"[raw]", "[[rraaww]]", "[]", "++", "{}", "eval"}) {
    std::filesystem::copy_file(scratch / "C#.txt", scratch / name);
    EXPECT_EQ(succeed(gpt("eval run --data text.txt '" + name + "'")), expected) << name;
  }
  EXPECT_EQ(with("data = ['text.txt', '[raw]']", "eval run").out, expected);
  EXPECT_EQ(succeed(gpt("sample run --prompt= --tokens 0")), "\n");

  succeed(gpt(train("'[run]'") + " --val-data='[raw]'"));
  EXPECT_TRUE(mentions(succeed(gpt("compare '[run]'")), {"[run]"}));
}

TEST_F(Config, ABackslashAndNStopAtALineEnd) {
  const std::string whole = succeed(gpt("sample run --seed 1"));
  const std::string line = whole.substr(0, whole.find('\n') + 1);
  ASSERT_LT(line.size(), whole.size());
  EXPECT_EQ(succeed(gpt(R"(sample run --seed 1 --stop '\n')")), line);
  EXPECT_EQ(with(R"(stop = '\n')").out, line);
  EXPECT_EQ(succeed(gpt(R"(sample run --seed 1 --stop '\\n' --stop '[e]')")), whole);
}

TEST_F(Config, ALeadingZeroIsNotOctal) {
  EXPECT_EQ(succeed(gpt("sample run --tokens 010 --seed 010")), succeed(gpt("sample run --tokens 10 --seed 10")));
  succeed(gpt(train("longer", {{"steps", "020"}}) + " --stop-after 010"));
  EXPECT_EQ(saved_step("longer"), 10);
}

}  // namespace
}  // namespace flashgrad::test
