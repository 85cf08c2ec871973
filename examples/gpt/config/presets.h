// The presets, and the settings that are chosen when no preset is named.
#pragma once

#include <flashgrad/kernels/device.h>

#include "settings.h"

namespace flashgrad::gpt {

struct Preset {
  std::string summary;
  Settings settings;
};

/// tiny, baby, gpt2, tiny-fast and fast.
const std::vector<Preset>& presets();

/// The data and the hardware that the settings are chosen for.
struct Workload {
  Device device = cpu;
  /// A guess from the device's kind and size, never a measurement, so that the same command makes the same choice.
  double flops_per_s = 0;
  int64_t vocabulary = 0;
  int64_t train_tokens = 0;
  int64_t val_tokens = 0;
  /// The model to fine-tune. Its shape is kept.
  std::optional<ModelConfig> pretrained;
  /// The 90th percentile of the items' lengths, in tokens; 0 for a continuous text.
  int64_t item_tokens = 0;
  int64_t memory_bytes = 0;       ///< the device's; 0 if unknown
  int64_t whole_item_tokens = 0;  ///< of the longest item, if items are not to be cut
  int64_t processes = 1;
  bool has_answers = false;  ///< the items are pairs or chats
};

double nominal_flops_per_s(Device device);

/// Fills in the settings that no flag gave: from the named preset, or else to suit the workload. `given` are the flags,
/// which must already be applied to `settings`.
void fill_in_settings(Settings& settings, const Overrides& given, const Workload& workload);
/// `apply_overrides`, and then `fill_in_settings`.
Settings choose_settings(const Overrides& overrides, const Workload& workload);

/// The most validation sequences that a run evaluates: --eval-windows, or by default 524,288 tokens' worth.
int64_t most_validation_sequences(const Settings& settings);

}  // namespace flashgrad::gpt
