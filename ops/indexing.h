// Ops that read or write by index. An index may have any integer dtype. One out of range throws: at once on the CPU,
// and at the next synchronisation on a GPU.
#pragma once

#include <string_view>

#include "operand.h"

namespace flashgrad {

Tensor gather(const Tensor& x, Dim dim, const Tensor& index);
Tensor index_select(const Tensor& x, Dim dim, const Tensor& index);

/// A copy of `x` with `source` written at `index`. Where indices repeat, the last wins, and it alone gets a gradient.
[[nodiscard]] Tensor scatter(const Tensor& x, Dim dim, const Tensor& index, const Operand& source);
/// A copy of `x` with `source` added at `index`.
[[nodiscard]] Tensor scatter_add(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source);
struct ScatterReduceOptions {
  bool include_self = true;  ///< whether x's own value takes part in the reduction at an index
};
/// `reduce` is "sum", "prod", "mean", "amax" or "amin". Tied elements share the gradient. An element that `include_self
/// = false` leaves out takes no share. "prod" has no third-order gradient where more than two factors are 0.
[[nodiscard]] Tensor scatter_reduce(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source,
                                    std::string_view reduce, const ScatterReduceOptions& options = {});
/// A copy of `x` with `alpha` times slice i of `source` added to slice `index[i]`.
[[nodiscard]] Tensor index_add(const Tensor& x, Dim dim, const Tensor& index, const Tensor& source, Number alpha = 1);
/// The int64 positions [count, rank] of the elements that are not 0, in order. It waits for a GPU, so it cannot be
/// captured.
Tensor nonzero(const Tensor& x);

/// Rows of `weight` [count, width] for `ids` of any shape.
Tensor embedding(const Tensor& ids, const Tensor& weight);
struct EmbeddingOptions {
  std::optional<int64_t> padding_idx;  ///< a row that gets no gradient; a negative one counts from the end
};
Tensor embedding(const Tensor& ids, const Tensor& weight, const EmbeddingOptions& options);
/// Returns int64.
Tensor one_hot(const Tensor& ids, int64_t classes);
Tensor flip(const Tensor& x, const Dims& dims);
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

/// These three are stable.
ValuesAndIndices sort(const Tensor& x, Dim dim = -1, bool descending = false);
Tensor argsort(const Tensor& x, Dim dim = -1, bool descending = false);
ValuesAndIndices topk(const Tensor& x, int64_t k, Dim dim = -1, bool largest = true);

}  // namespace flashgrad
