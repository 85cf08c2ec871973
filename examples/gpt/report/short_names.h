#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace flashgrad::gpt::detail {

/// For each path, its last name, or as few of its last names as tell it from the other paths.
std::vector<std::string> short_names(const std::vector<std::filesystem::path>& paths);

}  // namespace flashgrad::gpt::detail
