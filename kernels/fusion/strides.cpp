#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

/// The dimensions that are longer than 1, from the smallest stride to the largest.
Shape dims_by_stride(const Access& access, const Shape& shape) {
  Shape dims;
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    int at = dims.size();
    while (at > 0 && access.strides[static_cast<int>(dims[at - 1])] > access.strides[d]) --at;
    dims.insert(at, d);
  }
  return dims;
}

/// The least and the greatest of its offsets modulo `period`; with a period of 0, of the offsets themselves. The
/// greatest is not reduced, so it shows whether they wrap around.
std::pair<int64_t, int64_t> range_within(int64_t period, const Access& access, const Shape& shape) {
  const int64_t first = period == 0 ? access.offset : access.offset % period;
  int64_t last = first;
  for (int d = 0; d < shape.size(); ++d) {
    if (period == 0 || access.strides[d] % period != 0) last += access.strides[d] * (shape[d] - 1);
  }
  return {first, last};
}

}  // namespace

bool is_broadcast(const Access& access, const Shape& shape) {
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && access.strides[d] == 0) return true;
  }
  return false;
}

bool is_per_row(const Access& access, const Shape& shape) {
  return !shape.empty() && shape.back() > 1 && access.strides.back() == 0 &&
         is_one_to_one(access, shape.sub(0, shape.size() - 1));
}

bool is_one_to_one(const Access& access, const Shape& shape) {
  // Each dimension must step past everything that those with smaller strides reach.
  int64_t reach = 0;
  for (const int64_t entry : dims_by_stride(access, shape)) {
    const auto d = static_cast<int>(entry);
    if (access.strides[d] <= reach) return false;
    reach += access.strides[d] * (shape[d] - 1);
  }
  return true;
}

bool fills_its_memory(const Access& output, const Shape& shape) {
  size_t bytes = element_size(output.dtype);
  for (int d = 0; d < shape.size(); ++d) bytes *= output.strides[d] == 0 ? 1 : shape[d];
  return bytes == output.memory->bytes;
}

bool may_overlap(const Access& a, const Shape& a_shape, const Access& b, const Shape& b_shape) {
  // Slices along a dimension keep to different ranges within the stride of the dimension before it.
  const auto are_apart = [&](int64_t period) {
    const auto [a_first, a_last] = range_within(period, a, a_shape);
    const auto [b_first, b_last] = range_within(period, b, b_shape);
    return (period == 0 || std::max(a_last, b_last) < period) && (a_last < b_first || b_last < a_first);
  };
  return a.offset == b.offset || (!are_apart(0) && std::ranges::none_of(a.strides, are_apart));
}

std::optional<Access> follow(const Region& anchor, const Access& other, const Region& wanted) {
  // The first op's dimensions, merged where both operands' strides allow it.
  struct Dimension {
    int64_t size, anchor_stride, other_stride;
    int64_t reached = 0;  ///< the greatest index that `wanted` takes
  };
  std::array<Dimension, Shape::max_rank> dims{};
  int rank = 0;
  for (const int64_t entry : dims_by_stride(anchor.access, anchor.shape)) {
    const auto d = static_cast<int>(entry);
    const Dimension next = {anchor.shape[d], anchor.access.strides[d], other.strides[d]};
    Dimension& last = dims[std::max(rank - 1, 0)];
    if (rank > 0 && next.anchor_stride == last.anchor_stride * last.size &&
        next.other_stride == last.other_stride * last.size) {
      last.size *= next.size;
    } else {
      dims[rank++] = next;
    }
  }

  // A distance in the anchor's memory is a step along each dimension, and so a distance in the other's.
  bool fits = true;
  const auto translate = [&](int64_t distance, int64_t times) {
    int64_t translated = 0;
    for (int d = rank - 1; d >= 0 && distance > 0; --d) {
      const int64_t steps = distance / dims[d].anchor_stride;
      distance -= steps * dims[d].anchor_stride;
      translated += steps * dims[d].other_stride;
      dims[d].reached += steps * times;
      fits = fits && dims[d].reached < dims[d].size;
    }
    fits = fits && distance == 0;
    return translated;
  };
  Access result = {other.memory, other.offset + translate(wanted.access.offset - anchor.access.offset, 1), other.dtype,
                   wanted.shape};
  for (int d = 0; d < wanted.shape.size(); ++d) {
    result.strides[d] = translate(wanted.access.strides[d], wanted.shape[d] - 1);
  }
  return fits ? std::optional(result) : std::nullopt;
}

std::optional<Op> follow(const Region& anchor, Op op, const Region& wanted) {
  for (int i = 0; i < 4; ++i) {
    if (op.operands[i].memory == nullptr && !(op.is_dropout() && i == 2)) continue;
    const std::optional<Access> found = follow(anchor, op.operands[i], wanted);
    if (!found) return {};
    op.operands[i] = *found;
  }
  op.shape = wanted.shape;
  return op;
}

}  // namespace flashgrad::detail::fusion
