#pragma once

#include <string_view>

namespace flashgrad::detail {

/// Throws if the JSON is nested over 64 deep or has over 4,000,000 values, since parsing it could exhaust the stack or
/// the memory.
void check_json_limits(std::string_view json);

}  // namespace flashgrad::detail
