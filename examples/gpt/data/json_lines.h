// One line of a JSON Lines file. An error's message is a predicate, such as "is not JSON", and the caller prefixes the
// file and the line.
#pragma once

#include "../util/json.h"
#include "table.h"

namespace flashgrad::gpt::detail {

/// It accepts Python's extensions: NaN and Infinity become 0.0, and a lone surrogate becomes U+FFFD.
nlohmann::json json_object(std::string line);

const nlohmann::json& json_field(const nlohmann::json& object, const std::string& field);
std::string json_string(const nlohmann::json& object, const std::string& field);

/// Two fields as CSV cells: a number or a boolean as it is written, and null or NaN as an empty cell.
TwoCells json_cells(const std::string& line, const TwoCells& fields);

}  // namespace flashgrad::gpt::detail
