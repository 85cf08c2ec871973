#include <flashgrad/nn/distributed.h>

#include <chrono>
#include <csignal>

#include "../data/items.h"
#include "../train/findings.h"
#include "../train/pace.h"
#include "../util/strings.h"
#include "commands.h"
#include "display.h"

namespace flashgrad::gpt::cli {
namespace {

const auto launched = std::chrono::steady_clock::now();

void show_sample(const std::filesystem::path& folder, const CheckpointInfo& info, double run_s) {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
  const int64_t longest = info.progress.longest_item;
  SampleCommand command;
  command.model = {.path = folder, .device = info.settings.device, .quiet = true, .dtype = "auto"};
  command.tokens = 500;
  command.seed = info.settings.seed;
  command.samples = longest > 0 ? std::clamp<int64_t>(1000 / longest, 1, 10) : 1;
  command.seconds = detail::sample_allowance_s(run_s);
  run(command, print_progress);
}

}  // namespace

RunOptions run_options(const TrainCommand& command) {
  RunOptions options = command.run;
  if (command.resume.empty()) return options;
  std::error_code missing;
  const bool same = options.folder == command.resume || equivalent(options.folder, command.resume, missing);
  if (!options.folder.empty() && !same)
    fail("--resume {} continues in that folder, not in --out {}", command.resume, options.folder.string());
  options.folder = command.resume;
  options.resume = true;
  return options;
}

int run(const TrainCommand& command) {
  const RunOptions options = run_options(command);
  distributed::init();
  Display display;
  const RunResult result = train(options, display);
  const std::string folder = result.folder.string();

  if (result.outcome == RunResult::was_finished) {
    display.say(
        fmt::format("{} has finished its {} steps, and stays as it is. A larger --steps or --minutes extends it.",
                    folder, result.last.step));
    return 0;
  }
  if (result.kept_earlier_run) {
    display.say(fmt::format("Stopped before its first save, so {} still holds its earlier run.", folder));
    return Display::exit_status();
  }
  if (result.outcome == RunResult::stopped) {
    display.say(fmt::format("Saved at step {}. Continue with: {} train --resume {}", result.last.step, program_name(),
                            detail::shell_word(folder)));
    return Display::exit_status();
  }
  const Progress best = result.best.value_or(result.last);
  const double since_launch_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - launched).count();
  display.say(fmt::format("Finished in {} ({} since launch). Validation loss {:.4f}; the best was {:.4f}, at step {}.",
                          detail::short_duration(result.last.elapsed_s), detail::short_duration(since_launch_s),
                          result.last.val_loss.value_or(0), best.val_loss.value_or(0), best.step));
  if (distributed::rank() != 0) return 0;
  const CheckpointInfo info = read_checkpoint_info(checkpoint_path(result.folder, Which::last));
  std::vector<int64_t> damaged;
  const std::vector<Metric> metrics = detail::comparable(detail::salvage_metrics(result.folder, damaged));
  if (const std::string share = detail::describe_answers(metrics); !share.empty()) display.say(share);
  const std::string copying = detail::describe_copying(metrics, info.tokenizer);
  if (!copying.empty())
    display.say(copying + (info.tokenizer.is_for_items() ? " sample --new leaves copies out." : ""));
  if (best.step != result.last.step) {
    display.say(fmt::format(
        "The other commands take the best checkpoint, of step {}. The last, of step {}, knows the training "
        "text better: give them --checkpoint last, or give --init-from {}.",
        best.step, result.last.step, detail::shell_word(checkpoint_path(result.folder, Which::last).string())));
  }
  const std::vector<Answered>& answers = display.answers();
  const detail::ItemRule rule(info.settings.items);
  const bool quotes = !answers.empty() && info.settings.report_answers > 0;
  const std::string report = (result.folder / "report.html").string() + (quotes ? ", and quotes validation text" : "");
  if (rule.has_answers()) {
    const bool chats = rule.kind == detail::ItemRule::chat;
    display.say(fmt::format("The report is {}. Ask the model with: {} {} {}{}", report, program_name(),
                            chats ? "chat" : "sample", detail::shell_word(folder), chats ? "" : " --prompt INPUT"));
    print_progress(list_answers(answers));
    return 0;
  }
  display.say(fmt::format("The report is {}. A sample from the best checkpoint:", report));
  if (!display.stop_requested()) show_sample(result.folder, info, since_launch_s);
  return 0;
}

}  // namespace flashgrad::gpt::cli
