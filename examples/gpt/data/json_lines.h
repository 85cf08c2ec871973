// One line of a JSON Lines file. An error's message goes on from the line's name, as in "is not JSON".
#pragma once

#include "table.h"

namespace flashgrad::gpt::detail {

/// With what Python writes beyond JSON made into JSON of the same length, so that the parser's errors keep their
/// places: NaN and Infinity become 0, and half of a surrogate pair U+FFFD.
std::string as_strict_json(std::string line);

/// The string in that field of the line's object.
std::string json_field(const std::string& line, const std::string& field);

/// Two fields as a table would have them: a number or a boolean as it is spelled, and null or NaN as an empty cell.
TwoCells json_cells(const std::string& line, const TwoCells& fields);

}  // namespace flashgrad::gpt::detail
