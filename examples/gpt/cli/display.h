// What `train` shows while it runs, and how a signal stops it without losing its steps.
#pragma once

#include "../run.h"

namespace flashgrad::gpt::cli {

/// The first few, each on three lines.
std::string list_answers(std::span<const Answered> answers);

/// A progress bar on a terminal, and plain lines otherwise. In a job of several processes, only the first speaks.
///
/// It turns a closed pipe and a limit on file sizes into failed writes. Once a run has started, SIGINT, SIGTERM and
/// SIGHUP ask it to save and stop. Until then there is nothing to save, so they simply end the program.
class Display : public RunObserver {
 public:
  Display();
  /// Leaves the cursor on a fresh line for an error message.
  ~Display() override { erase_bar(); }

  void notice(const std::string& message) override;
  void started(const RunOutline& outline) override;
  void stepped(const Metric& metric, int64_t steps) override;
  void profiled(const std::string& table) override;
  bool stop_requested() override;

  /// What a shell expects of a program that a signal has stopped, or 0 if none came.
  static int exit_status();
  void say(const std::string& line);
  /// Those of the latest evaluation that had any.
  const std::vector<Answered>& answers() const { return answers_; }

 private:
  void erase_bar();
  void draw_bar(double share, const std::string& status);

  bool silent_;
  bool terminal_;
  bool has_long_tokens_ = false;
  bool bar_shown_ = false;
  bool has_shown_step_ = false;
  double shown_at_s_ = 0;
  std::vector<Answered> answers_;
  // Sums over the steps since the last line, for its means.
  double losses_ = 0;
  double token_rates_ = 0;
  int64_t count_ = 0;
};

}  // namespace flashgrad::gpt::cli
