// From a conversation to its ids.
#include "chat.h"

#include <algorithm>
#include <set>
#include <utility>

#include "../util/strings.h"
#include "bpe.h"

namespace flashgrad::gpt::detail {
namespace {

/// As Python's str.strip does, which is Jinja's `trim`.
std::string stripped_as_in_python(std::string_view text) {
  constexpr std::u32string_view spaces =
      U"\t\n\v\f\r\x1C\x1D\x1E\x1F \x85\u00A0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200A"
      U"\u2028\u2029\u202F\u205F\u3000";
  std::u32string characters = from_utf8(text);
  characters.erase(characters.find_last_not_of(spaces) + 1);
  return to_utf8(characters.erase(0, characters.find_first_not_of(spaces)));
}

std::string_view after_line_ends(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of('\n'), text.size()));
}

/// All of `text`, if it has no `mark`.
std::string_view after_last(std::string_view text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at == text.npos ? text : text.substr(at + mark.size());
}

/// The user's last message that is not a tool's result, or else the last of all.
size_t last_question(std::span<const Message> messages) {
  const auto found = std::find_if(messages.rbegin(), messages.rend(), [](const Message& message) {
    return message.role == "user" &&
           !(message.content.starts_with("<tool_response>") && message.content.ends_with("</tool_response>"));
  });
  return (found == messages.rend() ? messages.size() : messages.rend() - found) - 1;
}

/// Qwen 3 keeps the reasoning only of replies to the last question, and ends on a block even if that is empty.
std::string with_think_block(const Message& reply, bool answers_last_question, bool is_last) {
  std::string_view answer = reply.content;
  std::string_view reasoning;
  if (reply.reasoning) {
    reasoning = *reply.reasoning;
  } else if (const size_t end = answer.find("</think>"); end != answer.npos) {
    reasoning = after_line_ends(after_last(answer.substr(0, end), "<think>"));
    answer = after_line_ends(after_last(answer, "</think>"));
  }
  if (!answers_last_question || (!is_last && reasoning.empty())) return std::string(answer);
  reasoning = after_line_ends(reasoning.substr(0, reasoning.find_last_not_of('\n') + 1));
  return fmt::format("<think>\n{}\n</think>\n\n{}", reasoning, after_line_ends(answer));
}

void add_chat_token(ChatTemplate::Encoded& encoded, int64_t id, bool is_learned = false) {
  encoded.ids.push_back(id);
  encoded.learned.push_back(is_learned);
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, ChatLayout layout) : layout_(std::move(layout)) {
  BpeVocabulary bpe = tokenizer.bpe_vocabulary() != nullptr ? *tokenizer.bpe_vocabulary() : BpeVocabulary();
  std::set<std::string> reserved;
  const auto reserve = [&](std::string_view token) {
    const int64_t id = std::ranges::find(bpe.tokens, token) - bpe.tokens.begin();
    if (id == std::ssize(bpe.tokens) || std::ranges::count(bpe.added, token) == 0)
      fail("the chat template needs the token {:.100}, which the model's tokenizer does not have whole", token);
    reserved.emplace(token);
    return id;
  };
  role_start_ = reserve(layout_.markers.role_start);
  if (!layout_.markers.role_end.empty()) role_end_ = reserve(layout_.markers.role_end);
  turn_end_ = reserve(layout_.markers.turn_end);
  if (!layout_.first_token.empty()) first_ = reserve(layout_.first_token);
  for (int64_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.is_end(id)) reserved.insert(bpe.tokens[id]);
  }
  for (std::vector<std::string>* tokens : {&bpe.added, &bpe.added_first})
    std::erase_if(*tokens, [&](const std::string& token) { return reserved.contains(token); });
  bpe.files.clear();
  text_encoder_ = std::make_shared<const BpeEncoder>(std::move(bpe));
}

ChatTemplate::Encoded ChatTemplate::encode(std::span<const Message> messages, bool asks_for_reply) const {
  Encoded encoded;
  if (first_) add_chat_token(encoded, *first_);
  if (layout_.default_system && (messages.empty() || messages[0].role != "system")) {
    open_turn(encoded, "system", layout_.system_start + *layout_.default_system, false);
    close_turn(encoded, false);
  }
  const size_t question = last_question(messages);
  for (size_t i = 0; i < messages.size(); ++i) {
    const Message& message = messages[i];
    std::string content = layout_.trims ? stripped_as_in_python(message.content) : message.content;
    if (layout_.thinks && message.role == "assistant")
      content = with_think_block(message, i > question, i + 1 == messages.size());
    if (i == 0 && message.role == "system") content.insert(0, layout_.system_start);
    open_turn(encoded, message.role, content, message.is_learned());
    close_turn(encoded, message.is_learned());
  }
  if (asks_for_reply) open_turn(encoded, "assistant", layout_.reply_start, false);
  return encoded;
}

void ChatTemplate::open_turn(Encoded& encoded, std::string_view role, std::string_view content, bool is_learned) const {
  add_chat_token(encoded, role_start_);
  std::string header(role);
  if (role_end_) {
    add_text(encoded, std::exchange(header, {}));
    add_chat_token(encoded, *role_end_);
  }
  header += layout_.markers.gap;
  // One token may span the header's end and the content's start, so they are encoded together.
  add_text(encoded, is_learned ? header : header.append(content), is_learned ? content : "");
}

void ChatTemplate::close_turn(Encoded& encoded, bool is_learned) const {
  add_chat_token(encoded, turn_end_, is_learned);
  add_text(encoded, std::string(layout_.markers.after_turn));
}

void ChatTemplate::add_text(Encoded& encoded, const std::string& given_text, std::string_view learned_text) const {
  std::vector<int32_t> ids;
  BpeEncoder::Stream(*text_encoder_).add(given_text + std::string(learned_text), true, ids);
  const size_t given_bytes = given_text.size() + (text_encoder_->vocabulary().prefix_space ? 1 : 0);
  size_t bytes = 0;
  for (const int32_t id : ids) {
    bytes += text_encoder_->tokens()[id].size();
    add_chat_token(encoded, id, !learned_text.empty() && bytes > given_bytes);
  }
}

}  // namespace flashgrad::gpt::detail
