// Strided views, a small patch at a time. A patch reaches a kernel as one dense run, whatever the views' layouts.
#pragma once

#include "rows.h"

namespace flashgrad::detail::cpu {

/// The most elements in a patch.
inline constexpr int64_t patch_size = 2048;

/// Some columns of some rows of the last two dimensions.
struct Patch {
  int64_t outer = 0;  ///< counts through the dimensions before those
  int64_t row = 0, rows = 0;
  int64_t column = 0, columns = 0;

  int64_t count() const { return rows * columns; }
  int64_t offset_in(const View& view) const {
    const int rank = view.shape.size();
    return offset_of(view, outer, rank - 2) + row * view.strides[rank - 2] + column * view.strides[rank - 1];
  }
  /// Whether the elements are evenly spaced in `view`.
  bool is_run_in(const View& view) const {
    return rows == 1 || view.strides[view.shape.size() - 2] == columns * view.strides.back();
  }

  // These work as read_row, row_target and write_row do.
  template <class T>
  const T* read(const View& view, T* scratch) const;
  template <class T>
  T* target(const View& view, T* scratch) const {
    return is_run_in(view) ? row_target(view, offset_in(view), view.strides.back(), scratch) : scratch;
  }
  template <class T>
  void write(const View& view, const T* values) const;
};

/// Cuts coalesced views of one shape into patches, and rewrites the views to suit. Short rows go many to a patch, and
/// where a view is transposed the patches are square, so that it too is read in whole cache lines.
class Patches {
 public:
  /// How long rows are cut. `apart`: each gets a patch of its own, so that `read` needs no copy. `together`: they share
  /// patches. `whole`: they share patches and are never cut, even if they are longer than `size`.
  enum class Rows : unsigned char { apart, together, whole };

  explicit Patches(std::span<View> views, Rows rows = Rows::apart, int64_t size = patch_size);

  int64_t count() const { return outer_ * down_ * across_; }
  int64_t largest() const { return patch_rows_ * patch_columns_; }
  Patch operator[](int64_t index) const {
    const int64_t row = index / across_ % down_ * patch_rows_;
    const int64_t column = index % across_ * patch_columns_;
    return {index / across_ / down_, row, std::min(patch_rows_, rows_ - row), column,
            std::min(patch_columns_, columns_ - column)};
  }

 private:
  int64_t outer_, rows_, columns_;
  int64_t patch_rows_, patch_columns_;
  int64_t down_, across_;
};

}  // namespace flashgrad::detail::cpu
