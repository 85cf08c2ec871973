#include "view.h"

namespace flashgrad::detail {

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return strides;
}

bool is_contiguous(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (shape[d] != 1 && strides[d] != expected) return shape.numel() == 0;
    expected *= shape[d];
  }
  return true;
}

View sliced(View view, int64_t first, int64_t count) {
  if (!view) return view;
  view.data = view.as<char>() + first * view.strides[0] * element_size(view.dtype);
  view.shape[0] = count;
  return view;
}

void coalesce(std::span<View> views) {
  const View first = views.front();
  Shape order;
  for (int d = 0; d < first.shape.size(); ++d) {
    if (first.shape[d] == 1) continue;
    int at = order.size();
    while (at > 0 && first.strides[static_cast<int>(order[at - 1])] < first.strides[d]) --at;
    order.insert(at, d);
  }

  // Two neighbouring dimensions are merged if their strides allow it in every view.
  Shape shape;
  Shape kept;
  for (const int64_t entry : order) {
    const auto d = static_cast<int>(entry);
    const auto continues = [&](const View& view) {
      return !view || view.strides[static_cast<int>(kept.back())] == view.strides[d] * first.shape[d];
    };
    if (!kept.empty() && std::all_of(views.begin(), views.end(), continues)) {
      shape.back() *= first.shape[d];
      kept.back() = d;
    } else {
      shape.push_back(first.shape[d]);
      kept.push_back(d);
    }
  }

  for (View& view : views) {
    if (!view) continue;
    Shape strides;
    for (const int64_t d : kept) strides.push_back(view.strides[static_cast<int>(d)]);
    view.shape = kept.empty() ? Shape{1} : shape;
    view.strides = kept.empty() ? Shape{1} : strides;
  }
}

}  // namespace flashgrad::detail
