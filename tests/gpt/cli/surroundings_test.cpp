// The program among terminals, full disks, launchers and limits.
#include <fcntl.h>

#include "program.h"
#include "safetensors_bytes.h"

namespace flashgrad::test {
namespace {

using Surroundings = Program;

TEST_F(Surroundings, EveryCommandNoticesAFailedWrite) {
  succeed(gpt(train("run")));
  for (const std::string& command : {train("other"),
                                     {"eval run --data text.txt --json"},
                                     {"sample run"},
                                     {"compare run"},
                                     {"--help"},
                                     {"--version"}}) {
    const Outcome outcome = run(command + " >/dev/full");
    EXPECT_EQ(outcome.status, 1) << command;
    EXPECT_TRUE(mentions(outcome.err, {"standard output", "No space"})) << command;
  }
  EXPECT_EQ(saved_step("other"), 10);
}

TEST_F(Surroundings, EscapesAreTextOnATerminalAndUnchangedInAPipe) {
  write_file(scratch / "text.txt", prose(2000) + "\x1B[2J");
  succeed(gpt(train("'r\x1B[2J'")));
  const std::string sample = "sample 'r\x1B[2J' --tokens 0 --prompt '\x1B[2J'";
  EXPECT_EQ(succeed(gpt(sample)), "\x1B[2J\n");

  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK);
  ASSERT_TRUE(terminal >= 0 && unlockpt(terminal) == 0);
  for (const std::string& command :
       {sample, {"eval 'r\x1B[2J' --data text.txt"}, {"compare 'r\x1B[2J'"}, {"'\x1B[2J'"}}) {
    run(command + " >" + ptsname(terminal) + " 2>&1");
    std::string shown(4096, '\0');
    shown.resize(std::max<ssize_t>(read(terminal, shown.data(), shown.size()), 0));
    EXPECT_TRUE(mentions(shown, {"␛[2J"}));
    EXPECT_EQ(shown.find('\x1B'), std::string::npos) << shown;
  }
  ::close(terminal);
}

TEST_F(Surroundings, ItsOwnLogIsNoText) {
  std::filesystem::create_directory(scratch / "texts");
  write_file(scratch / "texts/a.txt", prose(2000));
  succeed(gpt(train("run") + " --data texts --stop-after 3 >texts/train.log"));
  succeed(gpt("train --resume run --stop-after 6 >>texts/train.log"));
  write_file(scratch / "texts/a.txt", prose(2001));
  EXPECT_TRUE(mentions(run("train --resume run").err, {"changed: ", "a.txt", "new: ", "train.log"}));
}

TEST_F(Surroundings, ALauncherThatJoinsNoJobIsRefused) {
  const Outcome outcome = shell("SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=2 SLURM_PROCID=1 " + gpt(train("run")));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"srun"}));
}

TEST_F(Surroundings, LimitsAreNamedUnderACapOnMemory) {
  if (sanitized) GTEST_SKIP() << "the sanitizer needs all of the address space";
  const auto refusal = [&](const std::string& arguments, int kibibytes = 1 << 20, const std::string& feed = "") {
    const Outcome outcome =
        shell("ulimit -v " + std::to_string(kibibytes) + "; " + feed + "timeout -s KILL 60 \"$gpt\" " + arguments);
    EXPECT_EQ(outcome.status, 1) << arguments;
    return outcome.err;
  };
  const auto flood = [](char with) { return std::string().append(40'000'000, with); };
  write_file(scratch / "deep.safetensors", framed("{\"x\":" + flood('['), ""));
  EXPECT_TRUE(mentions(refusal("sample deep.safetensors"), {"deep.safetensors", "64 deep"}));
  write_file(scratch / "wide.safetensors", framed("{\"x\":[" + flood(','), ""));
  EXPECT_TRUE(mentions(refusal("sample wide.safetensors"), {"4000000 values"}));
  std::filesystem::copy(fixture("gpt2/bpe"), scratch / "model");
  std::filesystem::remove(scratch / "model/tokenizer.json");
  write_file(scratch / "model/added_tokens.json", std::string(1'000'000, '[') + std::string(1'000'000, ']'));
  EXPECT_TRUE(mentions(refusal("sample model"), {"added_tokens.json", "64 deep"}));

  EXPECT_TRUE(mentions(refusal(train("run", {{"threads", "2000"}})), {"--threads", "1024"}));
  EXPECT_TRUE(mentions(refusal(train("run") + " --data /dev/stdin", 1 << 20, "yes | "), {"too large", "pipe"}));
  EXPECT_TRUE(mentions(refusal(train("run", {{"width", "4096"}, {"heads", "32"}}), 300'000), {"GiB", "--width"}));
  succeed("ulimit -v 300000; timeout -s KILL 60 \"$gpt\" " + train("small", {{"width", "64"}}));
}

TEST_F(Job, RefusesRanksWithDifferentTextsOrFlags) {
  write_file(scratch / "other.txt", "t" + prose(2000));
  const auto beside = [&](const std::string& change) {
    return shell(mpirun(1, train("run") + " : -n 1 \"$gpt\" " + change)).err;
  };
  std::string other = train("run");
  EXPECT_TRUE(mentions(beside(other + " --lr 0.5"), {"--lr of rank 1"}));
  EXPECT_TRUE(mentions(beside(other.replace(other.find("text.txt"), 8, "other.txt")), {"text of rank 1"}));
}

}  // namespace
}  // namespace flashgrad::test
