// Interpolation and average pooling. A small first launch tabulates both axes, which keeps their divisions, searches
// and float64 out of the kernel that visits the pixels.
#include "pixels.h"

namespace flashgrad::detail::cuda {
namespace {

template <class W>
struct AxisTable {
  Taps<W>* taps;      ///< of each output
  IndexRun* readers;  ///< of each input; only for the transpose

  FG_DEVICE void fill(const Resampling& axis, int i) const {
    if (i < axis.outputs) taps[i] = axis.taps<W>(i);
    if (i < axis.inputs && readers != nullptr) readers[i] = axis.readers(i);
  }
  FG_DEVICE IndexRun sources_of(int target) const { return readers != nullptr ? readers[target] : taps[target].run; }
  FG_DEVICE W weight(int target, int source) const {
    return readers != nullptr ? taps[source].weight_of(target) : taps[target].weight_of(source);
  }
};

template <class W>
struct TabulateAxes {
  Resampling axes[2];
  AxisTable<W> tables[2];

  FG_DEVICE void operator()(int64_t i) const {
    tables[0].fill(axes[0], static_cast<int>(i));
    tables[1].fill(axes[1], static_cast<int>(i));
  }
};

template <class T>
struct Resample {
  using W = Wide<T>;
  T* out;
  const T* in;
  int in_height, in_width;
  AxisTable<W> down, across;
  Pixels pixels;

  FG_DEVICE void operator()(int64_t thread) const {
    const Pixel pixel = pixels.of(thread);
    const auto from = pixel.in(in, int64_t{in_height} * in_width);
    const IndexRun rows = down.sources_of(pixel.y), columns = across.sources_of(pixel.x);
    PerPlane<W> sums{};
    FG_UNROLL_BY(1)
    for (int y = rows.first; y < rows.end; ++y) {
      PerPlane<W> of_row{};
      FG_UNROLL_BY(1)
      for (int x = columns.first; x < columns.end; ++x) {
        const W weight = across.weight(pixel.x, x);
        const auto values = read_planes(from, y * in_width + x);
        of_row = per_plane([&](int i) { return of_row[i] + weight * values[i]; });
      }
      const W weight = down.weight(pixel.y, y);
      sums = per_plane([&](int i) { return sums[i] + weight * of_row[i]; });
    }
    write_planes(pixel.in(out, pixels.plane_size()), pixels.place(pixel), sums);
  }
};

}  // namespace

void CudaBackend::resample(const ResampleArgs& args) {
  const Resampling &down = args.axes[0], &across = args.axes[1];
  const int64_t longest = std::max({down.inputs, down.outputs, across.inputs, across.outputs});
  const Pixels pixels(args.out);
  with_floating_type(args.in.dtype, [&]<class T>(T) {
    using W = Wide<T>;
    const Buffer taps(Device::cuda, 2 * longest * sizeof(Taps<W>));
    const Buffer readers(Device::cuda, args.transposed ? 2 * longest * sizeof(IndexRun) : 0);
    const auto table = [&](int axis) {
      return AxisTable<W>{taps.data<Taps<W>>() + axis * longest,
                          args.transposed ? readers.data<IndexRun>() + axis * longest : nullptr};
    };
    for_each("resample", longest, TabulateAxes<W>{{down, across}, {table(0), table(1)}});
    for_each("resample", pixels.threads(),
             Resample<T>{args.out.as<T>(), args.in.as<T>(), static_cast<int>(args.in.shape[1]),
                         static_cast<int>(args.in.shape[2]), table(0), table(1), pixels});
  });
}

}  // namespace flashgrad::detail::cuda
