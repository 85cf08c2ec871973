// How the kernels on images divide their work. A thread takes one pixel of several planes: neighbouring threads
// touch neighbouring memory, the arithmetic on coordinates is done once for all the planes, and their loads overlap.
#pragma once

#include "../grid.h"

namespace flashgrad::detail::cuda {

inline constexpr int planes_per_thread = 4;

template <class T>
using PerPlane = Pack<T, planes_per_thread>;

template <class Make>
FG_DEVICE auto per_plane(Make make) {
  return make_pack<planes_per_thread>(make);
}

/// Ops refuse an image so large that its coordinates, or a place within its plane, would not fit an int.
struct Pixel {
  PerPlane<int64_t> planes;  ///< indices past the last plane repeat it, which only writes its results twice
  int y, x;

  /// The start of each of the planes, which have `size` elements.
  template <class T>
  FG_DEVICE PerPlane<T*> in(T* tensor, int64_t size) const {
    return per_plane([&](int i) { return tensor + planes[i] * size; });
  }
};

/// The threads for a view of [..., height, width].
class Pixels {
 public:
  explicit Pixels(const View& view) : Pixels(view.shape.sub(0, view.shape.size() - 2).numel(), view) {}
  Pixels(int64_t planes, const View& view)
      : planes_(planes), height_(view.shape[view.shape.size() - 2]), width_(view.shape.back()) {}

  int64_t threads() const { return ceil_div<int64_t>(planes_, planes_per_thread) * plane_size(); }
  FG_PORTABLE int64_t plane_size() const { return height_.value() * width_.value(); }
  FG_DEVICE int place(const Pixel& pixel) const { return pixel.y * static_cast<int>(width_.value()) + pixel.x; }

  FG_DEVICE Pixel of(int64_t thread) const {
    const int64_t row = thread / width_, first = row / height_ * planes_per_thread;
    return {per_plane([&](int i) { return first + i < planes_ ? first + i : planes_ - 1; }),
            static_cast<int>(row % height_), static_cast<int>(thread % width_)};
  }

 private:
  int64_t planes_;
  Divisor height_, width_;
};

template <class T>
FG_DEVICE auto read_planes(const PerPlane<const T*>& planes, int64_t offset) {
  return per_plane([&](int i) { return load<1>(planes[i] + offset)[0]; });
}

template <class T, class Value>
FG_DEVICE void write_planes(const PerPlane<T*>& planes, int64_t offset, const PerPlane<Value>& values) {
  FG_UNROLL
  for (int i = 0; i < planes_per_thread; ++i) planes[i][offset] = convert<T>(values[i]);
}

/// How a window slides along one axis of an image.
struct Slide {
  int inputs, outputs, window, padding, dilation;
  Divisor stride;

  /// `axis` is 0 for the height, and 1 for the width.
  Slide(const Sliding& s, int axis, const View& images, const View& slid)
      : inputs(static_cast<int>(images.shape[images.shape.size() - 2 + axis])),
        outputs(static_cast<int>(slid.shape[slid.shape.size() - 2 + axis])),
        window(static_cast<int>(s.window[axis])),
        padding(static_cast<int>(s.padding[axis])),
        dilation(static_cast<int>(s.dilation[axis])),
        stride(s.stride[axis]) {}

  FG_DEVICE int step() const { return static_cast<int>(stride.value()); }
  /// What the first tap of an output's window sees, which may be padding.
  FG_DEVICE int first_input(int output) const { return output * step() - padding; }
};

/// Whether 0 <= index < size.
FG_DEVICE bool is_below(int index, int size) { return static_cast<unsigned>(index) < static_cast<unsigned>(size); }

}  // namespace flashgrad::detail::cuda
