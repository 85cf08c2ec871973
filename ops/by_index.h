// What the ops that read and write by index share. Here `dim` is wrapped already, and `index` is int64.
#pragma once

#include "support.h"

namespace flashgrad::detail {

IndexArgs index_args(const char* op, const Tensor& table, int dim, const Tensor& index, const Tensor& items);
void check_index_fits(const char* op, const Tensor& x, int dim, const Tensor& index);
/// A user's `index` [n] laid along `dim` of `shape`, and repeated over the rest.
Tensor index_of_slices(const char* op, const Tensor& index, int dim, Shape shape);

/// `gather`, in the name of `op`.
Tensor take_at(const char* op, const Tensor& x, int dim, const Tensor& index);
/// A copy of `x`, outside the graph, with `source`, which has the shape of `index`, merged into it.
Tensor merged_at(const char* op, Merge merge, const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// The same for a sum, with its gradient.
Tensor add_at(const char* op, const Tensor& x, int dim, const Tensor& index, const Tensor& source);

}  // namespace flashgrad::detail
