// Answers from a model trained on pairs or chats: one reply, or exact-match accuracy over many.
#pragma once

#include "../data/answered.h"
#include "../data/dialogues.h"
#include "generation.h"

namespace flashgrad::gpt::detail {

struct Grades {
  size_t most_examples = shown_answers;
  int64_t answered = 0;
  int64_t right = 0;
  std::vector<Answered> wrong_examples{};
  std::vector<Answered> right_examples{};

  /// At most `most_examples`, the wrong ones first.
  std::vector<Answered> examples() const;
};

/// The model must be in eval mode, and outlive this, as must the tokenizer.
class Answerer {
 public:
  Answerer(const LanguageModel& model, const Tokenizer& tokenizer, const ItemRule& rule,
           const EncodeOptions& options = {});

  /// What a user has typed, as a pair's input or a chat's first message. Throws if the model cannot read it.
  Dialogue question(const std::string& prompt) const;
  /// The reply to these messages. They are never truncated: it throws if they do not fit the context. The reply is cut
  /// when the context is full, or once `interrupted` returns true.
  SampledItem answer(std::span<const Message> messages, SampleOptions options, const TextSink& sink,
                     const std::function<bool()>& interrupted = {});

  /// Grades the greedy answers to these pairs by exact match, and adds them to the counts. If `interrupted` returns
  /// true first, it adds none and returns false, since the answers that finish early are the easier ones.
  bool grade(std::span<const Dialogue> pairs, Grades& grades, const std::function<bool()>& interrupted = {});

 private:
  struct Question {
    const Dialogue* pair;
    std::vector<int64_t> prompt;
  };

  bool grade_batch(std::span<const Question> questions, Grades& grades, const std::function<bool()>& interrupted);
  /// A token's text. The first loses the space that some tokenizers put before every text.
  std::string text_of(int64_t id, bool is_first) const;

  const LanguageModel& model_;
  const Tokenizer& tokenizer_;
  bool is_chat_;
  DialogueEncoder encoder_;
};

}  // namespace flashgrad::gpt::detail
