// Numbers and users' text as people read them, on a terminal or a page.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace flashgrad::gpt::detail {

/// Valid UTF-8 with no character that would act on a terminal or reorder its neighbours. Tabs and line feeds stay.
std::string harmless(std::string_view text);
/// `text` as one word of a shell command.
std::string shell_word(const std::string& text);

/// As in "1,115,394".
std::string with_commas(int64_t number);
/// As in "950", "12.5k" or "3M".
std::string short_number(double value);
/// As in "8.2 s", "4 min 05 s" or "3 h 20 min".
std::string short_duration(double seconds);

}  // namespace flashgrad::gpt::detail
