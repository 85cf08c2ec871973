// What lies under every way of sampling: prompts that are continued side by side, and whole items.
#pragma once

#include <functional>
#include <vector>

#include "../sampler.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {

/// Turns tokens' bytes into text, and holds back what may yet become a character or a stop string.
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

/// At least one id, with the tokenizer's start of a text.
std::vector<int64_t> prompt_ids(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt);

struct RowsToGenerate {
  std::vector<std::vector<int64_t>> prompts;  ///< one for each row; rows of like lengths waste the least work
  std::vector<uint64_t> seeds;                ///< likewise
  std::optional<int64_t> never_first{};       ///< for prompts of one length
  std::vector<float> first_logits{};          ///< what the first token is drawn from, if the prompts are empty
};

/// How many rows of this length keep the cache and the logits within some hundred megabytes. At least one.
int64_t rows_at_once(const ModelConfig& config, int64_t length);

/// Gets each new token, and returns whether that row goes on.
using RowSink = std::function<bool(size_t row, int64_t id)>;

/// The one sampler. It keeps its cache between calls, so a single prompt that starts with the last one and its
/// continuation, as a conversation's next turn does, is read only from where it is new.
class RowSampler {
 public:
  explicit RowSampler(const LanguageModel& model) : model_(model) {}

  /// The options' seed and stops are not used.
  void generate(RowsToGenerate request, const SampleOptions& options, const RowSink& sink);

 private:
  /// Sets the cache's length to what serves these prompts.
  void keep_cached_start_of(const std::vector<std::vector<int64_t>>& prompts, const SampleOptions& options);

  const LanguageModel& model_;
  KvCache cache_;
  std::vector<int64_t> cached_;  ///< its tokens, if it has one row
};

struct SampledItem {
  std::string text;          ///< with the prompt
  bool whole = true;         ///< false if the limit on tokens cut it, or an interruption
  int64_t hash = 0;          ///< the `item_hash` of the text as its tokens spell it
  size_t counted_bytes = 0;  ///< of its start that came from `first_tokens`, and not from the model
};

/// An endless list that the seed decides. An item's draws depend on its place in the list, not on how many are taken.
class ItemSampler {
 public:
  /// `first_tokens` counts how items begin, for a model that has no start token to predict that from.
  ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt, SampleOptions options,
              const Tensor& first_tokens = {});

  /// One batch of at most `count` items. Once `interrupted` returns true, they are cut where they stand.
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

/// Puts items one a line or, from the first batch in which one has a line end, with a line `---` between them.
class ItemJoiner {
 public:
  std::string join(std::span<const SampledItem> items);

 private:
  bool has_begun_ = false;
  bool has_lines_ = false;
};

/// Whether it is one of the items whose sorted `item_hash`es these are.
bool is_among(const SampledItem& item, const Tensor& hashes);

}  // namespace flashgrad::gpt::detail
