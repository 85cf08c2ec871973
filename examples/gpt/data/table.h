// Two columns of a CSV or TSV file, as people save it. docs/pairs.md has the rules.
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

/// Of one row with commas. Empty if it has a stray quote.
std::vector<std::string> cells_of(std::string_view row);

/// Where `wanted[which]` is among the names: as it is spelled, or else apart from its letter case and white space.
/// Throws if several fit equally well, with a message that goes on from their place, as in "has two".
std::optional<size_t> find_name(std::span<const std::string> names, const TwoCells& wanted, size_t which);

/// As in `"id", "question"`, shortened if they are many.
std::string quoted_names(std::span<const std::string> names);

}  // namespace flashgrad::gpt::detail
