#include <cmath>

#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// `direction` is 1, or -1 for the inverse rotation.
template <class T>
void rotate(T* out, const T* in, const T* cos_sin, int64_t half, T scale, T direction) {
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const T cosine = cos_sin[i] * scale;
    const T sine = cos_sin[half + i] * scale * direction;
    out[i] = in[i] * cosine - in[half + i] * sine;
    out[half + i] = in[i] * sine + in[half + i] * cosine;
  }
}

template <class T>
void rotate_heads(const RotaryArgs& args, int64_t begin, int64_t end) {
  const int64_t times = args.x.shape[1];
  const int64_t heads = args.x.shape[2];
  const int64_t size = args.x.shape[3];
  const View& source = args.dout ? args.dout : args.x;
  std::vector<T> scratch(3 * size);

  for (int64_t step = begin; step < end; ++step) {
    const T* cos_sin = args.cos_sin.as<T>() + step % times * size;
    for (int64_t head = 0; head < heads; ++head) {
      const auto start = [&](const View& view) { return offset_of(view, step, 2) + head * view.strides[2]; };
      const T* in = read_row(source, start(source), 1, size, scratch.data());
      if (head >= args.rotated_heads) {
        write_row(args.out, start(args.out), 1, size, in);
        continue;
      }
      const T* x = read_row(args.x, start(args.x), 1, size, &scratch[size]);
      const T mean_square = args.normalize ? sum_of<T>(size, [&](auto at) { return at(x) * at(x); }) / size : 0;
      const T inverse = args.normalize ? 1 / std::sqrt(mean_square + static_cast<T>(args.eps)) : 1;
      T* out = row_target(args.out, start(args.out), 1, &scratch[2 * size]);
      rotate<T>(out, in, cos_sin, size / 2, inverse, args.dout ? -1 : 1);
      if (args.dout && args.normalize) {
        const T along = sum_of<T>(size, [&](auto at) { return at(out) * at(x); }) * inverse * inverse / size;
        for (int64_t i = 0; i < size; ++i) out[i] -= x[i] * along;
      }
      write_row(args.out, start(args.out), 1, size, out);
    }
  }
}

}  // namespace

void CpuBackend::rotary(const RotaryArgs& args) {
  const Shape& shape = args.x.shape;
  with_compute_type(args.x.dtype, [&]<class T>(T) {
    parallel_for(shape[0] * shape[1], shape[2] * shape[3],
                 [&](int64_t begin, int64_t end) { rotate_heads<T>(args, begin, end); });
  });
}

}  // namespace flashgrad::detail::cpu
