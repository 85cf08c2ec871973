#pragma once

#include "groups.h"

namespace flashgrad::gpt::detail {

/// Each group's difference from the first with its interval (a forest plot), as HTML. Empty if none has an interval.
std::string interval_chart(const std::vector<Group>& groups);

}  // namespace flashgrad::gpt::detail
