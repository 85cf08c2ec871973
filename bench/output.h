#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace flashgrad::bench {

/// One line of results, as keys and their values.
using Row = std::vector<std::pair<std::string, std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>>>;

/// As a JSON object, or as `key value` pairs for a person to read. A float keeps four digits, or all before its point.
void print(const Row& row, bool as_json);

}  // namespace flashgrad::bench
