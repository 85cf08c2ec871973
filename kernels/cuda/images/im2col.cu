// Between images and a convolution's columns. In both directions a thread gathers what it writes, so nothing is atomic.
//
// A convolution on a GPU is a matmul with these columns. For a 3 x 3 filter they are nine times as large as the input,
// so backward gathers them again instead of saving them.
#include "pixels.h"

namespace flashgrad::detail::cuda {
namespace {

struct ColumnLayout {
  Slide down, across;
  Divisor channels;
  int64_t image_stride, channel_stride, tap_stride;

  explicit ColumnLayout(const ColumnsArgs& args)
      : down(args.sliding, 0, args.images, args.columns),
        across(args.sliding, 1, args.images, args.columns),
        channels(args.images.shape[1]),
        image_stride(args.columns.strides[0]),
        channel_stride(args.columns.strides[1] * args.sliding.taps()),
        tap_stride(args.columns.strides[1]) {}

  /// Where the first tap's copy of each of the pixel's planes starts.
  template <class T>
  FG_DEVICE PerPlane<T*> copies(T* columns, const Pixel& pixel) const {
    return per_plane([&](int i) {
      return columns + pixel.planes[i] / channels * image_stride + pixel.planes[i] % channels * channel_stride;
    });
  }
};

/// Only moves bits, so T is any type of the elements' size.
template <class T>
struct Im2col {
  /// A larger window is shared among threads, since it often comes with few channels.
  static constexpr int taps_per_thread = 16;
  T* columns;
  const T* images;
  ColumnLayout layout;
  Pixels positions;
  Divisor threads_per_share, window_width;

  FG_DEVICE void operator()(int64_t thread) const {
    const Slide &down = layout.down, &across = layout.across;
    const Pixel position = positions.of(thread % threads_per_share);
    const auto from = position.in(images, int64_t{down.inputs} * across.inputs);
    const auto to = layout.copies(columns, position);
    const int64_t first_tap = thread / threads_per_share * taps_per_thread;
    int64_t offset = first_tap * layout.tap_stride + positions.place(position);
    auto tap_y = static_cast<int>(first_tap / window_width), tap_x = static_cast<int>(first_tap % window_width);
    FG_UNROLL_BY(1)
    for (int done = 0; done < taps_per_thread && tap_y < down.window; ++done, offset += layout.tap_stride) {
      const int y = down.first_input(position.y) + tap_y * down.dilation;
      const int x = across.first_input(position.x) + tap_x * across.dilation;
      const bool is_inside = is_below(y, down.inputs) && is_below(x, across.inputs);
      write_planes(to, offset, per_plane([&](int i) { return is_inside ? from[i][y * across.inputs + x] : T{}; }));
      if (++tap_x == across.window) tap_x = 0, ++tap_y;
    }
  }
};

/// Steps through the taps for one input, and gives the output whose window has that tap on it: (input + padding - tap *
/// dilation) / stride, if that is whole. The quotient and the remainder are carried from tap to tap.
class OutputsByTap {
 public:
  FG_DEVICE OutputsByTap(const Slide& slide, int input)
      : output_(static_cast<int>((input + slide.padding) / slide.stride)),
        rest_(static_cast<int>((input + slide.padding) % slide.stride)),
        output_step_(static_cast<int>(slide.dilation / slide.stride)),
        rest_step_(static_cast<int>(slide.dilation % slide.stride)) {}

  FG_DEVICE int output() const { return output_; }
  FG_DEVICE bool exists(const Slide& slide) const { return rest_ == 0 && is_below(output_, slide.outputs); }
  FG_DEVICE void next_tap(const Slide& slide) {
    output_ -= output_step_;
    rest_ -= rest_step_;
    if (rest_ < 0) rest_ += slide.step(), --output_;
  }

 private:
  int output_, rest_, output_step_, rest_step_;
};

template <class T>
struct Col2im {
  T* images;
  const T* columns;
  ColumnLayout layout;
  Pixels pixels;

  FG_DEVICE void operator()(int64_t thread) const {
    const Slide &down = layout.down, &across = layout.across;
    const Pixel pixel = pixels.of(thread);
    const auto from = layout.copies(columns, pixel);
    const OutputsByTap first_column(across, pixel.x);
    PerPlane<Wide<T>> sums{};
    OutputsByTap row(down, pixel.y);
    FG_UNROLL_BY(1)
    for (int tap_y = 0; tap_y < down.window; ++tap_y, row.next_tap(down)) {
      if (!row.exists(down)) continue;
      int64_t offset = layout.tap_stride * tap_y * across.window + int64_t{row.output()} * across.outputs;
      OutputsByTap column = first_column;
      FG_UNROLL_BY(1)
      for (int tap_x = 0; tap_x < across.window; ++tap_x, column.next_tap(across), offset += layout.tap_stride) {
        if (!column.exists(across)) continue;
        const auto terms = read_planes(from, offset + column.output());
        sums = per_plane([&](int i) { return sums[i] + terms[i]; });
      }
    }
    write_planes(pixel.in(images, pixels.plane_size()), pixels.place(pixel), sums);
  }
};

}  // namespace

void CudaBackend::im2col(const ColumnsArgs& args) {
  const Pixels positions(args.images.shape[0] * args.images.shape[1], args.columns);
  const auto run = [&]<class T>(T) {
    const int64_t shares = ceil_div<int64_t>(args.sliding.taps(), Im2col<T>::taps_per_thread);
    for_each("im2col", shares * positions.threads(),
             Im2col<T>{args.columns.as<T>(), args.images.as<T>(), ColumnLayout(args), positions,
                       Divisor(positions.threads()), Divisor(args.sliding.window[1])});
  };
  if (is_half(args.images.dtype)) return run(uint16_t{});
  args.images.dtype == float32 ? run(float{}) : run(double{});
}

void CudaBackend::col2im(const ColumnsArgs& args) {
  const Pixels pixels(args.images);
  with_floating_type(args.images.dtype, [&]<class T>(T) {
    for_each("col2im", pixels.threads(),
             Col2im<T>{args.images.as<T>(), args.columns.as<T>(), ColumnLayout(args), pixels});
  });
}

}  // namespace flashgrad::detail::cuda
