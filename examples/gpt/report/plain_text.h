// Laying out text for a terminal. Widths are in columns, of which a Chinese character takes two.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flashgrad::gpt::detail {

inline constexpr size_t line_columns = 80;

using Rows = std::vector<std::vector<std::string>>;

/// With control characters shown as text.
size_t display_width(std::string_view text);
/// With spaces added up to `columns`.
std::string padded(std::string text, size_t columns);
/// The longest start of `text` that fits, in whole characters.
std::string_view start_that_fits(std::string_view text, size_t columns);
/// One line, with "..." in place of its middle if it is too long.
std::string elided(std::string_view text, size_t columns);

/// Breaks prose between words. What may be copied stays whole even if it is too long: a word, a word in the shell's
/// single quotes, a flag with its value, and an indented line.
std::string wrapped(std::string_view text, size_t columns = line_columns);
/// Any text as lines that always fit, with control characters shown as text. If some are left out, the last one ends
/// in "...".
std::vector<std::string> folded(std::string_view text, size_t columns, size_t most_lines = SIZE_MAX);

/// The first row holds the headings, and the first column the rows' names. Columns that do not fit go into a further
/// table below, which repeats the names. A name that is wider than `widest_name` gets its own line, above its row.
std::string text_table(const Rows& rows, size_t widest_name = 32);

}  // namespace flashgrad::gpt::detail
