#include <fmt/core.h>

#include "chart.h"
#include "html.h"
#include "phrasing.h"
#include "report.h"
#include "results.h"
#include "utf8.h"

namespace flashgrad::gpt {

using namespace detail;

Comparison::Comparison(const std::vector<std::filesystem::path>& folders) {
  if (folders.empty()) throw Error("there are no runs to compare");
  for (const std::filesystem::path& folder : folders) {
    std::error_code ignored;
    const bool has_last = exists(checkpoint_path(folder, Which::last), ignored);
    const auto checkpoint = checkpoint_path(folder, has_last ? Which::last : Which::best);
    if (!exists(checkpoint, ignored))
      throw Error(fmt::format("{} is not a run's folder: it has no checkpoint", folder.string()));
    runs_.push_back({folder.string(), read_checkpoint_info(checkpoint), read_metrics(folder)});
  }
}

Rows Comparison::rows() const {
  Rows rows = {{"run", "best val", "at step", "last val", "train", "steps", "tokens/s", "time"}};
  std::vector<std::vector<SettingDescription>> settings;
  for (const Run& run : runs_) {
    const Results results(run.metrics);
    rows.push_back({run.name, results.best_val_loss, results.best_step, results.val_loss, results.train_loss,
                    results.steps, results.tokens_per_s, results.time});
    settings.push_back(setting_descriptions(run.info.settings));
  }
  for (size_t i = 0; i < settings[0].size(); ++i) {
    const auto differs = [&](const auto& of_run) { return of_run[i].value != settings[0][i].value; };
    if (std::none_of(settings.begin(), settings.end(), differs)) continue;
    rows[0].push_back("--" + settings[0][i].name);
    for (size_t run = 0; run < runs_.size(); ++run) rows[run + 1].push_back(settings[run][i].value);
  }
  return rows;
}

std::string Comparison::table() const {
  const Rows cells = rows();
  std::vector<size_t> widths(cells[0].size());
  for (const auto& row : cells) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], from_utf8(row[i]).size());
  }
  std::string text;
  for (const auto& row : cells) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("{:{}}", harmless(row[i]), widths[i] + 2);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string Comparison::caveat() const {
  const Run& first = runs_[0];
  for (const Run& run : runs_) {
    const char* difference = run.info.tokenizer.kind() != first.info.tokenizer.kind()           ? "kinds of token"
                             : run.info.progress.text_digest != first.info.progress.text_digest ? "texts"
                                                                                                : nullptr;
    if (difference != nullptr) {
      return fmt::format("{} and {} were trained on different {}, so their losses do not say which is better.",
                         first.name, run.name, difference);
    }
  }
  return "";
}

void Comparison::write_page(const std::filesystem::path& file) const {
  if (std::error_code ignored; exists(file, ignored) && !is_own_page(file)) {
    throw Error(
        fmt::format("{} is not a page of flashgrad's, so it is not replaced; choose another --out", file.string()));
  }
  std::vector<Curve> by_step;
  std::vector<Curve> by_time;
  std::vector<Curve> training;
  std::vector<Curve> speed;
  for (const Run& run : runs_) {
    by_step.push_back(validation_curve(run.name, run.metrics));
    by_time.push_back(validation_curve(run.name, run.metrics, Along::seconds));
    training.push_back(step_curve(run.name, run.metrics, &Metric::train_loss));
    speed.push_back(step_curve(run.name, run.metrics, &Metric::tokens_per_s));
  }
  const std::string charts = chart("Validation loss", by_step, Range::settled) +
                             chart("Validation loss over time", by_time, Range::settled, Along::seconds) +
                             chart("Training loss", training, Range::settled) +
                             chart("Tokens a second", speed, Range::from_zero);
  const std::string warning = caveat();
  write_html(file, "Runs compared",
             fmt::format("Losses are in nats a {}; lower is better.", runs_[0].info.tokenizer.unit()),
             (warning.empty() ? "" : notice(warning)) +
                 section("Results", "With the settings in which the runs differ.", html_table(rows())) +
                 section("Curves", "", "<div class='grid charts'>" + charts + "</div>"));
}

}  // namespace flashgrad::gpt
