#include "findings.h"

#include <fmt/format.h>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {

std::optional<Overfitting> find_overfitting(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  // Dropout would harm a pretrained model that has never met it.
  const bool takes_dropout = run.progress.source_digest.empty() || run.settings.model.dropout > 0;
  const std::string advice =
      fmt::format("more text{} or fewer --steps would help", takes_dropout ? ", a higher --dropout" : "");
  const auto is_evaluated = [](const Metric& metric) { return metric.val_loss.has_value(); };
  const auto latest = std::find_if(metrics.rbegin(), metrics.rend(), is_evaluated);
  if (latest == metrics.rend()) return {};
  const double val_loss = latest->val_loss.value_or(0);
  if (const std::optional<Metric> best = overfits_since(metrics)) {
    return Overfitting{best->step,
                       fmt::format("the training loss falls, but the validation loss has risen from {:.4f} at step {} "
                                   "to {:.4f}. best.safetensors keeps the best model; {}",
                                   best->val_loss.value_or(0), best->step, val_loss, advice)};
  }
  // Before the text has repeated, a gap only shows that the validation text is unlike it.
  const double passes = static_cast<double>(latest->step) *
                        static_cast<double>(run.settings.batch * run.settings.model.context) /
                        static_cast<double>(run.progress.text_tokens);
  const double train_loss = recent_train_loss(metrics, metrics.rend() - latest - 1);
  if (std::ranges::count_if(metrics, is_evaluated) > 1 || passes < 2 || val_loss < 1.25 * train_loss + 0.1) return {};
  return Overfitting{latest->step,
                     fmt::format("the validation loss, {:.4f}, is far above the training loss, {:.4f}; {}", val_loss,
                                 train_loss, advice)};
}

std::string copied_share(const Metric& metric) {
  return fmt::format("{:.0f}%",
                     100 * static_cast<double>(metric.copied_items) / static_cast<double>(metric.sampled_items));
}

std::string describe_copying(const std::vector<Metric>& metrics, const Tokenizer& tokenizer) {
  const Metric* best = nullptr;
  const Metric* latest = nullptr;
  for (const Metric& metric : metrics) {
    if (!metric.val_loss || (metric.sampled_items == 0 && !metric.longest_copy)) continue;
    if (best == nullptr || metric.val_loss < best->val_loss) best = &metric;
    latest = &metric;
  }
  if (best == nullptr) return "";
  const auto describe = [&](const Metric& metric) {
    if (metric.longest_copy) {
      return fmt::format("the longest passage that its sample copied from the training text had {} {}s",
                         *metric.longest_copy, tokenizer.unit());
    }
    return fmt::format("{} of {} sampled items ({}) were copies of training items", with_commas(metric.copied_items),
                       with_commas(metric.sampled_items), copied_share(metric));
  };
  const std::string text = fmt::format("At the best step, {}, {}.", best->step, describe(*best));
  return best == latest ? text : fmt::format("{} At step {}, {}.", text, latest->step, describe(*latest));
}

}  // namespace flashgrad::gpt::detail
