#pragma once

#include <nlohmann/json.hpp>

namespace flashgrad::gpt::detail {

/// With its line end, and in ASCII, so that it is the same on a terminal. U+FFFD stands for what is not UTF-8.
inline std::string json_line(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', true, nlohmann::ordered_json::error_handler_t::replace) + '\n';
}

}  // namespace flashgrad::gpt::detail
