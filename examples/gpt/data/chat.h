// Conversations: reading them from JSON Lines, and laying them out as the model's chat template does.
#pragma once

#include "tokenizer.h"

namespace flashgrad::gpt::detail {

struct Message {
  std::string role;  ///< "system", "user" or "assistant"
  std::string content;
  std::optional<std::string> reasoning{};  ///< `reasoning_content`, which only Qwen 3's template writes
  bool is_context = false;                 ///< an assistant's turn that is not to be learned

  bool is_learned() const { return role == "assistant" && !is_context; }
};

/// The `messages` of one line of JSON Lines, with at least one turn to learn. An error's message is a predicate, such
/// as "is not JSON", and the caller prefixes the file and the line.
std::vector<Message> read_messages(std::string_view json_line);

/// The delimiters of a message. A turn is `role_start`, the role, `role_end`, `gap`, the content, `turn_end` and
/// `after_turn`.
struct ChatMarkers {
  std::string_view role_start;  ///< a token
  std::string_view role_end;    ///< a token, or empty
  std::string_view gap;
  std::string_view turn_end;  ///< a token
  std::string_view after_turn;
};
inline constexpr ChatMarkers chatml_markers = {"<|im_start|>", "", "\n", "<|im_end|>", "\n"};
inline constexpr ChatMarkers llama3_markers = {"<|start_header_id|>", "<|end_header_id|>", "\n\n", "<|eot_id|>", ""};

/// Everything that a known template does to a conversation without tools.
struct ChatLayout {
  ChatMarkers markers = chatml_markers;
  std::string first_token{};                    ///< before the conversation; may be empty
  std::optional<std::string> default_system{};  ///< for a conversation that starts with no system message
  std::string system_start{};                   ///< what that first system message starts with
  bool trims = false;                           ///< contents lose the white space at their ends
  bool thinks = false;                          ///< as in Qwen 3, only the latest replies have a <think> block
  std::string reply_start{};                    ///< the end of the generation prompt, such as "<think>\n"
};

/// The date that Llama 3.2's template writes where it has no clock. Training uses it, so that a run repeats.
inline constexpr std::string_view fixed_chat_date = "26 Jul 2024";

/// Whether the files that the tokenizer came with have a chat template, known or not.
bool has_chat_template(const Tokenizer& tokenizer);
/// Throws if there is no template, or one that is not known, which it names.
ChatLayout chat_layout(const Tokenizer& tokenizer, std::string_view date = fixed_chat_date);

/// It never changes, is cheap to copy, and may be shared among threads.
class ChatTemplate {
 public:
  explicit ChatTemplate(const Tokenizer& tokenizer) : ChatTemplate(tokenizer, chat_layout(tokenizer)) {}
  /// Throws unless the tokenizer is a BPE whose added tokens include the layout's.
  ChatTemplate(const Tokenizer& tokenizer, ChatLayout layout);

  struct Encoded {
    std::vector<int64_t> ids;
    std::vector<bool> learned;  ///< the loss mask: an assistant's content, and its end of turn
  };

  /// The same ids as transformers' apply_chat_template, with one exception: inside a message, the names of the
  /// template's special tokens and of end tokens are plain text, so that a message cannot forge a turn.
  Encoded encode(std::span<const Message> messages, bool asks_for_reply) const;

  /// The token that ends a turn. It need not be one of the tokenizer's end tokens.
  int64_t end_of_turn() const { return turn_end_; }

 private:
  /// Appends a turn up to the end of its content.
  void open_turn(Encoded& encoded, std::string_view role, std::string_view content, bool is_learned) const;
  void close_turn(Encoded& encoded, bool is_learned) const;
  /// A token is learned if it holds any of `learned_text`.
  void add_text(Encoded& encoded, const std::string& given_text, std::string_view learned_text = {}) const;

  ChatLayout layout_;
  std::shared_ptr<const BpeEncoder> text_encoder_;  ///< encodes special tokens' names as plain text
  std::optional<int64_t> first_;
  int64_t role_start_ = 0;
  std::optional<int64_t> role_end_;
  int64_t turn_end_ = 0;
};

}  // namespace flashgrad::gpt::detail
