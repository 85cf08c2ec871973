#include "history.h"

#include <fmt/format.h>

#include <numbers>

#include "hardware.h"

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

std::optional<CheckpointInfo> best_up_to(int64_t step, RunFolder& folder, RunObserver& observer) {
  const std::filesystem::path file = checkpoint_path(folder.path(), Which::best);
  while (exists(file)) {
    CheckpointInfo best = read_checkpoint_info(file);
    if (best.progress.step <= step) return best;
    observer.notice(fmt::format("{} is dropped: it is of step {}, and the run goes on from step {}", file.string(),
                                best.progress.step, step));
    folder.rewind_best();
  }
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
  try {
    std::optional<CheckpointInfo> best = best_up_to(resumed.progress.step, folder, observer);
    if (best && measure.validation.windows_for(best->settings) != windows) {
      const std::filesystem::path file = checkpoint_path(folder.path(), Which::best);
      const std::unique_ptr<LanguageModel> model =
          read_any_model(file, best->settings.model, measure.device, keeps_bfloat16(resumed.settings, measure.device));
      model->eval();
      best->progress.val_loss = measure.val_loss(*model);
      best->settings.eval_windows = resumed.settings.eval_windows;
      save_with_items(file, *best, *model, read_optimizer_state(file), read_item_hashes(file));
      observer.notice(fmt::format("on the new windows, the best checkpoint's loss is {:.4f}; no earlier loss counts",
                                  *best->progress.val_loss));
    }
    if (best) history.best = best->progress;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    observer.notice(std::string(error.what()) + "; the next evaluation will replace it");
  }
  for (Metric& metric : history.metrics) {
    if (!history.best || metric.step != history.best->step || !history.best->val_loss) continue;
    metric.val_loss = history.best->val_loss;
    metric.val_bits_per_byte =
        *metric.val_loss / std::numbers::ln2 / measure.validation.bytes_per_token(resumed.tokenizer, windows);
    metric.val_windows = windows;
  }
  folder.replace_metrics(history.metrics);
  return history;
}

}  // namespace flashgrad::gpt::detail
