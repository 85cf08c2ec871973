#include "items.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include "hash.h"
#include "json.h"
#include "utf8.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr std::u32string_view white_space = U" \t\n\v\f\r";

bool is_blank(std::u32string_view text) { return text.find_first_not_of(white_space) == std::u32string_view::npos; }

/// From the first line that is not blank to the last character that shows.
std::u32string_view without_blank_ends(std::u32string_view text) {
  text = text.substr(0, text.find_last_not_of(white_space) + 1);
  return text.substr(text.rfind(U'\n', text.find_first_not_of(white_space)) + 1);
}

}  // namespace

ItemRule::ItemRule(std::string_view text) {
  const std::pair<std::string_view, Kind> names[] = {
      {"none", none},   {"lines", lines},          {"paragraphs", paragraphs},
      {"files", files}, {"separator:", separator}, {"jsonl:", jsonl}};
  for (const auto& [name, named] : names) {
    if (name.ends_with(':') ? !text.starts_with(name) || text == name : text != name) continue;
    kind = named;
    argument = text.substr(name.size());
    if (repair_utf8(argument) != argument) throw Error("--items must be UTF-8");
    return;
  }
  throw Error(fmt::format("--items must be one of {}, not \"{}\"", item_choices, text));
}

ItemSplitter::ItemSplitter(ItemRule rule, std::string file, bool is_bytes, Visitor visit)
    : rule_(std::move(rule)), file_(std::move(file)), is_bytes_(is_bytes), visit_(std::move(visit)) {
  if (rule_.kind == ItemRule::files) return;
  delimiter_ = rule_.kind == ItemRule::separator ? characters_of(rule_.argument) : U"\n";
  // With a line end before the file and after it, a separator that is a whole line is also found first and last.
  if (rule_.kind == ItemRule::separator && delimiter_.starts_with(U'\n')) pending_ = U"\n";
}

void ItemSplitter::add(std::u32string_view piece) {
  size_t searched = pending_.size() - std::min(pending_.size(), delimiter_.size());
  pending_ += piece;
  if (delimiter_.empty()) return;
  size_t start = 0;
  for (size_t found = 0; (found = pending_.find(delimiter_, searched)) != std::u32string::npos;) {
    take(std::u32string_view(pending_).substr(start, found - start));
    searched = start = found + delimiter_.size();
  }
  pending_.erase(0, start);
}

void ItemSplitter::finish() {
  add(U"\n");
  take(pending_);
  end_paragraph();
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

std::u32string ItemSplitter::field_of(std::u32string_view line) const {
  const auto refusal = [&](const std::string& reason) {
    return Error(fmt::format("{}: line {} {}", file_, chunks_, reason));
  };
  nlohmann::json json;
  try {
    json = parse_json(bytes_of(line, is_bytes_));
  } catch (const nlohmann::json::parse_error& error) {
    throw refusal(fmt::format("is not JSON, from its byte {} on. Each line must be one whole object", error.byte));
  } catch (const std::exception& error) {
    throw refusal(fmt::format("is refused: {:.200}", error.what()));
  }
  if (!json.is_object()) throw refusal(fmt::format("is a JSON {}, not an object", json.type_name()));
  const auto field = json.find(rule_.argument);
  if (field == json.end()) {
    std::string names;
    for (const auto& [name, value] : json.items())
      names += fmt::format("{}\"{}\"", names.empty() ? "; it has " : ", ", name);
    throw refusal(fmt::format("lacks the field \"{}\"{}", rule_.argument, repair_utf8(names.substr(0, 200))));
  }
  if (!field->is_string())
    throw refusal(fmt::format("has a JSON {} in \"{}\", not a string", field->type_name(), rule_.argument));
  return characters_of(field->get_ref<const std::string&>());
}

std::u32string ItemSplitter::characters_of(std::string_view bytes) const {
  if (!is_bytes_) return from_utf8(bytes);
  std::u32string characters;
  for (const unsigned char byte : bytes) characters += byte;
  return characters;
}

std::string bytes_of(std::u32string_view characters, bool is_bytes) {
  return is_bytes ? std::string(characters.begin(), characters.end()) : to_utf8(characters);
}

int64_t item_hash(std::string_view bytes) {
  Hash hash;
  for (const unsigned char byte : bytes) hash.add(byte);
  return static_cast<int64_t>(scrambled(hash.value));
}

}  // namespace flashgrad::gpt::detail
