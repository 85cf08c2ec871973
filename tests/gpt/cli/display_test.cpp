// What a person sees: the header, the samples, the next command, and 80 columns.
#include <fcntl.h>
#include <flashgrad/gpt/report/plain_text.h>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

/// A carriage return also starts a line, as each drawing of the bar does.
std::vector<std::string> screen_lines(std::string text) {
  for (size_t at = 0; (at = text.find("\033[K", at)) != std::string::npos;) text.erase(at, 3);
  std::ranges::replace(text, '\r', '\n');
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (!line.empty()) lines.push_back(line);
  }
  return lines;
}

int64_t lines_starting(const std::string& text, const std::string& start) {
  return std::ranges::count_if(screen_lines(text), [&](const std::string& line) { return line.starts_with(start); });
}

testing::AssertionResult fits_80_columns(const std::string& text) {
  for (const std::string& line : screen_lines(text)) {
    if (gpt::detail::display_width(line) > 80) return testing::AssertionFailure() << "too wide: " << line;
  }
  return testing::AssertionSuccess();
}

struct Watching : Program {
  Watching() {
    std::filesystem::create_symlink(program, scratch / "flashgrad-gpt");
    program = "./flashgrad-gpt";
  }

  /// Both streams, as a terminal gets them.
  std::string on_terminal(const std::string& arguments) const {
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (terminal < 0 || unlockpt(terminal) != 0) throw Error("cannot open a terminal");
    // The shell inherits this, so reading ends only when the program does.
    const int held = open(ptsname(terminal), O_RDWR | O_NOCTTY);
    const pid_t process = start(gpt(arguments + " >" + ptsname(terminal) + " 2>&1"));
    ::close(held);
    std::string screen;
    for (char byte = 0; read(terminal, &byte, 1) == 1;) screen += byte;
    ::close(terminal);
    finish(process);
    return screen;
  }
};

std::string train_with_no_out(const std::string& command, const std::string& flags = "") {
  std::string arguments = command + " --data text.txt --threads 1";
  for (const auto& [name, value] : small()) arguments.append(" --").append(name).append(" ").append(value);
  return arguments + " " + flags;
}

const std::vector<std::pair<std::string, std::string>> texts_by_items = {
    {"none", repeated("中文\x1B[2J 的\t文字\n", 200)},
    {"lines", made_up_names(40)},
    {"pairs:q,a", "q,a\n-it's 1,x\n-it's 2," + repeated("长", 40) + "\n-it's 3,z\n"}};

TEST_F(Watching, ARunHasAHeaderSamplesAndANextCommandThatRuns) {
  for (const auto& [items, text] : texts_by_items) {
    write_file(scratch / "text.txt", text);
    const std::string screen =
        on_terminal(train("'my run'", {{"items", items}, {"context", "64"}, {"eval-every", "5"}}) +
                    " --overwrite --val-data text.txt");
    SCOPED_TRACE(screen);
    EXPECT_TRUE(fits_80_columns(screen));
    EXPECT_FALSE(contains(screen, "\x1B[2J"));
    const std::vector<std::string> lines = screen_lines(screen.substr(screen.find("run    my run on cpu")));
    EXPECT_TRUE(lines.at(1).starts_with("text ") && lines.at(2).starts_with("model ") && lines.at(3).starts_with("["));
    int evaluations = 0;
    for (size_t i = 0; i < lines.size(); ++i) {
      if (!lines[i].starts_with("step ") || !contains(lines[i], "  val ")) continue;
      ++evaluations;
      EXPECT_TRUE(lines.at(i + 1).starts_with("  | ") && !lines.at(i + 3).starts_with("  | "));
    }
    EXPECT_EQ(evaluations, 2);
    EXPECT_TRUE(lines.back().starts_with("  ./flashgrad-gpt sample 'my run'"));
    succeed(lines.back());
  }
}

TEST(Preview, ComesBeforeTheFirstEvaluationAndChangesNothing) {
  struct Watcher : Workshop {
    using Workshop::Workshop;
    void stepped(const gpt::Metric& metric, int64_t /*steps*/) override {
      if (!metric.sample.empty() || !metric.answers.empty()) sampled.push_back(metric.step);
    }
    std::vector<int64_t> sampled;
  };
  for (const auto& [items, text] : texts_by_items) {
    Watcher shop(text);
    const gpt::Overrides settings = {{"items", items}, {"context", "64"}, {"dropout", "0.2"}, {"eval-every", "10"}};
    shop.train("plain", settings, {.val_data = {shop.text()}});
    shop.train("watched", settings, {.val_data = {shop.text()}, .preview_after_s = 0});
    EXPECT_EQ(shop.sampled, (std::vector<int64_t>{10, 1, 10})) << items;
    EXPECT_TRUE(same_tensors(shop.last("watched"), shop.last("plain")));
    EXPECT_EQ(gpt::read_metrics(shop.scratch / "watched").at(0).sample, "");
  }
}

TEST_F(Watching, ASweepHasOneBarAndALineForEachRun) {
  const std::string screen = on_terminal(
      train_with_no_out("sweep",
                        "--val-data text.txt --architecture llama --seeds 2 "
                        "--vary rope-scaling=none,yarn:4.0000000001:8:32.0000000001:1.0000000001:1.0000000001"));
  SCOPED_TRACE(screen);
  EXPECT_TRUE(fits_80_columns(screen));
  EXPECT_EQ(lines_starting(screen, "run "), 4);
  EXPECT_EQ(lines_starting(screen, "step ") + lines_starting(screen, "model "), 0);
  EXPECT_EQ(lines_starting(screen, "note: 100% of the validation text"), 1);
  std::vector<int64_t> filled;
  for (const std::string& line : screen_lines(screen)) {
    if (line.starts_with('[')) filled.push_back(std::ranges::count(line, '#'));
  }
  EXPECT_TRUE(filled.size() >= 4 && std::ranges::is_sorted(filled) && filled.back() > filled.front());
  EXPECT_EQ(screen_lines(screen).back(), "  ./flashgrad-gpt sweep --resume runs/1 --seeds 4");
  EXPECT_TRUE(fits_80_columns(succeed(gpt("compare runs/1"))));
}

TEST_F(Watching, TheProfileFits) {
  const std::string screen = on_terminal(train("run") + " --profile");
  EXPECT_TRUE(mentions(screen, {"GFLOP/s", "attention backward"}));
  EXPECT_TRUE(fits_80_columns(screen));
}

TEST_F(Watching, AnErrorIsWrappedOnlyOnATerminal) {
  const std::string command = train("run", {{"attention", "nothing-like-it"}});
  EXPECT_TRUE(fits_80_columns(on_terminal(command)));
  const std::string piped = run(command).err;
  EXPECT_TRUE(piped.size() > 80 && screen_lines(piped).size() == 1) << piped;
}

TEST_F(Watching, EveryHelpFitsAndStartsWithExamples) {
  for (const std::string command : {"", "train", "sweep", "sample", "chat", "eval", "score", "compare", "export"}) {
    const std::string help = succeed(gpt(command + " --help"));
    EXPECT_TRUE(fits_80_columns(help));
    EXPECT_TRUE(screen_lines(help).at(1).starts_with("Example")) << help;
    if (command != "train" && command != "sweep" && command != "sample") continue;
    const size_t first = help.find("Most people need");
    EXPECT_EQ(lines_starting(help.substr(first, help.find("\n\n", first) - first), "  --"), 10) << help;
    EXPECT_EQ(lines_starting(help, "  --seed "), 1);
  }
}

TEST_F(Program, WithNoOutARunTakesTheNextFreeFolder) {
  for (const char* command : {"train", "sweep"}) {
    EXPECT_EQ(run(train_with_no_out(command, "--heads 3")).status, 1);
    EXPECT_FALSE(exists(scratch / "runs"));
  }
  const std::string command = "\"$gpt\" " + train_with_no_out("train");
  succeed("mkdir runs; touch runs/2; " + command + " & " + command + " & " + command + "; wait");
  for (const char* folder : {"runs/1", "runs/3", "runs/4"}) EXPECT_EQ(saved_step(folder), 10);
}

TEST_F(Job, WithNoOutItsRanksShareOneFolder) {
  const Outcome refused = shell(mpirun(2, train_with_no_out("train", "--heads 3")));
  EXPECT_TRUE(mentions(refused.err, {"--heads 3"}));
  EXPECT_FALSE(exists(scratch / "runs"));
  EXPECT_EQ(lines_starting(succeed(mpirun(2, train_with_no_out("train"))), "Next"), 1);
  EXPECT_EQ(succeed("ls runs"), "1\n");
}

}  // namespace
}  // namespace flashgrad::test
