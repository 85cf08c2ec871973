// The longer parts of --help.
#pragma once

#include "../config/settings.h"

namespace flashgrad::gpt::cli {

/// A setting's help, with its default.
std::string help_for(const Setting& setting);
/// The presets, the architectures and the kinds of attention.
std::string train_choices();
/// Commands, in which "{}" stands for the program's name.
std::string examples(const std::vector<std::string>& lines);

}  // namespace flashgrad::gpt::cli
