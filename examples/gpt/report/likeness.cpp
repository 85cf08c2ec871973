#include "likeness.h"

#include <cmath>

#include "../model/model_registry.h"
#include "../train/validation.h"

namespace flashgrad::gpt::detail {
namespace {

bool may_have_same_text(const StoredRun& run, const StoredRun& other) {
  const CheckpointInfo& a = run.info;
  const CheckpointInfo& b = other.info;
  if (!a.progress.text_digest.empty() && !b.progress.text_digest.empty()) {
    return a.progress.text_digest == b.progress.text_digest;
  }
  // One text gives one vocabulary, if it is made in the same way.
  const bool made_alike = a.settings.tokenizer == b.settings.tokenizer && have_same_source(run, other);
  if (made_alike && a.tokenizer.serialize() != b.tokenizer.serialize()) return false;
  return !have_same_tokens(a.tokenizer, b.tokenizer) || a.progress.text_tokens == b.progress.text_tokens;
}

/// Of the latest evaluation; 0 if that is not known.
int64_t evaluated_windows(const StoredRun& run) {
  int64_t windows = 0;
  for (const Metric& metric : run.metrics) windows = metric.val_windows != 0 ? metric.val_windows : windows;
  return windows;
}

bool was_evaluated_fully(const StoredRun& run) {
  const Settings& settings = run.info.settings;
  const int64_t by_default = most_validation_windows({.model = settings.model});
  const int64_t windows = evaluated_windows(run);
  return most_validation_windows(settings) >= by_default || (windows > 0 && windows < settings.eval_windows);
}

bool have_same_losses(const Metric& a, const Metric& b) {
  return a.train_loss == b.train_loss && (!a.val_loss || !b.val_loss || a.val_loss == b.val_loss);
}

/// A GPU's runs do not repeat bit for bit, so their losses cannot show that a model ignores one of the built-in flags.
/// Its code can, if this program has it.
bool ignores_differences(const StoredRun& run, const StoredRun& other) {
  const ModelConfig& config = run.info.settings.model;
  const double first_loss = run.metrics[0].train_loss;
  if (find_model_kind(config) == nullptr || run.parameters != other.parameters) return false;
  if (!run.settings.changes.empty() || !other.settings.changes.empty()) return false;
  if (std::abs(first_loss - other.metrics[0].train_loss) > 1e-4 * first_loss) return false;
  const std::vector<SettingDescription> built_in = setting_descriptions();
  const auto differences = differing_settings({&run, &other});
  for (const auto& [name, values] : differences) {
    const auto setting = std::ranges::find(built_in, name, &SettingDescription::name);
    if (setting == built_in.end() || setting->group != "Model" || name == "architecture" || name == "context")
      return false;
  }
  try {
    return !differences.empty() && build_same_model(config, other.info.settings.model);
  } catch (const Error&) {
    return false;  // It may need a GPU, or an attention that this program lacks.
  }
}

}  // namespace

bool have_same_tokens(const Tokenizer& a, const Tokenizer& b) {
  if (a.kind() != b.kind()) return false;
  return a.kind() != Tokenizer::Kind::bpe || a.bpe_vocabulary()->merges == b.bpe_vocabulary()->merges;
}

bool have_same_source(const StoredRun& run, const StoredRun& other) {
  const std::string& digest = run.info.progress.source_digest;
  const std::string& other_digest = other.info.progress.source_digest;
  if (!digest.empty() && !other_digest.empty()) return digest == other_digest;
  const std::string& path = run.info.settings.init_from;
  return path == other.info.settings.init_from && (!path.empty() || digest == other_digest);
}

std::string difference_in_data(const StoredRun& run, const StoredRun& other) {
  const Settings& a = run.info.settings;
  const Settings& b = other.info.settings;
  if (!run.in_bits_per_byte && !have_same_tokens(run.info.tokenizer, other.info.tokenizer)) return "kinds of token";
  if (a.items != b.items) return "pieces of the text (--items)";
  if (run.info.tokenizer.keeps_items_as_given() != other.info.tokenizer.keeps_items_as_given()) {
    return "targets, as only one predicts an item's first token from an end token";
  }
  const bool is_split = a.val_data.empty() && b.val_data.empty();
  if (is_split && a.items == "none" && (a.split != b.split || a.split_block != b.split_block)) {
    return "parts of the text (--split)";
  }
  if (!may_have_same_text(run, other)) return "texts";
  if (is_split && a.items != "none" && !have_same_source(run, other)) {
    return "shares of the items, which depend on --init-from unless --val-data is given";
  }
  return "";
}

bool have_like_windows(const StoredRun& run, const StoredRun& other) {
  const Settings& a = run.info.settings;
  const Settings& b = other.info.settings;
  if (a.model.context == b.model.context && have_same_tokens(run.info.tokenizer, other.info.tokenizer)) {
    const bool are_known = evaluated_windows(run) > 0 && evaluated_windows(other) > 0;
    return are_known ? evaluated_windows(run) == evaluated_windows(other) : a.eval_windows == b.eval_windows;
  }
  return was_evaluated_fully(run) && was_evaluated_fully(other);
}

bool trained_alike(const StoredRun& run, const StoredRun& other) {
  if (!run.finished || !other.finished || run.metrics.size() != other.metrics.size()) return false;
  return std::ranges::equal(run.metrics, other.metrics, have_same_losses) || ignores_differences(run, other);
}

}  // namespace flashgrad::gpt::detail
