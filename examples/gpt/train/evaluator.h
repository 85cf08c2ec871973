// A model's loss on some tokens, cut into the same sequences every time.
#pragma once

#include "../data/tokenizer.h"
#include "../data/tokens.h"
#include "../evaluation.h"

namespace flashgrad::gpt::detail {

/// A continuous text is cut into full sequences, and the remainder is dropped unless it is all there is. With blocks or
/// items, every target counts: a sequence holds part of one block, or whole items, and only an item longer than the
/// context is cut.
class Evaluator {
 public:
  struct Sum {
    double loss = 0;
    int64_t tokens = 0;
  };
  /// Gets a piece's loss, summed over its targets.
  using PieceVisitor = std::function<void(const Piece&, double loss)>;

  /// `options.context` must be set. If `packed_length` is positive, items are packed together only up to that length.
  Evaluator(Tokens tokens, const EvaluationOptions& options, int64_t packed_length = 0);

  const Tokens& tokens() const { return tokens_; }
  int64_t all_sequences() const;
  /// How many of those sequences are evaluated. They are evenly spaced.
  int64_t sequences() const {
    return options_.max_windows > 0 ? std::min(options_.max_windows, all_sequences()) : all_sequences();
  }
  /// The mean over the evaluated targets. An item's end token counts as one byte.
  double bytes_per_token(const Tokenizer& tokenizer) const;

  /// Evaluates shard `part` of `parts`. The model must be in eval mode. Items are visited in order.
  Sum measure(const LanguageModel& model, int64_t part = 0, int64_t parts = 1, const PieceVisitor& visit = {}) const;

 private:
  bool has_full_sequences() const { return tokens_.is_unbroken() && tokens_.size() > options_.context; }
  /// The pieces of the sequence that starts at `place`. It advances `place` to the next sequence.
  std::vector<Piece> take_sequence(Piece& place) const;
  /// The pieces of the `index`th evaluated sequence.
  std::vector<Piece> pieces_of(int64_t index) const;
  int64_t batch_for(const LanguageModel& model) const;

  Tokens tokens_;
  EvaluationOptions options_;
  int64_t packed_length_;
  std::vector<Piece> starts_;  ///< where each sequence starts; empty for a continuous text
};

}  // namespace flashgrad::gpt::detail
