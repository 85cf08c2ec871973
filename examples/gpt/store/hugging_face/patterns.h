// The patterns of a tokenizer.json are written for Oniguruma, and ours are matched by PCRE2.
#pragma once

#include <string>

namespace flashgrad::gpt::detail {

/// Oniguruma's pattern, spelled so that both engines find the same words. Throws, naming a part that has no such
/// spelling.
std::string portable_pattern(const std::string& pattern);

}  // namespace flashgrad::gpt::detail
