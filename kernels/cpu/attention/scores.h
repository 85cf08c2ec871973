// What turns a tile of dot products into scores: the causal rule, a variant, and the dropout mask. Tiles are
// transposed, with a row for each key and a column for each query, so that each lane of a register runs one query's
// softmax.
#pragma once

#include <optional>

#include "../../expr/bounds.h"
#include "../../expr/variant.h"
#include "../evaluator.h"

namespace flashgrad::detail::cpu {

inline constexpr int64_t tile_keys = 64;
inline constexpr int64_t max_tile_queries = 64;

/// Some consecutive queries of one head.
struct QueryBlock {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t first_row = 0;
  int64_t rows = 0;

  int64_t offset_in(const View& view) const {
    return batch * view.strides[0] + head * view.strides[1] + first_row * view.strides[2];
  }
};

/// Each thread has its own. A tile has `width` columns; those past the block's rows are padding, and may hold anything.
template <class T>
class Scorer {
 public:
  Scorer(const AttentionArgs& args, int64_t width);

  /// Returns how many keys the causal rule lets the block see.
  int64_t set_queries(const QueryBlock& block);
  /// Returns false if the mask leaves nothing of this tile.
  bool set_keys(int64_t first, int64_t count);

  /// Scores from dot products, with minus infinity where masked. They may be one tile, unless `pull_back` follows.
  void score(T* scores, const T* products);
  /// Turns the scores' gradient into that of the dot products, and adds to the captured tensors' `gradients`.
  void pull_back(T* gradient, const std::vector<T*>& gradients);
  /// What dropout multiplies each weight by. `width` must be a multiple of 16.
  void dropout_factors(T* factors) const;

 private:
  void add_read_gradient(const ReadGradient& read, const T* gradient, T* sums);

  const AttentionArgs& args_;
  const BoundVariant* variant_;
  const int64_t width_;
  QueryBlock block_;
  int64_t key_count_ = 0;
  std::array<int64_t, max_tile_queries> queries_{};
  std::array<int64_t, tile_keys> keys_{};
  std::optional<Evaluator> evaluator_;
  std::optional<Bounds> mask_bounds_;
  const int64_t* mask_ = nullptr;  ///< null if the variant keeps the whole tile
};

}  // namespace flashgrad::detail::cpu
