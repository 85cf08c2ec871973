// Layer and RMS normalisation, with the residual sum and its dropout.
#include <cmath>

#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// An optional weight or bias, or else `neutral` values, so that the loops need no cases.
template <class T>
std::vector<T> values_or(const View& view, int64_t width, T neutral) {
  return view ? std::vector<T>(view.as<T>(), view.as<T>() + width) : std::vector<T>(width, neutral);
}

template <class T>
void normalize_rows(const NormArgs& args, int64_t begin, int64_t end) {
  const int64_t width = args.x.shape[1];
  const std::vector<T> weight = values_or<T>(args.weight, width, 1);
  const std::vector<T> bias = values_or<T>(args.bias, width, 0);
  Rows<T> xs(args.x, width);
  Rows<T> branches(args.branch, width);
  Rows<T> sums(args.sum, width);
  Rows<T> outs(args.out, width);

  for (int64_t row = begin; row < end; ++row) {
    const T* x = xs.read(row);
    if (args.branch) {
      T* sum = sums.target(row);
      const T* branch = branches.read(row);
      if (args.dropout.active()) {
        drop_row(args.dropout, row * width, width, sum, branch);
        branch = sum;
      }
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) sum[i] = x[i] + branch[i];
      sums.write(row, sum);
      x = sums.read(row);
    }
    // Subtracting one of the row's own values first avoids cancellation in the variance when the mean is large.
    const T origin = args.rms || width == 0 ? 0 : x[0];
    const auto from_origin = [&](auto at) { return at(x, origin) - Lanes<T>::broadcast(origin); };
    const T mean = args.rms ? 0 : origin + sum_of<T>(width, from_origin) / width;
    const auto squared_distance = [&](auto at) {
      const Lanes<T> distance = at(x, mean) - Lanes<T>::broadcast(mean);
      return distance * distance;
    };
    const T variance = sum_of<T>(width, squared_distance) / width;
    const T inverse = 1 / std::sqrt(variance + static_cast<T>(args.eps));
    args.statistics.as<T>()[2 * row] = mean;
    args.statistics.as<T>()[2 * row + 1] = inverse;

    T* out = outs.target(row);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * inverse * weight[i] + bias[i];
    outs.write(row, out);
  }
}

// With n the normalised row and g = dout * weight: dx = (g - mean(g) - n * mean(g * n)) / deviation. RMS normalisation
// subtracts no mean, and so has no mean(g).
template <class T>
void differentiate_rows(const NormBackwardArgs& args, int64_t begin, int64_t end, T* dweight, T* dbias) {
  const int64_t width = args.x.shape[1];
  const std::vector<T> weight = values_or<T>(args.weight, width, 1);
  const std::vector<T> zeros(width);
  Rows<T> xs(args.x, width);
  Rows<T> douts(args.dout, width);
  Rows<T> dsums(args.dsum, width);
  Rows<T> dxs(args.dx, width);
  Rows<T> dbranches(args.dbranch, width);

  for (int64_t row = begin; row < end; ++row) {
    const T* x = xs.read(row);
    const T* dout = douts.read(row);
    const T* dsum = args.dsum ? dsums.read(row) : zeros.data();
    const T mean = args.statistics.as<T>()[2 * row];
    const T inverse = args.statistics.as<T>()[2 * row + 1];
    const auto scaled = [&](auto at) { return at(dout) * at(weight.data()); };
    const auto centered = [&](auto at) { return at(x) - Lanes<T>::broadcast(mean); };
    const T along_ones = args.rms ? 0 : sum_of<T>(width, scaled) / width;
    const T along_row = sum_of<T>(width, [&](auto at) { return scaled(at) * centered(at); }) * inverse / width;

    T* dx = dxs.target(row);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const T normalized = (x[i] - mean) * inverse;
      dweight[i] += dout[i] * normalized;
      dbias[i] += dout[i];
      dx[i] = (dout[i] * weight[i] - along_ones - normalized * along_row) * inverse + dsum[i];
    }
    dxs.write(row, dx);
    if (args.dbranch) {
      T* dbranch = dbranches.target(row);
      drop_row(args.dropout, row * width, width, dbranch, dx);
      dbranches.write(row, dbranch);
    }
  }
}

}  // namespace

void CpuBackend::norm(const NormArgs& args) {
  with_compute_type(args.x.dtype, [&]<class T>(T) {
    parallel_for(args.x.shape[0], args.x.shape[1],
                 [&](int64_t begin, int64_t end) { normalize_rows<T>(args, begin, end); });
  });
}

void CpuBackend::norm_backward(const NormBackwardArgs& args) {
  const int64_t rows = args.x.shape[0];
  const int64_t width = args.x.shape[1];
  const int parts = part_count(rows, width);
  with_compute_type(args.x.dtype, [&]<class T>(T) {
    std::vector<std::vector<T>> shares(parts);
    parallel_parts(parts, [&](int part) {
      std::vector<T>& share = shares[part];
      // The padding keeps two threads' sums out of one cache line.
      share.resize(2 * width + 32);
      differentiate_rows<T>(args, rows * part / parts, rows * (part + 1) / parts, share.data(), share.data() + width);
    });
    T* total = shares[0].data();
    for (int part = 1; part < parts; ++part) add_to(total, shares[part].data(), 2 * width);
    if (args.dweight) std::copy_n(total, width, args.dweight.as<T>());
    if (args.dbias) std::copy_n(total + width, width, args.dbias.as<T>());
  });
}

}  // namespace flashgrad::detail::cpu
