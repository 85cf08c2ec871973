#include "train_display.h"

#include "../report/plain_text.h"
#include "../train/findings.h"
#include "../util/strings.h"
#include "excerpts.h"

namespace flashgrad::gpt::cli {
namespace {

/// Of progress, in a pipe or a file.
constexpr double seconds_between_lines = 5;
/// What is left of a header's line after its label.
constexpr size_t header_columns = detail::line_columns - 7;

std::string count_of(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", detail::with_commas(count), noun, count == 1 ? "" : "s");
}

std::string describe_place(const std::filesystem::path& folder, const RunOutline& run) {
  const std::string start = detail::elided(folder.string(), 20) + " on ";
  std::string end = fmt::format(", {}", name(run.dtype));
  if (run.processes > 1) end += fmt::format(", {} ranks", run.processes);
  if (run.device != cpu && run.attention_kernel != AttentionKernel::automatic)
    end += fmt::format(", {} kernel", name(run.attention_kernel));
  const size_t columns = header_columns - std::min(header_columns, detail::display_width(start + end));
  return start + detail::elided(describe_device(run.device), columns) + end;
}

std::string describe_text(const RunOutline& run) {
  const bool has_items = run.train_items > 0;
  return join_what_fits(
      {count_of(has_items ? run.train_items : run.train_tokens, has_items ? "item" : run.unit) + " to train on",
       detail::with_commas(has_items ? run.val_items : run.val_tokens) + " to validate on",
       "vocabulary " + detail::with_commas(run.settings.model.vocabulary),
       has_items ? count_of(run.train_tokens, run.unit) : ""},
      ", ", header_columns);
}

std::string describe_plan(const RunOutline& run) {
  const Settings& s = run.settings;
  if (s.minutes > 0) return fmt::format("{:g} min, batch {} x {}", s.minutes, s.batch, s.model.context);
  const double epochs = static_cast<double>(s.steps) * static_cast<double>(s.batch * s.model.context) /
                        static_cast<double>(run.train_tokens);
  return join_what_fits({fmt::format("{} of {} x {}", count_of(s.steps, "step"), s.batch, s.model.context),
                         detail::short_number(epochs) + " epochs"},
                        ", ", header_columns - 30);
}

std::string describe_model_and_plan(const RunOutline& run) {
  const ModelConfig& model = run.settings.model;
  const std::string plan = "; " + describe_plan(run);
  const bool is_gpt = model.is_gpt();
  return join_what_fits(
             {model.architecture_name(), detail::short_number(static_cast<double>(run.parameters)) + " parameters",
              model.lora > 0 ? fmt::format("LoRA {}", model.lora) : "",
              is_gpt && model.attention != "causal" ? model.attention : "",
              is_gpt ? count_of(model.layers, "layer") : "", fmt::format("width {}", model.width)},
             ", ", header_columns - plan.size()) +
         plan;
}

}  // namespace

void TrainDisplay::started(const RunOutline& outline) {
  Display::started(outline);
  has_long_tokens_ = outline.unit == "token";
  say("run    " + describe_place(folder_, outline));
  say("text   " + describe_text(outline));
  say("model  " + describe_model_and_plan(outline));
  say(outline.steps_taken > 0 ? fmt::format("\nresuming after step {}", outline.steps_taken) : "");
}

std::vector<std::string> TrainDisplay::status(const Metric& metric, int64_t steps) const {
  const auto count = static_cast<double>(count_);
  std::vector<std::string> facts = {fmt::format("step {}/{}", metric.step, steps),
                                    fmt::format("loss {:.4f}", losses_ / count)};
  if (metric.val_loss) facts.push_back(fmt::format("val {:.4f}", *metric.val_loss));
  if (metric.answered_items > 0) {
    facts.push_back(fmt::format("right {} of {}", detail::right_share(metric.right_answers, metric.answered_items),
                                detail::with_commas(metric.answered_items)));
  }
  if (metric.sampled_items > 0) facts.push_back("copies " + detail::copied_share(metric));
  if (metric.val_bits_per_byte && has_long_tokens_)
    facts.push_back(fmt::format("{:.3f} bits/byte", *metric.val_bits_per_byte));
  if (metric.seconds_left && metric.step < steps)
    facts.push_back(detail::short_duration(*metric.seconds_left) + " left");
  facts.push_back(detail::short_number(token_rates_ / count) + " tokens/s");
  return facts;
}

void TrainDisplay::stepped(const Metric& metric, int64_t steps) {
  losses_ += metric.train_loss;
  token_rates_ += metric.tokens_per_s;
  ++count_;
  if (!metric.answers.empty()) answers_ = metric.answers;

  const std::string excerpt = short_excerpt(metric);
  const bool is_line_due = !has_bar() && (!shown_at_s_ || metric.elapsed_s >= *shown_at_s_ + seconds_between_lines);
  if (metric.val_loss || !excerpt.empty() || is_line_due) {
    show(join_what_fits(status(metric, steps), "  ", detail::line_columns) + "\n" + excerpt);
  } else if (is_bar_due()) {
    draw_bar(static_cast<double>(metric.step) / static_cast<double>(steps), status(metric, steps));
  } else {
    return;
  }
  shown_at_s_ = metric.elapsed_s;
  losses_ = token_rates_ = 0;
  count_ = 0;
}

}  // namespace flashgrad::gpt::cli
