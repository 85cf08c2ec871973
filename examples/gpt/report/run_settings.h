// The settings that a stored run was trained with, which `--resume` may have changed on the way.
#pragma once

#include "../checkpoint.h"

namespace flashgrad::gpt::detail {

struct RunSettings {
  RunSettings() = default;
  /// From the run's newest checkpoint and, if it has one, an older one.
  RunSettings(const CheckpointInfo& newest, const std::optional<CheckpointInfo>& older);

  /// Each setting's name, with its first value and then its changes, as in "0.001, 1 after step 99".
  std::vector<std::pair<std::string, std::string>> values;
  /// Those that came after the first step and can change a result.
  std::vector<SettingChange> changes;
};

}  // namespace flashgrad::gpt::detail
