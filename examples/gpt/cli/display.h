// What `train` and `sweep` share while they run: the progress bar, and how a signal stops a run without losing steps.
#pragma once

#include <chrono>

#include "../run.h"

namespace flashgrad::gpt::cli {

/// A progress bar on a terminal, and plain lines otherwise. Under mpirun, only rank 0 prints.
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
  void profiled(const std::string& table) override;
  bool stop_requested() override;

  /// What a shell expects of a program that a signal has stopped, or 0 if none came.
  static int exit_status();
  /// Prints whole lines as they are.
  void show(const std::string& lines);
  /// Wraps the text, and adds a line end.
  void say(const std::string& text);
  /// The last lines of the output: what the user may do now, and the arguments that do it.
  void suggest(const std::string& purpose, const std::string& arguments);

 protected:
  bool has_bar() const { return terminal_; }
  /// Whether enough time has passed since the bar was last drawn.
  bool is_bar_due() const;
  /// The status has as many of `facts` as fit.
  void draw_bar(double share, const std::vector<std::string>& facts);

 private:
  void erase_bar();

  bool silent_;
  bool terminal_;
  std::optional<std::chrono::steady_clock::time_point> bar_drawn_at_;  ///< empty while there is no bar
};

/// Joins the parts in their order, and leaves out each that is empty or does not fit. The first always stays.
std::string join_what_fits(const std::vector<std::string>& parts, std::string_view separator, size_t columns);

/// A path as one argument of a shell command, which cannot be taken for a flag.
std::string path_argument(const std::filesystem::path& path);

}  // namespace flashgrad::gpt::cli
