#include "json_limits.h"

#include "../kernels/check.h"

namespace flashgrad::detail {

void check_json_limits(std::string_view json) {
  constexpr int deepest = 64;
  constexpr int most_values = 4'000'000;
  int depth = 0;
  int values = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    const char c = json[at];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      if (c == '\\') ++at;
      continue;
    }
    const bool opens = c == '[' || c == '{';
    if (c == ']' || c == '}') --depth;
    if (opens && ++depth > deepest) fail("the JSON is nested more than {} deep", deepest);
    if ((opens || c == ',') && ++values > most_values) fail("the JSON has more than {} values", most_values);
  }
}

}  // namespace flashgrad::detail
