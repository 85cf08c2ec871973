#include "excerpts.h"

#include <algorithm>

#include "../data/items.h"
#include "../report/plain_text.h"
#include "../util/strings.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr std::string_view excerpt_margin = "  | ";
constexpr size_t excerpt_columns = detail::line_columns - excerpt_margin.size();
constexpr size_t short_excerpt_lines = 2;
constexpr size_t long_excerpt_lines = 10;
constexpr size_t lines_for_an_answer = 6;

std::string with_margin(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += fmt::format("{}{}\n", excerpt_margin, line);
  return text;
}

/// Each run of white space becomes one space, or a mark if it has a line end. That leaves more of the words in view.
std::string flattened(std::string_view text) {
  std::string line;
  std::string_view gap;
  for (const char byte : text) {
    if (byte == '\n') {
      gap = " ↵ ";
    } else if (byte == ' ' || byte == '\t') {
      if (gap.empty()) gap = " ";
    } else {
      if (!line.empty()) line += gap;
      line += byte;
      gap = "";
    }
  }
  return line;
}

/// As in "12+34 -> 47  (should be 46)".
std::string answer_on_one_line(const Answered& answered) {
  const auto cut = [](const std::string& text, size_t columns) {
    return detail::folded(flattened(text), columns, 1)[0];
  };
  const std::string input = cut(answered.input, 26) + " -> ";
  const std::string mark =
      answered.answer == answered.truth ? "  (right)" : fmt::format("  (should be {})", cut(answered.truth, 14));
  return input + cut(answered.answer, excerpt_columns - detail::display_width(input + mark)) + mark;
}

std::string labelled_answer(const char* label, const std::string& text) {
  constexpr size_t label_columns = 8;
  std::string lines;
  for (const std::string& line :
       detail::folded(detail::on_one_line(text), detail::line_columns - label_columns, lines_for_an_answer))
    lines += detail::padded(lines.empty() ? label : "", label_columns) + line + "\n";
  return lines;
}

}  // namespace

std::string short_excerpt(const Metric& metric) {
  std::vector<std::string> lines;
  for (const Answered& answered : metric.answers) {
    if (lines.size() < short_excerpt_lines) lines.push_back(answer_on_one_line(answered));
  }
  if (lines.empty() && !metric.sample.empty())
    lines = detail::folded(flattened(metric.sample), excerpt_columns, short_excerpt_lines);
  return with_margin(lines);
}

std::string long_excerpt(std::string_view text) {
  text = text.substr(0, text.find_last_not_of('\n') + 1);
  text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
  return with_margin(detail::folded(text, excerpt_columns, long_excerpt_lines));
}

std::string list_answers(std::span<const Answered> answers) {
  std::string lines;
  for (const auto& [input, answer, truth] : answers.first(std::min(answers.size(), detail::shown_answers))) {
    lines += labelled_answer("input", input) + labelled_answer(answer == truth ? " right" : " model", answer);
    if (answer != truth) lines += labelled_answer(" truth", truth);
  }
  return lines;
}

}  // namespace flashgrad::gpt::cli
