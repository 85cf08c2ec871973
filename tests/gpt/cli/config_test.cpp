// --config, and numbers as people type them.
#include "program.h"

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

TEST_F(Config, TakesValuesWithoutQuotes) {
  const std::string both = succeed(gpt("eval run --data text.txt C#.txt --checkpoint last"));
  EXPECT_EQ(with("; a comment\ncheckpoint = last # why\ndata = [text.txt, C#.txt]", "eval run").out, both);
  EXPECT_EQ(with("checkpoint=last\ndata = text.txt C#.txt", "eval run").out, both);
  EXPECT_EQ(with("prompt = the cat\ntokens = 00").out, "the cat\n");
}

TEST_F(Config, NamesTheLineOfAMistake) {
  EXPECT_TRUE(mentions(with("tokens = 1\njust words\n").err, {"my.toml, line 2", "steps = 100"}));
  EXPECT_TRUE(mentions(with("tokens = 1\nprompt = \"open\n").err, {"my.toml, line 2"}));
  EXPECT_TRUE(mentions(with("tokens = 1\ntokens = 2\n").err, {"my.toml, line 2"}));
  EXPECT_TRUE(mentions(with("\n[smaple]\ntokens = 1\n").err, {"my.toml, line 2", "[smaple]", "[sample]"}));
  EXPECT_TRUE(mentions(with("tokens = \"many\"").err, {"my.toml, line 1", "many"}));
  EXPECT_TRUE(mentions(with("prompt = [\"a\", \"b\"]").err, {"my.toml, line 1", "one value"}));
}

TEST_F(Config, ALeadingZeroIsNotOctal) {
  EXPECT_EQ(succeed(gpt("sample run --tokens 010 --seed 010")), succeed(gpt("sample run --tokens 10 --seed 10")));
  succeed(gpt(train("longer", {{"steps", "020"}}) + " --stop-after 010"));
  EXPECT_EQ(saved_step("longer"), 10);
}

}  // namespace
}  // namespace flashgrad::test
