// A model's loss on some tokens, in windows that are the same each time.
#pragma once

#include "../data/tokenizer.h"
#include "../data/tokens.h"
#include "../evaluation.h"

namespace flashgrad::gpt::detail {

/// An unbroken text has its full windows alone, unless it fills none. Otherwise every target that is learned
/// counts: a window holds part of one block, or whole items, and only an item that is longer than the context is cut.
class Evaluator {
 public:
  struct Sum {
    double loss = 0;
    int64_t tokens = 0;
  };
  /// Gets a piece's loss, summed over its targets.
  using PieceVisitor = std::function<void(const Piece&, double loss)>;

  /// The options must give the context. Several items share a window only up to `packed_length` tokens, if that is
  /// positive.
  Evaluator(Tokens tokens, const EvaluationOptions& options, int64_t packed_length = 0);

  const Tokens& tokens() const { return tokens_; }
  int64_t all_windows() const;
  /// How many of them it takes, evenly spread.
  int64_t windows() const {
    return options_.max_windows > 0 ? std::min(options_.max_windows, all_windows()) : all_windows();
  }
  /// Of the targets in those. An item's end counts as one byte.
  double bytes_per_token(const Tokenizer& tokenizer) const;

  /// Over one of `parts` equal shares of the windows. The model must be in eval mode. Items are visited in their order.
  Sum measure(const LanguageModel& model, int64_t part = 0, int64_t parts = 1, const PieceVisitor& visit = {}) const;

 private:
  bool has_full_windows() const { return tokens_.is_unbroken() && tokens_.size() > options_.context; }
  /// The pieces of the window that starts at `place`, which it moves to the next one.
  std::vector<Piece> take_window(Piece& place) const;
  /// Of the `index`th among `windows()`.
  std::vector<Piece> pieces_of(int64_t index) const;
  int64_t batch_for(const LanguageModel& model) const;

  Tokens tokens_;
  EvaluationOptions options_;
  int64_t packed_length_;
  std::vector<Piece> starts_;  ///< unless it has full windows
};

}  // namespace flashgrad::gpt::detail
