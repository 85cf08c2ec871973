// What the ops that read and write by index share. Here `dim` is wrapped already, and `index` is int64.
#pragma once

#include "support.h"

namespace flashgrad::detail {

IndexArgs index_args(const char* op, const Tensor& table, int dim, const Tensor& index, const Tensor& items);
void check_index_fits(const char* op, const Tensor& x, int dim, const Tensor& index);
/// Broadcasts a 1-D `index` to `shape`, with its elements running along `dim`.
Tensor index_of_slices(const char* op, const Tensor& index, int dim, Shape shape);

/// `gather`, with `op` as the name in errors.
Tensor take_at(const char* op, const Tensor& x, int dim, const Tensor& index);
/// A copy of `x`, outside the graph, with `source`, which has the shape of `index`, merged into it.
Tensor merged_at(const char* op, Merge merge, const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// The same for a sum, with its gradient.
Tensor add_at(const char* op, const Tensor& x, int dim, const Tensor& index, const Tensor& source);

}  // namespace flashgrad::detail
