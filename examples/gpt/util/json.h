#pragma once

#include <flashgrad/tensor/json_limits.h>

#include <istream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "utf8.h"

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

/// In quotes, and in ASCII, so that it is the same on a terminal. U+FFFD stands for what is not UTF-8.
inline std::string json_string(std::string_view text) { return nlohmann::json(repair_utf8(text)).dump(-1, ' ', true); }

}  // namespace flashgrad::gpt::detail
