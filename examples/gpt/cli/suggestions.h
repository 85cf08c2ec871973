// Help with mistakes: the nearest right command, flag or value, and our names for other tools' flags.
#pragma once

#include <filesystem>
#include <optional>

#include "help.h"

namespace flashgrad::gpt::cli {

/// The name that `word` most likely misspells or abbreviates, if any is close.
std::optional<std::string> nearest_name(const std::string& word, const std::vector<std::string>& names);

/// A sentence on what to give instead of a flag that `command` lacks. It may be empty.
std::string advice_on_flag(const std::string& flag, const CommandInfo& command,
                           const std::vector<CommandInfo>& commands);
/// The error for an unknown command, or a line for each unknown flag. Empty if the arguments have neither.
std::string explain_unknown_words(const std::vector<std::string>& arguments, const std::vector<CommandInfo>& commands);

/// A sentence on the flag that a word probably lacks, if the command has no place for it. It may be empty.
std::string advice_on_extra_word(const std::string& word, const CommandInfo& command);

/// To an error that ends with `one of a|b, not "c"`, adds the nearest of those choices. Any other stays as it is.
std::string with_nearest_choice(const std::string& message);

/// If `path` does not exist and looks like a model's name on the Hugging Face hub, throws an error with the command
/// that downloads it.
void refuse_hub_name(const std::filesystem::path& path);

}  // namespace flashgrad::gpt::cli
