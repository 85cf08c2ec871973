#include "display.h"

#include <flashgrad/nn/distributed.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <sstream>

#include "../report/plain_text.h"
#include "../util/strings.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr std::chrono::milliseconds time_between_bars{200};
constexpr size_t bar_columns = 20;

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

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : detail::line_columns;
}

/// The profiler's table, in which an op's long name gets a line of its own, above its figures.
std::string narrowed_profile(const std::string& table) {
  const size_t figures_start = table.find("  device");
  const size_t figures_columns = table.find('\n') - figures_start;
  const size_t name_columns = detail::line_columns - figures_columns;
  std::string text;
  std::istringstream lines(table);
  for (std::string line; std::getline(lines, line);) {
    std::string name = detail::trimmed(line.substr(0, figures_start));
    if (name.size() > name_columns) text += detail::wrapped(std::exchange(name, "")) + "\n";
    text += detail::padded(name, name_columns) + line.substr(figures_start) + "\n";
  }
  return text;
}

}  // namespace

std::string join_what_fits(const std::vector<std::string>& parts, std::string_view separator, size_t columns) {
  std::string line = detail::elided(parts[0], columns);
  for (const std::string& part : std::span(parts).subspan(1)) {
    const std::string longer = fmt::format("{}{}{}", line, separator, part);
    if (!part.empty() && detail::display_width(longer) <= columns) line = longer;
  }
  return line;
}

std::string path_argument(const std::filesystem::path& path) {
  return detail::shell_word((path.string().starts_with('-') ? "./" : "") + path.string());
}

Display::Display() : silent_(distributed::rank() != 0), terminal_(isatty(STDOUT_FILENO) != 0) {
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
}

void Display::show(const std::string& lines) {
  erase_bar();
  if (!silent_) print_progress(lines);
}

void Display::say(const std::string& text) { show(detail::wrapped(text) + "\n"); }

void Display::suggest(const std::string& purpose, const std::string& arguments) {
  say(purpose + ":");
  show(fmt::format("  {} {}\n", program_as_typed(), arguments));
}

void Display::notice(const std::string& message) {
  erase_bar();
  if (!silent_) tell("note: " + message);
}

void Display::profiled(const std::string& table) { show((terminal_ ? narrowed_profile(table) : table) + "\n"); }

void Display::started(const RunOutline& outline) {
  stop_on_signals();
  if (outline.settings.device == "auto" && cuda_status().gpu_present && !cuda_available())
    notice("the GPU is not used: " + cuda_status().reason);
}

bool Display::is_bar_due() const {
  return terminal_ && (!bar_drawn_at_ || std::chrono::steady_clock::now() - *bar_drawn_at_ >= time_between_bars);
}

void Display::draw_bar(double share, const std::vector<std::string>& facts) {
  bar_drawn_at_ = std::chrono::steady_clock::now();
  if (silent_) return;
  // A full line would move the cursor to the next one on some terminals.
  const size_t columns = terminal_columns() - 1;
  const size_t width = std::min(bar_columns, columns / 5);
  const auto filled = static_cast<size_t>(std::clamp(share, 0.0, 1.0) * static_cast<double>(width));
  const std::string bar = fmt::format("[{}{}] ", std::string(filled, '#'), std::string(width - filled, '.'));
  control_terminal("\r" + bar + join_what_fits(facts, "  ", columns - std::min(columns, bar.size())) + "\033[K");
}

void Display::erase_bar() {
  if (bar_drawn_at_ && !silent_) control_terminal("\r\033[K");
  bar_drawn_at_.reset();
}

bool Display::stop_requested() { return stop_signal != 0; }

int Display::exit_status() { return stop_signal != 0 ? 128 + stop_signal : 0; }

}  // namespace flashgrad::gpt::cli
