// One line of a JSON Lines file. An error's message goes on from the line's name, as in "is not JSON".
#pragma once

#include "../util/json.h"
#include "table.h"

namespace flashgrad::gpt::detail {

/// It takes what Python writes beyond JSON: NaN and Infinity become 0.0, and half of a surrogate pair U+FFFD.
nlohmann::json json_object(std::string line);

const nlohmann::json& json_field(const nlohmann::json& object, const std::string& field);
std::string json_string(const nlohmann::json& object, const std::string& field);

/// Two fields as a table would have them: a number or a boolean as it is spelled, and null or NaN as an empty cell.
TwoCells json_cells(const std::string& line, const TwoCells& fields);

}  // namespace flashgrad::gpt::detail
