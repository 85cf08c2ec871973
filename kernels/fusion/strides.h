// Questions about which elements strided accesses reach.
#pragma once

#include "op.h"

namespace flashgrad::detail::fusion {

/// An access with its op's shape.
struct Region {
  Access access;
  Shape shape;

  bool operator==(const Region&) const = default;
};

/// Whether some dimension that is longer than 1 has a stride of 0.
bool is_broadcast(const Access& access, const Shape& shape);
/// Whether it has one element for each row, and rows that are longer than 1.
bool is_per_row(const Access& access, const Shape& shape);
/// Whether no two positions share an element.
bool is_one_to_one(const Access& access, const Shape& shape);
/// Whether an op's output covers all of its memory.
bool fills_its_memory(const Access& output, const Shape& shape);
/// For two accesses to one memory. It is conservative: it may be true for accesses that do not overlap.
bool may_overlap(const Access& a, const Shape& a_shape, const Access& b, const Shape& b_shape);

/// Maps an operand of one op into the shape of a second op. `anchor` is a one-to-one operand of the first, and `wanted`
/// is how the second accesses some of the same elements. Returns the access, in the second's shape, to the matching
/// elements of `other`, another operand of the first. Empty if strides cannot express it.
std::optional<Access> follow(const Region& anchor, const Access& other, const Region& wanted);

/// The part of `op` that matches `wanted`, in the shape of `wanted`.
std::optional<Op> follow(const Region& anchor, Op op, const Region& wanted);

}  // namespace flashgrad::detail::fusion
