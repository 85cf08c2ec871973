#include "recorder.h"

#include <fmt/format.h>

#include <numbers>

#include "../config/hardware.h"
#include "../store/private_file.h"

namespace flashgrad::gpt::detail {
namespace {

std::vector<Metric> metrics_up_to(int64_t step, const std::filesystem::path& folder, RunObserver& observer) {
  const std::filesystem::path file = folder / "metrics.jsonl";
  std::vector<int64_t> damaged;
  std::vector<Metric> kept;
  for (const Metric& metric : exists(file) ? salvage_metrics(folder, damaged) : std::vector<Metric>{}) {
    if (metric.step <= step && metric.step > (kept.empty() ? 0 : kept.back().step)) kept.push_back(metric);
  }
  if (!damaged.empty()) {
    observer.notice(
        fmt::format("{}: dropped {} damaged line(s), from line {}", file.string(), damaged.size(), damaged[0]));
  }
  if (std::ssize(kept) < step) {
    int64_t first = 1;
    while (first <= std::ssize(kept) && kept[first - 1].step == first) ++first;
    observer.notice(fmt::format("{} lacks {} of the {} steps taken, from step {}; the curves will lack them too",
                                file.string(), step - std::ssize(kept), step, first));
  }
  return kept;
}

std::optional<CheckpointInfo> own_best(const std::filesystem::path& file, const Progress& resumed,
                                       RunObserver& observer) {
  if (!exists(file)) return {};
  CheckpointInfo best = read_checkpoint_info(file);
  if (best.progress.run_id == resumed.run_id) return best;
  observer.notice(file.string() + " is another run's; the next evaluation will replace it");
  return {};
}

}  // namespace

History rewind_history(RunFolder& folder, const CheckpointInfo& resumed, const Measure& measure,
                       RunObserver& observer) {
  History history{metrics_up_to(resumed.progress.step, folder.path(), observer)};
  const Settings stored = read_checkpoint_info(checkpoint_path(folder.path(), Which::last)).settings;
  for (Metric& metric : history.metrics) {
    if (metric.val_loss && metric.val_windows == 0) metric.val_windows = measure.validation.windows_for(stored);
  }

  const int64_t windows = measure.validation.windows_for(resumed.settings);
  const std::filesystem::path file = checkpoint_path(folder.path(), Which::best);
  if (std::optional<CheckpointInfo> best = own_best(file, resumed.progress, observer)) {
    const bool has_other_windows = measure.validation.windows_for(best->settings) != windows;
    // One of an earlier format is written again too, since it holds what now belongs in the private file.
    if (has_other_windows || holds_private_data(file)) {
      const std::unique_ptr<LanguageModel> model =
          read_any_model(file, best->settings.model, measure.device, keeps_bfloat16(resumed.settings, measure.device));
      model->eval();
      if (has_other_windows) {
        best->progress.val_loss = measure.val_loss(*model);
        best->settings.eval_windows = resumed.settings.eval_windows;
        observer.notice(fmt::format("on the new windows, the best checkpoint's loss is {:.4f}; no earlier loss counts",
                                    *best->progress.val_loss));
      }
      folder.write([&](const std::filesystem::path& held) {
        save_checkpoint(checkpoint_path(held, Which::best), *best, *model, read_optimizer_state(file));
      });
    }
    history.best = best->progress;
  }
  for (Metric& metric : history.metrics) {
    if (!history.best || metric.step != history.best->step || !history.best->val_loss) continue;
    metric.val_loss = history.best->val_loss;
    metric.val_bits_per_byte =
        *metric.val_loss / std::numbers::ln2 / measure.validation.bytes_per_token(resumed.tokenizer, windows);
    metric.val_windows = windows;
  }
  folder.flush_metrics(history.metrics);
  return history;
}

}  // namespace flashgrad::gpt::detail
