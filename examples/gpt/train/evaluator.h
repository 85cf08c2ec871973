// A model's loss on passages, in windows that are the same each time.
#pragma once

#include "../config/settings.h"
#include "../data/tokens.h"
#include "../evaluation.h"

namespace flashgrad::gpt::detail {

/// An unbroken text has its full windows alone, unless it fills none. Otherwise every target counts: a window holds
/// part of one block, or whole items, and only an item that is longer than the context is cut.
class Validation {
 public:
  struct Sum {
    double loss = 0;
    int64_t tokens = 0;
  };
  /// Gets a piece's loss, summed over its targets.
  using PieceVisitor = std::function<void(const Piece&, double loss)>;

  /// Several items share a window only up to `packed_length` tokens, if that is positive.
  Validation(Passages passages, int64_t context, Device device, int64_t packed_length = 0);

  const Passages& passages() const { return passages_; }
  int64_t windows() const;
  /// How many of them a run with these settings takes.
  int64_t windows_for(const Settings& settings) const;

  /// Of the targets in the windows that `measure` takes. An item's end counts as one byte.
  double bytes_per_token(const Tokenizer& tokenizer, int64_t max_windows = 0) const;

  /// The model must be in eval mode. Items are visited in their order.
  Sum measure(const LanguageModel& model, EvaluationOptions options = {}, const PieceVisitor& visit = {}) const;

 private:
  struct Place {
    int64_t passage = 0;
    int64_t from = 0;
  };

  /// The pieces of the window that starts at `place`, which it moves to the next one.
  std::vector<Piece> take_window(Place& place) const;

  Passages passages_;
  int64_t context_;
  int64_t packed_length_;
  Tensor full_windows_;  ///< the unbroken text, on the device
  std::vector<Place> starts_;
};

/// Which of `available` windows an evaluation takes, and how many in one pass.
struct WindowShare {
  WindowShare(const LanguageModel& model, int64_t available, const EvaluationOptions& options);

  int64_t count;  ///< over all parts
  int64_t first;
  int64_t end;
  int64_t batch;
};

/// What `validation_windows` gives where the text has that many.
int64_t most_validation_windows(const Settings& settings);

}  // namespace flashgrad::gpt::detail
