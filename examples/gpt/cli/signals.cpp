#include "signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace flashgrad::gpt::cli {
namespace {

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

}  // namespace

InterruptibleDisplay::InterruptibleDisplay() {
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
}

void InterruptibleDisplay::started(const RunOutline& outline) {
  stop_on_signals();
  Display::started(outline);
}

bool InterruptibleDisplay::stop_requested() { return stop_signal != 0; }

int InterruptibleDisplay::exit_status() { return stop_signal != 0 ? 128 + stop_signal : 0; }

}  // namespace flashgrad::gpt::cli
