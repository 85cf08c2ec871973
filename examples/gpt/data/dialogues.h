// Pairs and chats: items in which only the answers count in the loss. The other targets are `Batch::padding`, so pairs,
// chats and every model share one loss. A pair is a dialogue of one turn.
#pragma once

#include <filesystem>

#include "answered.h"
#include "chat.h"
#include "items.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {

/// As read from a file, it has at least one reply to learn.
using Dialogue = std::vector<Message>;

Dialogue pair_of(std::string input, std::string answer);
/// From an item of a Text that was read by this rule.
Dialogue dialogue_of(std::u32string_view item, const ItemRule& rule, bool is_bytes);
std::span<const Message> before_last_reply(const Dialogue& dialogue);
/// That reply as the truth, and the message before it as the input.
Answered last_turn(const Dialogue& dialogue);

/// The rows that lack an input or an answer.
struct LeftOutRows {
  int64_t rows = 0;
  int64_t first_line = 0;
};

/// Hands a file's characters to the visitor in pieces, from the start at each call, until that returns false.
using CharacterReader = std::function<void(const std::function<bool(std::u32string_view)>&)>;

/// Visits the items of one file of JSON Lines, or of a table. The fields of one are a pair's input and answer, or the
/// contents before a chat's last reply and then its whole line.
LeftOutRows read_dialogues(const CharacterReader& read, const std::filesystem::path& file, const ItemRule& rule,
                           bool is_bytes, const ItemSplitter::Visitor& visit);

/// Tokenises a dialogue, in the same way for training and for answering. A chat follows its model's template. A pair
/// is: any start token, the input, a separator, the answer, and the end token. The separator is the end token if that
/// also starts items, as in a model trained from scratch, and otherwise "\nAnswer:\n".
class DialogueEncoder {
 public:
  /// Throws if the tokenizer has no template for a chat, or no end token for a pair.
  DialogueEncoder(const Tokenizer& tokenizer, const ItemRule& rule, const EncodeOptions& options = {});

  /// If it `asks_for_reply`, the messages lack the last answer, and the ids end where that would begin.
  ChatTemplate::Encoded encode(std::span<const Message> messages, bool asks_for_reply);
  bool ends_reply(int64_t id) const;

 private:
  Tokenizer tokenizer_;
  TokenEncoder encoder_;
  std::optional<ChatTemplate> template_;
};

Tokens encode_dialogues(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options);

/// Throws, naming the longest, unless the context holds each of the text's `items` whole.
void check_dialogues_fit(const Text& text, const Tokens& items, int64_t context);

}  // namespace flashgrad::gpt::detail
