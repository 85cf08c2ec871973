#pragma once

#include <flashgrad/tensor/json_limits.h>

#include <istream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace flashgrad::gpt::detail {

/// For JSON from a file. Throws Error past the limits, and the parser's exception for what is not JSON.
inline nlohmann::json parse_json(std::string_view text) {
  flashgrad::detail::check_json_limits(text);
  return nlohmann::json::parse(text);
}

inline nlohmann::json parse_json(std::istream&& file) {
  std::ostringstream text;
  text << file.rdbuf();
  return parse_json(text.view());
}

}  // namespace flashgrad::gpt::detail
