#include "output.h"

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

namespace flashgrad::bench {
namespace {

using Json = nlohmann::ordered_json;

Json rounded(double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  if (std::abs(value) >= 1000) return std::llround(value);
  const double scale = std::pow(10, 3 - std::floor(std::log10(std::abs(value))));
  return std::round(value * scale) / scale;
}

/// A file's name need not be UTF-8.
std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace

void print(const Row& row, bool as_json) {
  Json object;
  std::string text;
  for (const auto& [key, value] : row) {
    const Json json = std::visit([](const auto& held) { return Json(held); }, value);
    object[key] = json.is_number_float() ? rounded(json.get<double>()) : json;
    text += (text.empty() ? "" : ", ") + key + " " + dump(object[key]);
  }
  std::cout << (as_json ? dump(object) : text) << '\n' << std::flush;
}

}  // namespace flashgrad::bench
