// Max pooling. In the backward pass, each pixel checks whether it was the maximum of each window that covers it, so
// nothing is atomic.
#include "pixels.h"

namespace flashgrad::detail::cuda {
namespace {

FG_DEVICE IndexRun inputs_under(const Slide& slide, int output) {
  const int first = slide.first_input(output), end = first + slide.window;
  return {first < 0 ? 0 : first, end < slide.inputs ? end : slide.inputs};
}

FG_DEVICE IndexRun outputs_over(const Slide& slide, int input) {
  const int padded = input + slide.padding, end = static_cast<int>(padded / slide.stride) + 1;
  return {padded < slide.window ? 0 : static_cast<int>((padded - slide.window) / slide.stride) + 1,
          end < slide.outputs ? end : slide.outputs};
}

template <class T>
struct MaxPool {
  T* pooled;
  int32_t* positions;
  const T* images;
  Slide down, across;
  Pixels pixels;

  FG_DEVICE void operator()(int64_t thread) const {
    const Pixel pixel = pixels.of(thread);
    const auto from = pixel.in(images, int64_t{down.inputs} * across.inputs);
    const IndexRun rows = inputs_under(down, pixel.y), columns = inputs_under(across, pixel.x);
    PerPlane<Wide<T>> best{};
    auto places = per_plane([](int) { return -1; });
    FG_UNROLL_BY(1)
    for (int y = rows.first; y < rows.end; ++y) {
      FG_UNROLL_BY(1)
      for (int place = y * across.inputs + columns.first; place < y * across.inputs + columns.end; ++place) {
        const auto values = read_planes(from, place);
        FG_UNROLL
        for (int i = 0; i < planes_per_thread; ++i) {
          if (places[i] < 0 || (!(values[i] <= best[i]) && best[i] == best[i])) best[i] = values[i], places[i] = place;
        }
      }
    }
    write_planes(pixel.in(pooled, pixels.plane_size()), pixels.place(pixel), best);
    write_planes(pixel.in(positions, pixels.plane_size()), pixels.place(pixel), places);
  }
};

template <class T>
struct MaxPoolBackward {
  T* images;
  const T* pooled;
  const int32_t* positions;
  Slide down, across;
  Pixels pixels;

  FG_DEVICE void operator()(int64_t thread) const {
    const Pixel pixel = pixels.of(thread);
    const auto from = pixel.in(pooled, int64_t{down.outputs} * across.outputs);
    const auto winners = pixel.in(positions, int64_t{down.outputs} * across.outputs);
    const IndexRun rows = outputs_over(down, pixel.y), columns = outputs_over(across, pixel.x);
    const int place = pixels.place(pixel);
    PerPlane<Wide<T>> sums{};
    FG_UNROLL_BY(1)
    for (int y = rows.first; y < rows.end; ++y) {
      FG_UNROLL_BY(1)
      for (int at = y * across.outputs + columns.first; at < y * across.outputs + columns.end; ++at) {
        const auto terms = read_planes(from, at);
        sums = per_plane([&](int i) { return winners[i][at] == place ? sums[i] + terms[i] : sums[i]; });
      }
    }
    write_planes(pixel.in(images, pixels.plane_size()), place, sums);
  }
};

Slide pooling_slide(const MaxPoolArgs& args, int axis) { return {args.sliding, axis, args.images, args.pooled}; }

}  // namespace

void CudaBackend::max_pool(const MaxPoolArgs& args) {
  const Pixels pixels(args.pooled);
  with_floating_type(args.images.dtype, [&]<class T>(T) {
    for_each("max_pool", pixels.threads(),
             MaxPool<T>{args.pooled.as<T>(), args.positions.as<int32_t>(), args.images.as<T>(), pooling_slide(args, 0),
                        pooling_slide(args, 1), pixels});
  });
}

void CudaBackend::max_pool_backward(const MaxPoolArgs& args) {
  const Pixels pixels(args.images);
  with_floating_type(args.images.dtype, [&]<class T>(T) {
    for_each("max_pool_backward", pixels.threads(),
             MaxPoolBackward<T>{args.images.as<T>(), args.pooled.as<T>(), args.positions.as<int32_t>(),
                                pooling_slide(args, 0), pooling_slide(args, 1), pixels});
  });
}

}  // namespace flashgrad::detail::cuda
