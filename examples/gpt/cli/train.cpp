#include <flashgrad/gpt/phrasing.h>
#include <flashgrad/nn/distributed.h>
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>

#include "commands.h"
#include "display.h"

namespace flashgrad::gpt::cli {
namespace {

using Clock = std::chrono::steady_clock;

const Clock::time_point launched = Clock::now();
std::atomic<int> stop_signal = 0;
std::atomic<time_t> first_signal_at = 0;

/// Ctrl-C again, a little later, ends the program at once. Tools such as `timeout` send one signal twice in a row.
void on_signal(int number) {
  if (stop_signal.exchange(number) == 0) {
    first_signal_at = time(nullptr);
  } else if (number == SIGINT && first_signal_at != 0 && time(nullptr) > first_signal_at + 1) {
    _exit(128 + number);
  }
}

void stop_on_signals() {
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // nohup has its way
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
}

/// Until the run has started there is nothing to save, so a signal simply ends the program.
struct InterruptibleDisplay : Display {
  void started(const RunOutline& outline) override {
    stop_on_signals();
    Display::started(outline);
  }
  bool stop_requested() override { return stop_signal != 0; }
};

RunOptions run_options(const TrainCommand& command) {
  RunOptions options = command.run;
  if (command.resume.empty()) return options;
  std::error_code missing;
  if (!options.folder.empty() && !std::filesystem::equivalent(options.folder, command.resume, missing)) {
    throw Error(
        fmt::format("--resume {} continues in that folder, not in --out {}", command.resume, options.folder.string()));
  }
  options.folder = command.resume;
  options.resume = true;
  return options;
}

void show_sample(const std::filesystem::path& folder) {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_DFL);
  const Settings settings = read_checkpoint_info(checkpoint_path(folder, Which::last)).settings;
  try {
    run(SampleCommand{.model = {.path = folder, .device = settings.device, .quiet = true}, .seed = settings.seed});
  } catch (const Error&) {
    if (std::ferror(stdout) == 0) throw;  // That nobody is reading does not make the run a failure.
  }
}

}  // namespace

int run(const TrainCommand& command) {
  const RunOptions options = run_options(command);
  const std::string folder = options.folder.string();
  distributed::init();
  // A closed pipe and a limit on file sizes become failed writes.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
  InterruptibleDisplay display;
  const RunResult result = train(options, display);

  if (result.outcome == RunResult::was_finished) {
    display.say(fmt::format("{} has finished its {} steps. A larger --steps or --minutes extends it.", folder,
                            result.last.step));
    return 0;
  }
  if (result.outcome == RunResult::stopped) {
    display.say(fmt::format("Saved at step {}. Continue with: flashgrad-gpt train --resume {}", result.last.step,
                            detail::shell_word(folder)));
    return stop_signal != 0 ? 128 + stop_signal : 0;
  }
  const Progress best = result.best.value_or(result.last);
  display.say(fmt::format("Finished in {} ({} since launch). Validation loss {:.4f}; the best was {:.4f}, at step {}.",
                          detail::short_duration(result.last.elapsed_s),
                          detail::short_duration(std::chrono::duration<double>(Clock::now() - launched).count()),
                          result.last.val_loss.value_or(0), best.val_loss.value_or(0), best.step));
  display.say(
      fmt::format("The report is {}. A sample from the best checkpoint:", (options.folder / "report.html").string()));
  if (distributed::rank() == 0 && stop_signal == 0) show_sample(options.folder);
  return 0;
}

}  // namespace flashgrad::gpt::cli
