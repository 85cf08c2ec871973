// What a model wrote, cut to fit a terminal. Control characters are shown as text, and each line has its line end.
#pragma once

#include <span>

#include "../store/metrics.h"

namespace flashgrad::gpt::cli {

/// At most two lines of a metric's sample or answers; empty if it has none.
std::string short_excerpt(const Metric& metric);
/// The first lines of a text, set off by a margin.
std::string long_excerpt(std::string_view text);
/// The first few inputs, each with the model's answer and, if that is wrong, the true one.
std::string list_answers(std::span<const Answered> answers);

}  // namespace flashgrad::gpt::cli
