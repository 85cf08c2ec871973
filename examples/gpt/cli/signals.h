// Stopping a run with a signal, without losing its steps.
#pragma once

#include "display.h"

namespace flashgrad::gpt::cli {

/// Turns a closed pipe and a limit on file sizes into failed writes. Once a run has started, SIGINT, SIGTERM and SIGHUP
/// ask it to save and stop. Until then there is nothing to save, so they simply end the program.
class InterruptibleDisplay : public Display {
 public:
  InterruptibleDisplay();

  void started(const RunOutline& outline) override;
  bool stop_requested() override;

  /// What a shell expects of a program that the signal has stopped, or 0 if none came.
  static int exit_status();
};

}  // namespace flashgrad::gpt::cli
