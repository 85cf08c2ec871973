// Named settings, and the choice that is made without a name.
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

/// What settings are fitted to.
struct Workload {
  Device device = cpu;
  /// A guess from the device's kind and size, never a measurement, so that the same command makes the same choice.
  double flops_per_s = 0;
  int64_t vocabulary = 0;
  int64_t train_tokens = 0;
  int64_t val_tokens = 0;
  /// The model to fine-tune, whose shape stands.
  std::optional<ModelConfig> pretrained;
  /// The tokens that nine in ten items do not exceed; 0 for one text.
  int64_t item_tokens = 0;
  int64_t memory_bytes = 0;       ///< the device's; 0 if unknown
  int64_t whole_item_tokens = 0;  ///< of the longest item, if items are not to be cut
  int64_t processes = 1;
  bool has_answers = false;  ///< the items are pairs or chats
};

double nominal_flops_per_s(Device device);

/// Fills in whatever the flags have left open: from the preset that they name, or else to suit the workload. `given`
/// are the flags, which `settings` already has.
void fill_in_settings(Settings& settings, const Overrides& given, const Workload& workload);
/// `apply_overrides`, and then that.
Settings choose_settings(const Overrides& overrides, const Workload& workload);

/// The most sequences of its validation text that a run evaluates.
int64_t most_validation_windows(const Settings& settings);

}  // namespace flashgrad::gpt
