// Reads two columns of a CSV or TSV file, as spreadsheets and scripts save it.
// - The header is the first row, within 1,000 lines, that has both names. Rows above it and repeats of it are skipped.
// - The delimiter is a comma, a semicolon, a tab or "|": whichever gives the earliest header.
// - Quotes may hold delimiters, line ends, and "" for a quote. Spaces around a cell are dropped, unless quoted.
// - A quote that does not close at its cell's end is an error. In a TSV file whose header has no quote, it instead
//   makes all quotes plain text.
// - A row with more cells than the header is an error, except for harmless empty cells at its end.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace flashgrad::gpt::detail {

/// Two columns' names, or their cells in one row.
using TwoCells = std::array<std::string, 2>;

/// Hands a file's text to the visitor in pieces, from the start at each call, until that returns false.
using TextReader = std::function<void(const std::function<bool(std::string_view)>&)>;

/// Visits each row below the header that is not blank, with the line on which it begins. Messages call the file `file`.
void read_table(const TextReader& read, const std::string& file, const TwoCells& columns,
                const std::function<void(int64_t line, TwoCells cells)>& visit);

/// The cells of one comma-separated row. Empty if it has an unmatched quote.
std::vector<std::string> cells_of(std::string_view row);

/// The index of `wanted[which]` among the names: an exact match, or else one that ignores case and white space. It
/// throws if several match equally well, and the caller prefixes the file and the line.
std::optional<size_t> find_name(std::span<const std::string> names, const TwoCells& wanted, size_t which);

/// As in `"id", "question"`, shortened if they are many.
std::string quoted_names(std::span<const std::string> names);

}  // namespace flashgrad::gpt::detail
