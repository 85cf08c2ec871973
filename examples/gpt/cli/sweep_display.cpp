#include "sweep_display.h"

#include "../report/plain_text.h"
#include "../util/strings.h"

namespace flashgrad::gpt::cli {

std::string SweepDisplay::position() const {
  return fmt::format("run {:{}} of {}", number_, std::to_string(count_).size(), count_);
}

void SweepDisplay::run_begins(const std::filesystem::path& folder, size_t number, size_t count) {
  if (number == 1)
    say(fmt::format("A sweep of {} run{} in {}", count, count == 1 ? "" : "s", path_argument(folder.parent_path())));
  count_ = count;
  number_ = number;
  name_ = folder.filename();
  first_step_.reset();
}

void SweepDisplay::notice(const std::string& message) {
  std::string kind = message;
  const bool names_the_run = !name_.empty() && message.find(name_) != std::string::npos;
  if (!names_the_run) std::erase_if(kind, [](unsigned char byte) { return std::isdigit(byte) != 0; });
  if (!notes_.insert(kind).second) return;
  Display::notice(first_step_ && !names_the_run ? fmt::format("in run {}, {}", number_, message) : message);
}

void SweepDisplay::started(const RunOutline& outline) {
  Display::started(outline);
  first_step_ = outline.steps_taken;
}

void SweepDisplay::stepped(const Metric& metric, int64_t steps) {
  if (!is_bar_due()) return;
  std::vector<std::string> facts = {position(), fmt::format("step {}/{}", metric.step, steps)};
  if (metric.seconds_left) {
    const double run_s =
        trained_runs_ > 0 ? trained_s_ / static_cast<double>(trained_runs_) : metric.elapsed_s + *metric.seconds_left;
    facts.push_back(detail::short_duration(*metric.seconds_left + static_cast<double>(count_ - number_) * run_s) +
                    " left");
  }
  facts.push_back(fmt::format("loss {:.4f}", metric.train_loss));
  const double runs_done =
      static_cast<double>(number_ - 1) + static_cast<double>(metric.step) / static_cast<double>(steps);
  draw_bar(runs_done / static_cast<double>(count_), facts);
}

std::string SweepDisplay::describe(const std::optional<RunResult>& result) const {
  if (!result) return "diverged";
  if (result->outcome == RunResult::was_finished) return "already finished";
  if (result->outcome == RunResult::stopped) return fmt::format("stopped at step {}", result->last.step);
  const Progress best = result->best.value_or(result->last);
  return fmt::format("val {:.4f}{}  {}{}", best.val_loss.value_or(0),
                     best.step != result->last.step ? fmt::format(" at step {}", best.step) : "",
                     detail::short_duration(result->last.elapsed_s), first_step_ > 0 ? "  resumed" : "");
}

void SweepDisplay::run_ended(const std::optional<RunResult>& result) {
  if (result && result->outcome == RunResult::finished) {
    trained_s_ += result->last.elapsed_s;
    ++trained_runs_;
  }
  const std::string start = fmt::format("{}  {}  ", position(), detail::padded(describe(result), 18));
  show(start + detail::elided(name_, detail::line_columns - std::min(detail::line_columns, start.size())) + "\n");
}

}  // namespace flashgrad::gpt::cli
