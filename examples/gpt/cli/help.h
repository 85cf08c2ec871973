// The longer parts of --help.
#pragma once

#include <flashgrad/gpt/settings.h>

namespace flashgrad::gpt::cli {

/// A setting's help, with its default.
std::string help_for(const SettingDescription& setting);
/// The presets, the attention variants and examples.
std::string train_footer();

}  // namespace flashgrad::gpt::cli
