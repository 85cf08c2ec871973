#include "plain_text.h"

#include <utf8proc.h>

#include <algorithm>

#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr std::string_view ellipsis = "...";
constexpr size_t column_gap = 2;

std::vector<std::string_view> split_lines(std::string_view text) {
  std::vector<std::string_view> lines;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1))
    lines.push_back(text.substr(0, end));
  lines.push_back(text);
  return lines;
}

std::string without_trailing_spaces(std::string_view text) {
  return std::string(text.substr(0, text.find_last_not_of(' ') + 1));
}

/// Where the word at `start` ends. A list such as "a|b|c" may be broken after each bar.
size_t end_of_word(std::string_view line, size_t start) {
  size_t at = start;
  // As `shell_word` writes it: quoted parts, with \' between them.
  while (at < line.size() && line[at] == '\'' && line.find('\'', at + 1) != std::string_view::npos) {
    at = line.find('\'', at + 1) + 1;
    if (line.substr(at).starts_with("\\'")) at += 2;
  }
  at = std::min(line.find_first_of(" |", at), line.size());
  return line.substr(at).starts_with('|') ? at + 1 : at;
}

/// The start of `line` that no break may divide, with the spaces after it.
std::string_view unbreakable_start(std::string_view line) {
  size_t end = end_of_word(line, 0);
  const bool is_flag = line.starts_with("--") && std::isalnum(static_cast<unsigned char>(line[end - 1])) != 0;
  if (is_flag && end < line.size() && !line.substr(end).starts_with(" --")) end = end_of_word(line, end + 1);
  if (line.starts_with("[default: ")) end = end_of_word(line, end + 1);
  return line.substr(0, line.find_first_not_of(' ', end));
}

std::string wrapped_line(std::string_view line, size_t columns) {
  if (line.starts_with(' ') || display_width(line) <= columns) return std::string(line);
  std::string done;
  std::string current;
  while (!line.empty()) {
    const std::string_view word = unbreakable_start(line);
    if (!current.empty() && display_width(current + without_trailing_spaces(word)) > columns) {
      done += without_trailing_spaces(current) + '\n';
      current.clear();
    }
    current += word;
    line.remove_prefix(word.size());
  }
  return done + current;
}

/// One row of a table, in the columns from `first` up to `end`.
std::string table_row(const std::vector<std::string>& row, const std::vector<size_t>& widths, size_t first,
                      size_t end) {
  std::vector<std::string> lines = folded(row[0], line_columns);
  if (display_width(row[0]) > widths[0]) lines.emplace_back();
  const size_t top = lines.size() - 1;
  size_t indent = widths[0] + column_gap;
  for (size_t column = first; column < end; indent += widths[column++] + column_gap) {
    const std::vector<std::string> cell = folded(row[column], widths[column]);
    lines.resize(std::max(lines.size(), top + cell.size()));
    for (size_t i = 0; i < cell.size(); ++i) lines[top + i] = padded(lines[top + i], indent) + cell[i];
  }
  std::string text;
  for (const std::string& line : lines) text += without_trailing_spaces(line) + '\n';
  return text;
}

}  // namespace

size_t display_width(std::string_view text) {
  size_t width = 0;
  for (const char32_t character : from_utf8(harmless(text)))
    width += utf8proc_charwidth(static_cast<utf8proc_int32_t>(character));
  return width;
}

std::string padded(std::string text, size_t columns) {
  text.append(columns - std::min(display_width(text), columns), ' ');
  return text;
}

std::string_view start_that_fits(std::string_view text, size_t columns) {
  size_t end = 0;
  for (size_t width = 0; end < text.size();) {
    const size_t length = next_utf8(text.substr(end)).length;
    width += display_width(text.substr(end, length));
    if (width > columns) break;
    end += length;
  }
  return text.substr(0, end);
}

std::string elided(std::string_view text, size_t columns) {
  std::string line = harmless(text);
  std::ranges::replace_if(
      line, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  const size_t width = display_width(line);
  if (width <= columns) return line;
  const size_t kept = columns - std::min(columns, ellipsis.size());
  const std::string_view head = start_that_fits(line, kept / 2);
  const size_t tail_columns = kept - display_width(head);
  std::string_view tail = std::string_view(line).substr(start_that_fits(line, width - tail_columns).size());
  if (display_width(tail) > tail_columns) tail.remove_prefix(next_utf8(tail).length);
  return fmt::format("{}{}{}", head, ellipsis, tail);
}

std::string wrapped(std::string_view text, size_t columns) {
  std::string result;
  for (const std::string_view line : split_lines(text)) result += wrapped_line(line, columns) + '\n';
  result.pop_back();
  return result;
}

std::vector<std::string> folded(std::string_view text, size_t columns, size_t most_lines) {
  std::string shown;
  for (const char byte : harmless(text)) shown.append(byte == '\t' ? 2 : 1, byte == '\t' ? ' ' : byte);
  std::vector<std::string> lines;
  for (std::string_view rest : split_lines(shown)) {
    do {
      size_t end = start_that_fits(rest, std::max<size_t>(columns, 2)).size();
      const size_t space = end < rest.size() ? rest.rfind(' ', end) : std::string_view::npos;
      const bool breaks_at_space = space != std::string_view::npos && space > end / 2;
      if (breaks_at_space) end = space;
      lines.emplace_back(rest.substr(0, end));
      rest.remove_prefix(breaks_at_space ? end + 1 : end);
    } while (!rest.empty());
  }
  if (lines.size() <= most_lines) return lines;
  lines.resize(most_lines);
  lines.back() = fmt::format("{}{}", start_that_fits(lines.back(), columns - ellipsis.size()), ellipsis);
  return lines;
}

std::string text_table(const Rows& rows, size_t widest_name) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const size_t width = display_width(row[i]);
      if (i > 0 || width <= widest_name) widths[i] = std::max(widths[i], width);
    }
  }
  for (size_t i = 1; i < widths.size(); ++i) widths[i] = std::min(widths[i], line_columns - widths[0] - column_gap);

  std::string text;
  for (size_t first = 1, end = 1; first < widths.size(); first = end) {
    for (size_t used = widths[0]; end < widths.size() && used + column_gap + widths[end] <= line_columns; ++end)
      used += column_gap + widths[end];
    if (first > 1) text += '\n';
    for (const auto& row : rows) text += table_row(row, widths, first, end);
  }
  return text;
}

}  // namespace flashgrad::gpt::detail
