#include "items.h"

#include <flashgrad/kernels/device.h>

#include <algorithm>

#include "../util/strings.h"
#include "hash.h"
#include "json_lines.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr std::u32string_view white_space = U" \t\n\v\f\r";
/// How many blanks may end a line of a separator. A bound keeps the search linear.
constexpr size_t max_trailing_blanks = 256;

bool is_blank(std::u32string_view text) { return text.find_first_not_of(white_space) == std::u32string_view::npos; }

/// Trims leading blank lines and trailing white space.
std::u32string_view without_blank_ends(std::u32string_view text) {
  text = text.substr(0, text.find_last_not_of(white_space) + 1);
  return text.substr(text.rfind(U'\n', text.find_first_not_of(white_space)) + 1);
}

/// Turns CR LF and CR into LF, as decoding a file does.
std::u32string with_line_feeds(std::u32string text) {
  for (size_t at = 0; (at = text.find(U'\r', at)) != std::u32string::npos;)
    text.replace(at, text.compare(at, 2, U"\r\n") == 0 ? 2 : 1, U"\n");
  return text;
}

}  // namespace

ItemRule::ItemRule(std::string_view text) {
  const std::pair<std::string_view, Kind> names[] = {
      {"none", none},        {"lines", lines},  {"paragraphs", paragraphs}, {"files", files}, {"separator:", separator},
      {"exactly:", exactly}, {"jsonl:", jsonl}, {"pairs:", pairs},          {"chat", chat}};
  for (const auto& [name, named] : names) {
    if (name.ends_with(':') ? !text.starts_with(name) || text == name : text != name) continue;
    kind = named;
    text.remove_prefix(name.size());
    argument = kind == separator ? unescaped(text) : std::string(text);
    if (repair_utf8(argument) != argument) throw Error("--items must be UTF-8");
    if (kind == pairs) columns();
    return;
  }
  fail("--items must be one of {}, not \"{}\"", item_choices, text);
}

std::array<std::string, 2> ItemRule::columns() const {
  const std::vector<std::string> names = cells_of(argument);
  if (names.size() == 2 && !names[0].empty() && !names[1].empty() && names[0] != names[1]) return {names[0], names[1]};
  fail(
      "--items pairs:INPUT,ANSWER takes two different names with a comma between them, not \"{}\". A name that holds a "
      "comma goes in quotes, as in 'pairs:\"last, first\",initials'",
      argument);
}

std::string with_exact_separator(const std::string& items) {
  // The two rules differ only in line ends and escapes.
  const bool may_differ = items.starts_with("separator:") && items.find_first_of("\n\r\\") != std::string::npos;
  return may_differ ? "exactly" + items.substr(items.find(':')) : items;
}

int64_t longest_item_allowed() { return device_info(Device::cpu).memory_bytes / 32; }

void refuse_long_item(const std::string& what, int64_t longest) {
  fail(
      "{} is too long for one item: the limit is {}, a 32nd of the available memory. Cut it with another "
      "--items, or read it as one text with --items none",
      what, longest);
}

ItemSplitter::ItemSplitter(ItemRule rule, std::string file, bool is_bytes, Visitor visit, int64_t longest)
    : rule_(std::move(rule)), file_(std::move(file)), is_bytes_(is_bytes), visit_(std::move(visit)), longest_(longest) {
  margin_ = U"\n";
  if (rule_.kind == ItemRule::separator) {
    const std::u32string given = characters_of(rule_.argument, is_bytes_);
    const std::u32string delimiter = is_bytes_ ? given : with_line_feeds(given);
    head_ = delimiter.substr(0, delimiter.find(U'\n', 1));
    tail_ = delimiter.substr(head_.size());
    margin_.assign(std::ranges::count(delimiter, U'\n'), U'\n');
    pending_ = margin_;
  } else if (rule_.kind == ItemRule::exactly) {
    head_ = characters_of(rule_.argument, is_bytes_);
    if (head_.starts_with(U'\n')) pending_ = margin_;
  } else if (rule_.kind != ItemRule::files) {
    head_ = U"\n";
  }
}

void ItemSplitter::add(std::u32string_view piece) {
  pending_ += piece;
  split(head_.size() + tail_.size() * (1 + max_trailing_blanks));
  if (std::ssize(pending_) + std::ssize(paragraph_) > longest_) refuse_long_item("a passage of " + file_, longest_);
}

void ItemSplitter::finish() {
  pending_ += margin_;
  split(0);
  take(pending_);
  end_paragraph();
}

void ItemSplitter::split(size_t held_back) {
  if (head_.empty()) return;
  const size_t ready = pending_.size() - std::min(pending_.size(), held_back);
  size_t start = 0;
  for (size_t found = 0; (found = pending_.find(head_, searched_)) < ready;) {
    searched_ = found + 1;
    const size_t next = after_tail(found + head_.size());
    if (next == std::u32string::npos) continue;
    take(std::u32string_view(pending_).substr(start, found - start));
    searched_ = start = next;
  }
  searched_ = std::max(searched_, ready) - start;
  pending_.erase(0, start);
}

size_t ItemSplitter::after_tail(size_t at) const {
  // The line ends that close a separator are left to the next chunk, since they may also open the next separator.
  size_t next = at;
  for (const char32_t wanted : tail_) {
    const std::u32string_view ahead = std::u32string_view(pending_).substr(at, 1 + max_trailing_blanks);
    const size_t blanks = wanted == U'\n' ? ahead.find_first_not_of(U" \t\r") : 0;
    if (blanks >= ahead.size() || ahead[blanks] != wanted) return std::u32string::npos;
    at += blanks + 1;
    if (wanted != U'\n') next = at;
  }
  return next;
}

void ItemSplitter::take(std::u32string_view chunk) {
  ++chunks_;
  if (is_blank(chunk)) return end_paragraph();
  if (rule_.kind == ItemRule::paragraphs) {
    (paragraph_ += chunk) += U'\n';
  } else if (rule_.kind != ItemRule::jsonl) {
    visit_(without_blank_ends(chunk));
  } else if (const std::u32string item = field_of(chunk); !is_blank(item)) {
    visit_(item);
  }
}

void ItemSplitter::end_paragraph() {
  if (!paragraph_.empty()) visit_(without_blank_ends(paragraph_));
  paragraph_.clear();
}

std::u32string ItemSplitter::field_of(std::u32string_view line) const try {
  return characters_of(json_string(json_object(bytes_of(line, is_bytes_)), rule_.argument), is_bytes_);
} catch (const Error& error) {
  fail("{}: line {} {}", file_, chunks_, error.what());
}

std::u32string characters_of(std::string_view bytes, bool is_bytes) {
  if (!is_bytes) return from_utf8(bytes);
  std::u32string characters;
  for (const unsigned char byte : bytes) characters += byte;
  return characters;
}

std::string bytes_of(std::u32string_view characters, bool is_bytes) {
  return is_bytes ? std::string(characters.begin(), characters.end()) : to_utf8(characters);
}

std::string on_one_line(std::string_view text, bool tabs) {
  std::string line;
  for (const char& byte : text)
    line += byte == '\n' ? "\\n" : byte == '\t' && tabs ? "\\t" : std::string_view(&byte, 1);
  return line;
}

std::vector<std::u32string_view> fields_of(std::u32string_view item) {
  std::vector<std::u32string_view> fields;
  for (size_t end = 0; (end = item.find(field_end)) != std::u32string_view::npos; item.remove_prefix(end + 1))
    fields.push_back(item.substr(0, end));
  fields.push_back(item);
  return fields;
}

int64_t item_hash(std::string_view bytes) {
  Hash hash;
  hash.add_bytes(bytes);
  return static_cast<int64_t>(scrambled(hash.value));
}

}  // namespace flashgrad::gpt::detail
