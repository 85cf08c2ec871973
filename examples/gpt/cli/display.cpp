#include "display.h"

#include <flashgrad/nn/distributed.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>

#include "../config/optimizers.h"
#include "../data/items.h"
#include "../report/report.h"
#include "../train/findings.h"
#include "../util/strings.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

using detail::with_commas;

constexpr double seconds_between_bars = 0.2;
constexpr double seconds_between_lines = 5;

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

int terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string describe_text(const RunOutline& run) {
  const int64_t available = run.all_val_windows;
  const std::string windows = run.val_windows == available
                                  ? "all " + with_commas(available)
                                  : with_commas(run.val_windows) + " of its " + with_commas(available);
  const auto in_items = [](int64_t count) { return count > 0 ? " in " + with_commas(count) + " items" : ""; };
  const bool in_blocks = run.val_items == 0 && run.settings.val_data.empty() && run.settings.split != "last";
  return fmt::format("{} {}s{} to train on, {}{} to validate on ({} windows), a vocabulary of {}",
                     with_commas(run.train_tokens), run.unit, in_items(run.train_items), with_commas(run.val_tokens),
                     in_blocks ? " in blocks" : in_items(run.val_items), windows,
                     with_commas(run.settings.model.vocabulary));
}

std::string describe_optimizer(const Settings& s) {
  const OptimizerKind& kind = detail::optimizer_kind(s.optimizer);
  const std::string for_matrices = s.optimizer == "muon" ? "Muon" : s.optimizer + " for matrices";
  return fmt::format("{}{} at {:.3g}",
                     kind.make_for_matrices ? fmt::format("{} at {:.3g} and ", for_matrices, s.muon_lr) : "",
                     kind.make ? s.optimizer : "AdamW", s.lr);
}

std::string describe_plan(const RunOutline& run) {
  const Settings& s = run.settings;
  const double epochs = static_cast<double>(s.steps) * static_cast<double>(s.batch * s.model.context) /
                        static_cast<double>(run.train_tokens);
  const std::string steps =
      fmt::format("{} steps of {} sequences, {:.3g} epochs", with_commas(s.steps), s.batch, epochs);
  const std::string length =
      s.minutes > 0 ? fmt::format("{}, at a first guess {}", detail::short_duration(60 * s.minutes), steps) : steps;
  return fmt::format("{}: {}", s.preset == "auto" ? "chosen for this device and text" : "preset " + s.preset, length);
}

}  // namespace

std::string list_answers(std::span<const Answered> answers) {
  using detail::on_one_line;
  std::string lines;
  for (const auto& [input, answer, truth] : answers.first(std::min(answers.size(), detail::shown_answers))) {
    lines += fmt::format("input   {}\n{:<7} {}\n", on_one_line(input), answer == truth ? " right" : " model",
                         on_one_line(answer));
    if (answer != truth) lines += fmt::format(" truth  {}\n", on_one_line(truth));
  }
  return lines;
}

Display::Display() : silent_(distributed::rank() != 0), terminal_(isatty(STDOUT_FILENO) != 0) {
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
}

void Display::say(const std::string& line) {
  erase_bar();
  if (!silent_) print_progress(line + "\n");
}

void Display::notice(const std::string& message) {
  erase_bar();
  if (!silent_) tell("note: " + message);
}

void Display::profiled(const std::string& table) { say(table); }

void Display::started(const RunOutline& run) {
  stop_on_signals();
  const Settings& s = run.settings;
  has_long_tokens_ = run.unit == "token";
  has_shown_step_ = false;
  losses_ = token_rates_ = 0;
  count_ = 0;
  if (s.device == "auto" && cuda_status().gpu_present && !cuda_available())
    notice("the GPU is not used: " + cuda_status().reason);
  const bool has_kernel = run.attention_kernel != AttentionKernel::automatic;
  say(fmt::format("device     {}{}, {}{}", describe_device(run.device),
                  run.processes > 1 ? fmt::format(" in each of {} processes", run.processes) : "", name(run.dtype),
                  has_kernel ? fmt::format(", attention kernel: {}", name(run.attention_kernel)) : ""));
  say("text       " + describe_text(run));
  const double on_weights = s.model.attention_dropout;
  say(fmt::format("model      {} parameters: {}, dropout {}{}", with_commas(run.parameters),
                  detail::describe_model(s.model), s.model.dropout,
                  on_weights == s.model.dropout ? "" : fmt::format(" ({} on attention's weights)", on_weights)));
  say(fmt::format("optimizer  {}, {} warm-up steps, {} decay", describe_optimizer(s), s.warmup, s.schedule));
  say("plan       " + describe_plan(run));
  if (run.steps_taken > 0) say(fmt::format("resuming after step {}", run.steps_taken));
}

void Display::stepped(const Metric& metric, int64_t steps) {
  losses_ += metric.train_loss;
  token_rates_ += metric.tokens_per_s;
  ++count_;
  if (!metric.answers.empty()) answers_ = metric.answers;
  const double pause = terminal_ ? seconds_between_bars : seconds_between_lines;
  if (has_shown_step_ && !metric.val_loss && metric.elapsed_s < shown_at_s_ + pause) return;

  const auto count = static_cast<double>(count_);
  std::string status = fmt::format("step {}/{}  loss {:.4f}", metric.step, steps, losses_ / count);
  if (metric.val_loss) status += fmt::format("  val {:.4f}", *metric.val_loss);
  if (metric.val_bits_per_byte && has_long_tokens_)
    status += fmt::format(" ({:.3f} bits a byte)", *metric.val_bits_per_byte);
  if (metric.sampled_items > 0) status += "  copies " + detail::copied_share(metric);
  if (metric.answered_items > 0) {
    status += fmt::format("  right {} of {}", detail::right_share(metric.right_answers, metric.answered_items),
                          with_commas(metric.answered_items));
  }
  status += fmt::format("  {} tokens/s", with_commas(std::llround(token_rates_ / count)));
  if (metric.seconds_left && metric.step < steps)
    status += fmt::format("  {} left", detail::short_duration(*metric.seconds_left));
  if (terminal_ && !metric.val_loss) {
    draw_bar(static_cast<double>(metric.step) / static_cast<double>(steps), status);
  } else {
    say(status);
  }
  has_shown_step_ = true;
  shown_at_s_ = metric.elapsed_s;
  losses_ = token_rates_ = 0;
  count_ = 0;
}

void Display::draw_bar(double share, const std::string& status) {
  if (silent_) return;
  const int columns = terminal_columns() - 1;
  const int width = std::clamp(columns - 70, 10, 40);
  const auto filled = static_cast<int>(share * width);
  const std::string line = fmt::format("[{}{}] {}", std::string(filled, '#'), std::string(width - filled, '.'), status);
  control_terminal("\r" + line.substr(0, columns) + "\033[K");
  bar_shown_ = true;
}

void Display::erase_bar() {
  if (bar_shown_) control_terminal("\r\033[K");
  bar_shown_ = false;
}

bool Display::stop_requested() { return stop_signal != 0; }

int Display::exit_status() { return stop_signal != 0 ? 128 + stop_signal : 0; }

}  // namespace flashgrad::gpt::cli
