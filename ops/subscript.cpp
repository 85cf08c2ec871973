#include "subscript.h"

#include "arithmetic.h"
#include "creation.h"
#include "in_place.h"
#include "indexing.h"
#include "joining.h"
#include "support.h"

namespace flashgrad {

using namespace detail;

namespace {

using IndexKind = Index::Kind;

bool is_mask(const Index& index) { return index.kind == IndexKind::tensor && index.tensor.dtype() == boolean; }

/// How many dimensions the ellipsis stands for.
int dims_left_over(const Tensor& x, const std::vector<Index>& indices) {
  int used = 0, ellipses = 0;
  for (const Index& index : indices) {
    ellipses += index.kind == IndexKind::ellipsis;
    if (index.kind != IndexKind::ellipsis && index.kind != IndexKind::new_axis) {
      used += is_mask(index) ? index.tensor.dim() : 1;
    }
  }
  check(ellipses <= 1, "index: there can be only one ellipsis");
  check(used <= x.dim(), "index: {} indices are too many for the tensor {}", used, x.shape());
  return x.dim() - used;
}

void check_index(int64_t index, int64_t size, int dim, const Tensor& x) {
  check(index >= -size && index < size, "index: {} is out of range for dimension {} of {}", index, dim, x.shape());
}

/// `index` into dimension `dim` of `x`, as int64 on x's device, counted from the start. A GPU finds one that is out of
/// range when it is used.
Tensor from_the_start(const Tensor& index, const Tensor& x, int dim) {
  check(!is_floating(index.dtype()), "index: a tensor must hold integers or bools, not {}", index.dtype());
  if (index.device() != Device::cpu) check_same_device("index", {x, index});
  const int64_t size = x.shape()[dim];
  const Tensor wide_index = dense(index, int64);
  if (index.device() == Device::cpu && index.numel() > 0) {
    const auto [least, most] = std::ranges::minmax(std::span(view_of(wide_index).as<int64_t>(), index.numel()));
    check_index(least, size, dim, x);
    check_index(most, size, dim, x);
    if (least >= 0) return to(wide_index, x.device());
  }
  return to(where(wide_index < 0, wide_index + size, wide_index), x.device());
}

/// For a temporary handle: whether a write to it would be lost.
bool is_unseen_copy(const Tensor& x) {
  return is_sole_owner(x) || (x.impl().is_selection && x.shared_impl().use_count() == 1);
}

/// A subscript, taken apart: the view that its integers, ranges and new axes give, and its tensors.
class Subscript {
 public:
  Subscript(const Tensor& x, const std::vector<Index>& indices) : view_(x) {
    const int left_over = dims_left_over(x, indices);
    int source_dim = 0;  // of x
    int dim = 0;         // of the view
    for (const Index& index : indices) {
      switch (index.kind) {
        case IndexKind::integer:
          check_index(index.integer, x.shape()[source_dim], source_dim, x);
          view_ = select(view_, dim, index.integer);
          ++source_dim;
          break;
        case IndexKind::range:
          view_ = in_range(view_, dim++, index.range);
          ++source_dim;
          break;
        case IndexKind::new_axis:
          view_ = unsqueeze(view_, dim++);
          break;
        case IndexKind::ellipsis:
          dim += left_over;
          source_dim += left_over;
          break;
        case IndexKind::tensor:
          if (is_mask(index)) {
            dim += choose_by_mask(index.tensor, dim, x, source_dim);
            source_dim += index.tensor.dim();
          } else {
            choices_.push_back({dim++, 1, from_the_start(index.tensor, x, source_dim++)});
          }
      }
    }
    // Even with nothing to do, the result is a view and not x's own handle.
    if (view_.is(x) && is_view()) view_ = reshape(x, x.shape());
    if (!is_view()) join_choices();
  }

  bool is_view() const { return choices_.empty(); }

  Tensor read() const {
    if (is_view()) return view_;
    const Tensor chosen = index_select(table(), place_, flatten(positions_));
    return positions_.dim() == 1 ? chosen : reshape(chosen, result_shape());
  }

  void write(const Tensor& values) const {
    check_distinct_elements("index assignment", view_);
    const Tensor target = table();
    const Shape shape = spliced(target.shape(), place_, place_ + 1, {positions_.numel()});
    if (shape.numel() == 0) return;
    const bool is_usable = values.dtype() == target.dtype() && values.device() == target.device() &&
                           values.impl().storage != target.impl().storage;
    const Tensor own = is_usable ? values : copy_of(values, target.dtype(), target.device());
    const Tensor items = reshape(expand(own, result_shape()), shape);
    Shape strides = Shape::filled(shape.size(), 0);
    strides[place_] = 1;
    const Tensor index = alias(copy_of(positions_), shape, strides);  // the index may be the tensor itself
    backend(target.device())
        .scatter({"index", view_of(target), view_of(index), view_of(items), place_, Merge::replace});
    if (target.impl().storage != view_.impl().storage) copy_values(view_, reshape(target, view_.shape()));
    mark_changed(view_);
  }

 private:
  /// An index into `dims` dimensions of the view, flattened.
  struct Choice {
    int first_dim;
    int dims;
    Tensor index;
  };

  static Tensor in_range(const Tensor& x, int dim, const Range& range) {
    const bool is_whole = !range.start.index && !range.stop.index && range.step == 1;
    return is_whole ? x : slice(x, dim, range.start.index.value_or(0), range.stop.index.value_or(to_end), range.step);
  }

  /// Returns how many of the view's dimensions the mask covers.
  int choose_by_mask(const Tensor& mask, int dim, const Tensor& x, int source_dim) {
    if (mask.device() != Device::cpu) check_same_device("index", {x, mask});
    check(mask.shape() == x.shape().sub(source_dim, source_dim + mask.dim()),
          "index: the mask {} does not match the tensor {} from dimension {} on", mask.shape(), x.shape(), source_dim);
    if (mask.dim() == 0) view_ = unsqueeze(view_, dim);
    const int dims = std::max(mask.dim(), 1);
    choices_.push_back({dim, dims, to(flatten(nonzero(flatten(mask))), x.device())});
    return dims;
  }

  /// Moves the indexed dimensions next to each other, to where the result has the indices' shape, and combines their
  /// indices into one flat index.
  void join_choices() {
    Shape order, chosen;
    for (const Choice& choice : choices_) {
      for (int d = 0; d < choice.dims; ++d) chosen.push_back(choice.first_dim + d);
    }
    for (int d = 0; d < view_.dim(); ++d) {
      if (std::ranges::count(chosen, d) == 0) order.push_back(d);
    }
    chosen_dims_ = chosen.size();
    place_ = place_of_result();
    positions_ = joined_positions();
    check(positions_.numel() == 0 || std::ranges::all_of(chosen, [&](int64_t d) { return view_.size(d) > 0; }),
          "index: cannot index the empty tensor {}", view_.shape());
    order = spliced(order, place_, place_, chosen);
    if (!std::ranges::is_sorted(order)) view_ = permute(view_, order);
  }

  /// Where the indexed dimensions go in the result. As in PyTorch, they stay in place if they are adjacent, and
  /// otherwise come first. A 0-D tensor counts as an integer.
  int place_of_result() const {
    std::optional<int> place;
    int chosen_before = 0;
    for (const auto& [first_dim, dims, index] : choices_) {
      const int kept_before = first_dim - chosen_before;
      chosen_before += dims;
      if (index.dim() == 0) continue;
      if (place.value_or(kept_before) != kept_before) return 0;
      place = kept_before;
    }
    return place.value_or(0);
  }

  Tensor joined_positions() const {
    Tensor positions = choices_[0].index;
    for (const auto& [first_dim, dims, index] : std::span(choices_).subspan(1)) {
      broadcast_shapes("index", positions.shape(), index.shape());
      const int64_t size = view_.shape().sub(first_dim, first_dim + dims).numel();
      positions = positions * size + index;
      // Otherwise an index past its dimension would land in the next row.
      if (index.device() != Device::cpu) positions = where(index >= 0 && index < size, positions, -1);
    }
    return positions;
  }

  Tensor table() const { return chosen_dims_ == 1 ? view_ : flatten(view_, place_, place_ + chosen_dims_ - 1); }
  Shape result_shape() const { return spliced(view_.shape(), place_, place_ + chosen_dims_, positions_.shape()); }

  Tensor view_;
  std::vector<Choice> choices_;
  int place_ = 0;
  int chosen_dims_ = 0;
  Tensor positions_;  ///< into the chosen dimensions, flattened
};

void assign_chosen(const Tensor& x, const std::vector<Index>& indices, const Tensor& values) {
  const Tensor& mask = indices[0].tensor;
  const bool is_fill = indices.size() == 1 && is_mask(indices[0]) && mask.shape() == x.shape() && values.dim() == 0;
  if (!is_fill) return Subscript(x, indices).write(values);
  // One value under a mask needs no list of positions.
  copy_(x, where(to(mask, x.device()), to(to(values, x.dtype()), x.device()), x));
}

}  // namespace

Index::Index(const std::vector<int64_t>& list) : Index(flashgrad::tensor(list)) {}

Tensor Tensor::operator[](const Indices& indices) const& {
  const OpScope scope("index");
  const Subscript subscript(*this, indices.list);
  Tensor part = subscript.read();
  if (subscript.is_view()) return part;
  part.impl().is_selection = true;
  // A weak pointer is enough, since the source outlives a statement such as x[ids] = y.
  part.impl().write_back = std::make_unique<std::function<void(const Tensor&)>>(
      [source = std::weak_ptr(impl_), list = indices.list](const Tensor& values) {
        assign_chosen(Tensor(source.lock()), list, values);
      });
  return part;
}

Tensor Tensor::operator[](const Indices& indices) && {
  const bool is_temporary_copy = is_unseen_copy(*this);
  Tensor part = std::as_const(*this)[indices];
  // As in x[ids][0], where a write would be lost.
  if (is_temporary_copy) {
    part.impl().is_selection = true;
    part.impl().write_back = nullptr;
  }
  return part;
}

// NOLINTNEXTLINE(misc-unconventional-assign-operator,bugprone-unhandled-self-assignment)
void Tensor::operator=(const Tensor& values) && {
  const OpScope scope("index assignment");
  check(defined() && values.defined(),
        "=: a tensor is undefined; to set or clear a gradient, write x.set_grad(gradient) or x.set_grad({{}})");
  // As in PyTorch, the values may have leading dimensions of size 1.
  Tensor fitted = values;
  while (fitted.dim() > dim() && fitted.size(0) == 1) fitted = select(fitted, 0, 0);
  check(!needs_grad({*this, values}),
        "index assignment: has no gradient, but a tensor requires one; build the result with cat, stack, where or "
        "scatter, or assign under NoGrad");
  check(broadcast_shapes("index assignment", shape(), fitted.shape()) == shape(),
        "index assignment: {} does not broadcast to {}", values.shape(), shape());
  if (impl().write_back && is_unseen_copy(*this)) {
    (*impl().write_back)(fitted);
  } else {
    check(!is_unseen_copy(*this),
          "=: the left side is a temporary copy, so nothing would change; write x[...] = values, with one pair of "
          "brackets");
    copy_(*this, fitted);
  }
}

void Tensor::assign_number(Number value) { std::move(*this) = full({}, value, like(*this)); }

}  // namespace flashgrad
