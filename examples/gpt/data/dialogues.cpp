#include "dialogues.h"

#include <flashgrad/ops/creation.h>

#include <algorithm>

#include "../util/strings.h"
#include "json_lines.h"
#include "table.h"

namespace flashgrad::gpt::detail {
namespace {

/// Separates input and answer for a pretrained model. Its end token would not do: it has learned to ignore what
/// precedes that.
constexpr const char* answer_cue = "\nAnswer:\n";
constexpr const char* blank_bytes = " \t\n\v\f\r";

/// JSON Lines if the name ends in .jsonl, .ndjson or .json, or if the file starts with "{" and is not .csv or .tsv.
bool holds_json(const TextReader& read, const std::filesystem::path& file) {
  const std::string extension = lowercased(file.extension());
  if (extension == ".csv" || extension == ".tsv") return false;
  bool is_json = extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
  read([&](std::string_view piece) {
    const size_t first = piece.find_first_not_of(blank_bytes);
    if (first == std::string_view::npos) return true;
    is_json = is_json || piece[first] == '{';
    return false;
  });
  return is_json;
}

/// An Error from `visit` gets the file and the line as a prefix.
void for_each_line(const CharacterReader& read, const std::string& file, bool is_bytes,
                   const std::function<void(int64_t number, const std::string& line)>& visit) {
  ItemSplitter lines(ItemRule("lines"), file, is_bytes, [&](std::u32string_view line) {
    explaining(fmt::format("{}: line {} ", file, lines.line()), [&] { visit(lines.line(), bytes_of(line, is_bytes)); });
  });
  read([&](std::u32string_view piece) {
    lines.add(piece);
    return true;
  });
  lines.finish();
}

std::u32string item_of_chat(const std::string& line, bool is_bytes) {
  const Dialogue chat = read_messages(line);
  std::u32string item;
  for (const Message& message : before_last_reply(chat)) item += characters_of(message.content, is_bytes) + field_end;
  return item + characters_of(line, is_bytes);
}

}  // namespace

Dialogue pair_of(std::string input, std::string answer) {
  return {{"user", std::move(input)}, {"assistant", std::move(answer)}};
}

Dialogue dialogue_of(std::u32string_view item, const ItemRule& rule, bool is_bytes) {
  const std::vector<std::u32string_view> fields = fields_of(item);
  if (rule.kind == ItemRule::pairs) return pair_of(bytes_of(fields[0], is_bytes), bytes_of(fields[1], is_bytes));
  return read_messages(bytes_of(fields.back(), is_bytes));
}

std::span<const Message> before_last_reply(const Dialogue& dialogue) {
  return {dialogue.begin(), std::ranges::find_if(dialogue.rbegin(), dialogue.rend(), &Message::is_learned).base() - 1};
}

Answered last_turn(const Dialogue& dialogue) {
  const std::span<const Message> before = before_last_reply(dialogue);
  return {.input = before.empty() ? "" : before.back().content, .truth = dialogue[before.size()].content};
}

LeftOutRows read_dialogues(const CharacterReader& read, const std::filesystem::path& file, const ItemRule& rule,
                           bool is_bytes, const ItemSplitter::Visitor& visit) {
  LeftOutRows left_out;
  if (rule.kind == ItemRule::chat) {
    for_each_line(read, file, is_bytes,
                  [&](int64_t /*number*/, const std::string& line) { visit(item_of_chat(line, is_bytes)); });
    return left_out;
  }

  const auto take = [&](int64_t line, const TwoCells& cells) {
    const auto is_empty = [](const std::string& cell) {
      return cell.find_first_not_of(blank_bytes) == std::string::npos;
    };
    // Normalise to NFC, so that exact match does not depend on how accents were stored.
    const auto field = [&](const std::string& cell) { return characters_of(is_bytes ? cell : in_nfc(cell), is_bytes); };
    if (std::ranges::none_of(cells, is_empty)) return visit(field(cells[0]) + field_end + field(cells[1]));
    if (left_out.rows++ == 0) left_out.first_line = line;
  };
  const TextReader read_bytes = [&](const auto& take_bytes) {
    read([&](std::u32string_view piece) { return take_bytes(bytes_of(piece, is_bytes)); });
  };
  const TwoCells names = rule.columns();
  if (holds_json(read_bytes, file)) {
    for_each_line(read, file, is_bytes,
                  [&](int64_t number, const std::string& line) { take(number, json_cells(line, names)); });
  } else {
    read_table(read_bytes, file, names, take);
  }
  return left_out;
}

DialogueEncoder::DialogueEncoder(const Tokenizer& tokenizer, const ItemRule& rule, const EncodeOptions& options)
    : tokenizer_(tokenizer.for_items()), encoder_(tokenizer_, tokenizer.reads_bytes(), options) {
  if (rule.kind == ItemRule::chat) template_.emplace(tokenizer);
  if (!tokenizer.end_of_text())
    throw Error("this model has no token that ends an answer; train it on pairs first, with --init-from");
}

ChatTemplate::Encoded DialogueEncoder::encode(std::span<const Message> messages, bool asks_for_reply) {
  if (template_) return template_->encode(messages, asks_for_reply);
  std::vector<int64_t> ids;
  const auto add = [&](const std::string& text) {
    std::ranges::copy(encoder_.ids_of(characters_of(text, tokenizer_.reads_bytes()), true), std::back_inserter(ids));
  };
  const std::optional<int64_t> start = tokenizer_.start_of_text();
  const int64_t end = tokenizer_.end_of_text().value_or(0);
  if (start) ids.push_back(*start);
  // If the end token also starts items, as in a model trained from scratch, it is the separator too. No input can
  // contain it.
  add(start == end ? messages[0].content : messages[0].content + answer_cue);
  if (start == end) ids.push_back(end);
  std::vector<bool> learned(ids.size(), false);
  if (!asks_for_reply) {
    // The answer is tokenised separately, as the model will generate it, so that no token spans the separator.
    add(messages[1].content);
    ids.push_back(end);
    learned.resize(ids.size(), true);
  }
  return {std::move(ids), std::move(learned)};
}

bool DialogueEncoder::ends_reply(int64_t id) const {
  return tokenizer_.is_end(id) || (template_ && id == template_->end_of_turn());
}

Tokens encode_dialogues(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options) {
  const ItemRule rule(text.items());
  DialogueEncoder encoder(tokenizer, rule, options);
  check_seen(tokenizer, text, options);
  std::vector<int32_t> ids;
  std::vector<bool> learned;
  std::vector<int64_t> bounds = {0};
  text.for_each_piece([&](std::u32string_view item) {
    const ChatTemplate::Encoded own = encoder.encode(dialogue_of(item, rule, text.is_bytes()), false);
    for (const int64_t id : own.ids) ids.push_back(static_cast<int32_t>(id));
    learned.insert(learned.end(), own.learned.begin(), own.learned.end());
    bounds.push_back(std::ssize(ids));
  });
  return Tokens(tensor(ids, {-1}, {.dtype = int32}), std::move(bounds)).as_dialogues(std::move(learned));
}

void check_dialogues_fit(const Text& text, const Tokens& items, int64_t context) {
  constexpr size_t quoted_characters = 40;
  int64_t too_long = 0;
  int64_t longest = 0;
  for (int64_t i = 0; i < items.parts(); ++i) {
    if (items.targets(i) > context) ++too_long;
    if (items.targets(i) > items.targets(longest)) longest = i;
  }
  if (too_long == 0) return;
  const ItemRule rule(text.items());
  std::string input;
  int64_t place = 0;
  text.for_each_piece([&](std::u32string_view item) {
    if (place++ == longest) input = last_turn(dialogue_of(item, rule, text.is_bytes())).input;
  });
  const std::string start = on_one_line(to_utf8(from_utf8(input).substr(0, quoted_characters)));
  fail(
      "{0} {1}(s) of {2} are longer than the context of {3} tokens, and a {1} is never cut. The longest, number {4}, "
      "needs {5}, and its input begins with \"{6}\". Take such {1}s out, or train with --context {5}",
      with_commas(too_long), rule.kind == ItemRule::chat ? "chat" : "pair", text.name(), context, longest + 1,
      items.targets(longest), start);
}

}  // namespace flashgrad::gpt::detail
