#pragma once

#include <string>

namespace flashgrad::gpt {

/// A model's answer to the input of a pair or a chat, and the true answer.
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
