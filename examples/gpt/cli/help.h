// The pages of --help.
#pragma once

#include <string>
#include <vector>

#include "../util/setting.h"

namespace flashgrad::gpt::cli {

/// What the parser knows of a flag, for the files that do not include the parser.
struct FlagInfo {
  std::string name;  ///< with its dashes; a positional argument has none
  std::string type;  ///< as in "INT"; empty for a switch
  std::string help;
  std::string group;  ///< its heading, or empty
};

struct CommandInfo {
  std::string name;
  std::string summary;
  std::vector<FlagInfo> flags;
};

std::string program_help(const std::vector<CommandInfo>& commands);
/// Examples, the flags that most people need, the other flags, and the names that they choose from.
std::string command_help(const CommandInfo& command);
/// A setting's help, with its default.
std::string setting_help(const Setting& setting);

}  // namespace flashgrad::gpt::cli
