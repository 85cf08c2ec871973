// The internals of sampling: batched generation, streaming text, and sampling whole items.
#pragma once

#include <functional>
#include <vector>

#include "../sampler.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {

/// Turns tokens' bytes into text. It holds back an incomplete UTF-8 character, and a possible start of a stop string.
class TextStream {
 public:
  /// Gets each new piece, and returns whether to go on.
  using Sink = std::function<bool(std::string_view)>;

  TextStream(bool raw_bytes, const std::vector<std::string>& stops, Sink sink)
      : raw_bytes_(raw_bytes), stops_(stops), sink_(std::move(sink)) {}

  /// Returns whether to go on.
  bool add(std::string_view bytes) {
    unfinished_ += bytes;
    take(unfinished_.size() - (raw_bytes_ ? 0 : unfinished_utf8(unfinished_)));
    send_up_to(ended_ ? text_.size() : start_of_possible_stop());
    return !ended_;
  }

  std::string finish() {
    if (!ended_) {
      take(unfinished_.size());
      send_up_to(text_.size());
    }
    return text_.substr(0, sent_);
  }

 private:
  /// Moves bytes to the text, and cuts that at the first stop string.
  void take(size_t count) {
    const std::string bytes = unfinished_.substr(0, count);
    unfinished_.erase(0, count);
    text_ += raw_bytes_ ? bytes : repair_utf8(bytes);
    size_t end = text_.size();
    for (const std::string& stop : stops_) end = std::min(end, text_.find(stop, sent_));
    ended_ = end < text_.size();
    text_.resize(end);
  }

  size_t start_of_possible_stop() const {
    for (size_t start = sent_; start < text_.size(); ++start) {
      const std::string_view tail = std::string_view(text_).substr(start);
      for (const std::string& stop : stops_) {
        if (stop.starts_with(tail)) return start;
      }
    }
    return text_.size();
  }

  void send_up_to(size_t end) {
    if (end > sent_ && sink_ && !sink_(std::string_view(text_).substr(sent_, end - sent_))) ended_ = true;
    sent_ = end;
  }

  bool raw_bytes_;
  const std::vector<std::string>& stops_;
  Sink sink_;
  std::string unfinished_;
  std::string text_;
  size_t sent_ = 0;
  bool ended_ = false;
};

/// The prompt's ids, with any start token that the tokenizer needs. Never empty.
std::vector<int64_t> prompt_ids(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt);

struct RowsToGenerate {
  std::vector<std::vector<int64_t>> prompts;  ///< one for each row; rows of like lengths waste the least work
  std::vector<uint64_t> seeds;                ///< one for each row
  std::optional<int64_t> never_first{};       ///< a token banned as the first; needs prompts of equal length
  std::vector<float> first_logits{};          ///< what the first token is drawn from, if the prompts are empty
};

/// A batch size that keeps the KV cache and the logits within a few hundred megabytes. At least 1.
int64_t generation_batch(const ModelConfig& config, int64_t length);

/// Gets each new token, and returns whether that row goes on.
using RowSink = std::function<bool(size_t row, int64_t id)>;

/// The sampler behind all generation. It keeps its KV cache between calls, so a single prompt that extends the last
/// call's text, as a chat's next turn does, needs a prefill of only its new tokens.
class RowSampler {
 public:
  explicit RowSampler(const LanguageModel& model) : model_(model) {}

  /// The options' seed and stops are not used.
  void generate(RowsToGenerate request, const SampleOptions& options, const RowSink& sink);

 private:
  /// Rewinds the cache to the prefix that it shares with the prompt.
  void keep_cached_start_of(const std::vector<std::vector<int64_t>>& prompts, const SampleOptions& options);

  const LanguageModel& model_;
  KvCache cache_;
  std::vector<int64_t> cached_;  ///< the tokens in the cache, if it has one row
};

struct SampledItem {
  std::string text;          ///< with the prompt
  bool whole = true;         ///< false if the token limit or an interruption cut it short
  int64_t hash = 0;          ///< the `item_hash` of the text as its tokens spell it
  size_t counted_bytes = 0;  ///< the length of the prefix drawn from `first_tokens`, not from the model
};

/// Samples an endless list of items. An item depends on the seed and its index, and not on the batch size.
class ItemSampler {
 public:
  /// `first_tokens` counts the training items' first tokens. A model with no start token samples its first from that.
  ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt, SampleOptions options,
              const Tensor& first_tokens = {});

  /// One batch of at most `count` items. Once `interrupted` returns true, they are cut short.
  std::vector<SampledItem> next(int64_t count, const std::function<bool()>& interrupted = {});

 private:
  const LanguageModel& model_;
  const Tokenizer& tokenizer_;
  std::string prompt_;
  std::vector<int64_t> prompt_ids_;
  std::vector<float> first_logits_;
  SampleOptions options_;
  uint64_t drawn_ = 0;
};

/// Prints one item per line. From the first batch with a multi-line item on, it separates them by a line `---`.
class ItemJoiner {
 public:
  std::string join(std::span<const SampledItem> items);

 private:
  bool has_begun_ = false;
  bool has_lines_ = false;
};

/// Whether the item is in `hashes`, a sorted tensor of `item_hash`es.
bool is_among(const SampledItem& item, const Tensor& hashes);

}  // namespace flashgrad::gpt::detail
