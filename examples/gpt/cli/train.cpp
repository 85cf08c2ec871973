// train: one run, and what it says at its end.
#include <flashgrad/nn/distributed.h>

#include <algorithm>
#include <chrono>
#include <csignal>

#include "../data/items.h"
#include "../report/plain_text.h"
#include "../train/findings.h"
#include "../train/pace.h"
#include "../util/strings.h"
#include "commands.h"
#include "excerpts.h"
#include "train_display.h"

namespace flashgrad::gpt::cli {
namespace {

const auto launched = std::chrono::steady_clock::now();

constexpr double seconds_to_first_sample = 3;

double seconds_since_launch() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - launched).count();
}

void say_verdict(Display& display, const RunResult& result, const CheckpointInfo& info) {
  display.say(fmt::format("\nFinished in {}. Validation loss {:.4f}.", detail::short_duration(result.last.elapsed_s),
                          result.last.val_loss.value_or(0)));
  if (result.best && result.best->step != result.last.step) {
    display.say(fmt::format(
        "The other commands take the best checkpoint, of step {}, with {:.4f}. For the last, which knows the training "
        "text better, give --checkpoint last, or --init-from {}",
        result.best->step, result.best->val_loss.value_or(0),
        path_argument(checkpoint_path(result.folder, Which::last))));
  }
  std::vector<int64_t> damaged;
  const std::vector<Metric> metrics = detail::comparable(detail::salvage_metrics(result.folder, damaged));
  if (const std::string share = detail::describe_answers(metrics); !share.empty()) display.say(share);
  if (const std::string copying = detail::describe_copying(metrics, info.tokenizer); !copying.empty())
    display.say(copying + (info.tokenizer.is_for_items() ? " sample --new leaves copies out." : ""));
}

std::string closing_sample(const std::filesystem::path& folder, const CheckpointInfo& info) {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
  const int64_t longest = info.progress.longest_item;
  SampleCommand command;
  command.model = {.path = folder, .device = info.settings.device, .quiet = true, .dtype = "auto"};
  command.tokens = 500;
  command.seed = info.settings.seed;
  command.samples = longest > 0 ? std::clamp<int64_t>(1000 / longest, 1, 10) : 1;
  command.seconds = detail::sample_allowance_s(seconds_since_launch());
  std::string text;
  run(command, [&](std::string_view piece) { text += piece; });
  return text;
}

/// The start of one of these inputs, which the model can surely read, and a person can type. It may be empty.
std::string example_input(const std::vector<Answered>& answers) {
  constexpr size_t most_columns = 24;
  std::string best;
  for (const Answered& answered : answers) {
    const std::string line = answered.input.substr(0, answered.input.find_first_of("\n\t"));
    std::string start(detail::start_that_fits(line, most_columns));
    if (detail::harmless(start) != start) continue;
    if (start == answered.input) return start;
    if (best.empty()) best = start;
  }
  return best;
}

void suggest_next(TrainDisplay& display, const std::string& folder, const CheckpointInfo& info) {
  const detail::ItemRule rule(info.settings.items);
  if (rule.kind == detail::ItemRule::chat) return display.suggest("\nNext, talk with it", "chat " + folder);
  if (!rule.has_answers()) {
    return display.suggest("\nNext, have it write more",
                           "sample " + folder + (info.tokenizer.is_for_items() ? " --samples 20" : ""));
  }
  const std::string input = example_input(display.answers());
  if (input.empty()) return display.suggest("\nNext, see how to ask it with --prompt", "sample --help");
  display.suggest("\nNext, ask it", fmt::format("sample {} --prompt {}", folder, detail::shell_word(input)));
}

void say_ending(TrainDisplay& display, const RunResult& result) {
  const CheckpointInfo info = read_checkpoint_info(checkpoint_path(result.folder, Which::last));
  say_verdict(display, result, info);
  const bool quotes = !display.answers().empty() && info.settings.report_answers > 0;
  display.say("The report is " + path_argument(result.folder / "report.html") +
              (quotes ? " (it quotes validation text)" : ""));
  if (!display.answers().empty()) {
    display.show("\n" + list_answers(display.answers()));
  } else if (!detail::ItemRule(info.settings.items).has_answers() && !display.stop_requested()) {
    display.say("\nA sample from the best checkpoint:");
    display.show(long_excerpt(closing_sample(result.folder, info)));
  }
  suggest_next(display, path_argument(result.folder), info);
}

int train_and_show(RunOptions options) {
  options.preview_after_s = seconds_to_first_sample;
  TrainDisplay display(options.folder);
  const RunResult result = train(options, display);
  const std::string folder = path_argument(result.folder);

  if (result.outcome == RunResult::was_finished) {
    display.say(fmt::format(
        "{} has finished its {} steps, in {}, and stays as it is. To extend it, give a larger total in --steps or "
        "--minutes.",
        folder, result.last.step, detail::short_duration(result.last.elapsed_s)));
    return 0;
  }
  if (result.kept_earlier_run) {
    display.say(fmt::format("Stopped before its first save, so {} still holds its earlier run.", folder));
    return Display::exit_status();
  }
  if (result.outcome == RunResult::stopped) {
    display.suggest(fmt::format("Saved at step {}. Continue with", result.last.step), "train --resume " + folder);
    return Display::exit_status();
  }
  if (distributed::rank() == 0) say_ending(display, result);
  return 0;
}

}  // namespace

int run(const TrainCommand& command) { return with_run_options(command, train_and_show); }

}  // namespace flashgrad::gpt::cli
