#include "patches.h"

#include "transpose.h"

namespace flashgrad::detail::cpu {
namespace {

void move_dimension(std::span<View> views, int from, int to) {
  for (View& view : views) {
    if (!view) continue;
    for (Shape* sizes : {&view.shape, &view.strides}) {
      const int64_t moved = (*sizes)[from];
      sizes->erase(from);
      sizes->insert(to, moved);
    }
  }
}

/// A dimension other than the last along which some view is dense, or -1.
int transposed_dimension(std::span<const View> views) {
  for (const View& view : views) {
    if (!view || view.strides.back() <= 1) continue;
    const int64_t* dense = std::find(view.strides.begin(), view.strides.end(), 1);
    if (dense != view.strides.end()) return static_cast<int>(dense - view.strides.begin());
  }
  return -1;
}

/// For the type of a view that the vector loads and stores serve.
template <class T, class Visit>
bool with_vector_type(const View& view, Visit visit) {
  if constexpr (same_type<T, float>) {
    if (view.dtype == float32) return visit(view.as<float>()), true;
    if (view.dtype == bfloat16) return visit(view.as<BFloat16>()), true;
    if (view.dtype == float16) return visit(view.as<Float16>()), true;
  }
  return false;
}

}  // namespace

Patches::Patches(std::span<View> views, Rows rows, int64_t size) {
  for (View& view : views) {
    if (!view || view.shape.size() > 1) continue;
    view.shape.insert(0, 1);
    view.strides.insert(0, 0);
  }
  const Shape& shape = views.front().shape;
  const int last = shape.size() - 1;
  const int transposed = transposed_dimension(views);
  if (transposed >= 0) {
    move_dimension(views, transposed, last - 1);
  } else if (shape[last] * shape[last - 1] < (shape[last] < 16 ? 64 : patch_size / 4)) {
    move_dimension(views, static_cast<int>(std::max_element(shape.begin(), shape.end() - 1) - shape.begin()), last - 1);
  }
  rows_ = shape[last - 1];
  columns_ = shape[last];
  outer_ = shape.numel() / (rows_ * columns_);
  patch_columns_ =
      rows == Rows::whole ? columns_ : std::min(columns_, size / (transposed >= 0 ? std::min<int64_t>(rows_, 32) : 1));
  patch_rows_ = transposed < 0 && columns_ >= 256 && rows == Rows::apart
                    ? 1
                    : std::clamp<int64_t>(size / patch_columns_, 1, rows_);
  down_ = ceil_div(rows_, patch_rows_);
  across_ = ceil_div(columns_, patch_columns_);
}

template <class T>
const T* Patch::read(const View& view, T* scratch) const {
  const int64_t offset = offset_in(view);
  const int64_t step = view.strides.back();
  if (is_run_in(view)) return read_row(view, offset, step, count(), scratch);
  const int64_t pitch = view.strides[view.shape.size() - 2];
  const int64_t height = rows, width = columns;

  const auto repeat_row = [&](auto narrow) {
    constexpr int n = decltype(narrow)::value;
    std::array<T, n> row;
    std::copy_n(read_row(view, offset, step, n, scratch), n, row.begin());
    for (int64_t i = 0; i < height; ++i) {
      for (int j = 0; j < n; ++j) scratch[i * n + j] = row[j];
    }
  };
  if (pitch == 0 && with_narrow_width(width, repeat_row)) return scratch;
  if constexpr (same_type<T, float>) {
    if (step == 0 && pitch == 1 && view.dtype == float32)
      return spread_rows<T>(height, width, {Lines{scratch}, Lines{view.as<T>() + offset}}), scratch;
  }

  const auto by_vectors = [&](const auto* data) {
    if constexpr (same_type<T, float>) {
      const auto* from = data + offset;
      for (T* to = scratch; to < scratch + height * width; to += width, from += pitch) {
        if (step == 1) {
          for_lanes<T>(width, [&](int64_t at, auto n) { load_floats(from + at, n).store(to + at, n); });
        } else {
          const Lanes<T> value = Lanes<T>::broadcast(*from);
          for_lanes<T>(width, [&](int64_t at, auto n) { value.store(to + at, n); });
        }
      }
    }
  };
  if (step <= 1 && with_vector_type<T>(view, by_vectors)) return scratch;
  with_stored_type(view.dtype, [&]<class Stored>(Stored) {
    const Stored* from = view.as<Stored>() + offset;
    if (pitch == 1 && step > 1) return transpose(scratch, width, from, step, width, height);
    for (int64_t i = 0; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) scratch[i * width + j] = convert<T>(from[i * pitch + j * step]);
    }
  });
  return scratch;
}

template <class T>
void Patch::write(const View& view, const T* values) const {
  const int64_t offset = offset_in(view);
  const int64_t step = view.strides.back();
  if (is_run_in(view)) return write_row(view, offset, step, count(), values);
  const int64_t pitch = view.strides[view.shape.size() - 2];
  const int64_t height = rows, width = columns;

  const auto by_vectors = [&](auto* data) {
    if constexpr (same_type<T, float>) {
      auto* to = data + offset;
      for (const T* from = values; from < values + height * width; from += width, to += pitch) {
        for_lanes<T>(width, [&](int64_t at, auto n) { store_floats(Lanes<T>::load(from + at, n), to + at, n); });
      }
    }
  };
  if (step == 1 && with_vector_type<T>(view, by_vectors)) return;
  if constexpr (same_type<T, float>) {
    if (pitch == 1 && view.dtype == float32)
      return transpose(view.as<T>() + offset, step, values, width, height, width);
  }
  with_stored_type(view.dtype, [&]<class Stored>(Stored) {
    Stored* to = view.as<Stored>() + offset;
    for (int64_t i = 0; i < height; ++i) {
      for (int64_t j = 0; j < width; ++j) to[i * pitch + j * step] = convert<Stored>(values[i * width + j]);
    }
  });
}

#define FG_INSTANTIATE_PATCH(T)                         \
  template const T* Patch::read(const View&, T*) const; \
  template void Patch::write(const View&, const T*) const;
FG_INSTANTIATE_PATCH(float)
FG_INSTANTIATE_PATCH(double)
FG_INSTANTIATE_PATCH(int64_t)
FG_INSTANTIATE_PATCH(uint8_t)

}  // namespace flashgrad::detail::cpu
