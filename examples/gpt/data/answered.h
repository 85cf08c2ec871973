#pragma once

#include <string>

namespace flashgrad::gpt {

/// What a model answered to the input of a pair or a chat, beside what the data has.
struct Answered {
  std::string input;
  std::string answer;
  std::string truth;
};

namespace detail {
/// How many of them a terminal shows.
inline constexpr size_t shown_answers = 5;
}  // namespace detail

}  // namespace flashgrad::gpt
