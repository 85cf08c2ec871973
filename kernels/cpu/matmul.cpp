// Each thread multiplies a share of the output on its own, which beats a threaded BLAS at a small model's sizes and
// leaves that share in the thread's cache for the bias and the activation.
#include <Eigen/Core>

#include "../matmul_fallbacks.h"
#include "parallel.h"
#include "rows.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef EIGEN_USE_BLAS
extern "C" int openblas_get_parallel();
extern "C" void openblas_set_num_threads(int count);
#endif

namespace flashgrad::detail::cpu {
namespace {

/// Keeps OpenBLAS from starting threads while it lives.
class SerialBlas {
 public:
  SerialBlas() {
#ifdef EIGEN_USE_BLAS
    constexpr int own_threads = 1;
    static const bool once = (openblas_get_parallel() == own_threads ? openblas_set_num_threads(1) : void(), true);
    static_cast<void>(once);
#endif
#ifdef _OPENMP
    omp_set_num_threads(1);
#endif
  }
#ifdef _OPENMP
  ~SerialBlas() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
#endif
};

template <class T, int Order>
using Matrix =
    Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Order>, Eigen::Unaligned, Eigen::OuterStride<>>;

struct Range {
  int64_t first;
  int64_t count;
};

/// Calls `visit` with part of one matrix of `view`, in whichever order it is stored.
template <class T, class Visit>
void with_block(const View& view, int64_t batch, Range rows, Range columns, Visit visit) {
  T* start = view.as<T>() + batch * view.strides[0] + rows.first * view.strides[1] + columns.first * view.strides[2];
  if (view.strides[2] == 1 && view.strides[1] >= view.shape[2]) {
    visit(Matrix<T, Eigen::RowMajor>(start, rows.count, columns.count, Eigen::OuterStride<>(view.strides[1])));
  } else {
    visit(Matrix<T, Eigen::ColMajor>(start, rows.count, columns.count, Eigen::OuterStride<>(view.strides[2])));
  }
}

bool has_epilogue(const MatmulArgs& args) { return args.bias || args.activated || args.slope_at; }

template <class T>
void multiply_block(const MatmulArgs& args, int64_t batch, Range rows, Range columns) {
  const int64_t n = args.out.shape[2];
  const int64_t start = (batch * args.out.shape[1] + rows.first) * n + columns.first;
  Matrix<T, Eigen::RowMajor> out(args.out.as<T>() + start, rows.count, columns.count, Eigen::OuterStride<>(n));
  if (args.beta == 0) {
    out.setZero();
  } else if (args.beta != 1) {
    out *= static_cast<T>(args.beta);
  }

  const Range inner = {0, args.a.shape[2]};
  with_block<T>(args.a, batch, rows, inner, [&](const auto& a) {
    with_block<T>(args.b, batch, inner, columns,
                  [&](const auto& b) { out.noalias() += static_cast<T>(args.alpha) * a * b; });
  });

  for (int64_t row = 0; row < rows.count && has_epilogue(args); ++row) {
    T* values = &out(row, 0);
    const int64_t at = start + row * n;
    if (args.bias) add_to(values, args.bias.as<T>() + columns.first, columns.count);
    if (args.activated) apply_formula<T>(args.activation, columns.count, args.activated.as<T>() + at, values);
    if (args.slope_at) apply_formula<T>(args.activation, columns.count, values, values, args.slope_at.as<T>() + at);
  }
}

/// A band of the output stays in the second-level cache while it is cleared, summed into and activated. Each band packs
/// b again, which only pays while b is small.
template <class T>
void multiply_in_bands(const MatmulArgs& args, int64_t batch, Range rows, Range columns) {
  constexpr int64_t cached_elements = 65536;
  const bool pays = args.a.shape[2] * columns.count <= cached_elements;
  const int64_t band = pays ? std::max<int64_t>(cached_elements / columns.count, 128) : rows.count;
  for (int64_t done = 0; done < rows.count; done += band) {
    multiply_block<T>(args, batch, {rows.first + done, std::min(band, rows.count - done)}, columns);
  }
}

/// For a weight's gradient, whose inner dimension runs over the rows of two activations. Each thread takes the rows
/// that it has worked on in the ops before, and the partial products are summed, which moves far less between caches.
template <class T>
void multiply_by_depth(const MatmulArgs& args, int threads) {
  const int64_t depth = args.a.shape[2];
  const int64_t size = args.out.numel();
  const Buffer partials(Device::cpu, (threads - 1) * size * sizeof(T));
  parallel_parts(threads, [&](int part) {
    const int64_t first = depth * part / threads;
    MatmulArgs share = args;
    share.a.data = args.a.as<T>() + first * args.a.strides[2];
    share.b.data = args.b.as<T>() + first * args.b.strides[1];
    share.a.shape[2] = share.b.shape[1] = depth * (part + 1) / threads - first;
    if (part > 0) {
      share.out.data = partials.data<T>() + (part - 1) * size;
      share.beta = 0;
    }
    multiply_block<T>(share, 0, {0, args.out.shape[1]}, {0, args.out.shape[2]});
  });
  parallel_for(size, threads, [&](int64_t begin, int64_t end) {
    for (int part = 1; part < threads; ++part) {
      add_to(args.out.as<T>() + begin, partials.data<T>() + (part - 1) * size + begin, end - begin);
    }
  });
}

template <class T>
void multiply(const MatmulArgs& args) {
  const int64_t batches = args.out.shape[0];
  const int64_t m = args.out.shape[1];
  const int64_t n = args.out.shape[2];
  // A multiply-add costs far less than an elementwise kernel's element.
  const int threads = part_count(batches * std::max(m, n), std::min(m, n) * args.a.shape[2] / 8);
  const SerialBlas serial;
  const int64_t depth = args.a.shape[2];
  const bool is_deep = depth > std::max(m, n) && depth >= 64 * threads && threads * m * n < depth * (m + n);
  if (is_deep && threads > 1 && batches == 1 && !has_epilogue(args)) return multiply_by_depth<T>(args, threads);

  const bool by_rows = 4 * m >= n;
  const int64_t length = by_rows ? m : n;
  const int64_t shares =
      batches % threads == 0 || batches > 4 * int64_t{threads} ? 1 : std::min<int64_t>(threads, length);

  parallel_parts(threads, [&](int part) {
    for (int64_t item = batches * shares * part / threads; item < batches * shares * (part + 1) / threads; ++item) {
      const int64_t first = length * (item % shares) / shares;
      const Range share = {first, length * (item % shares + 1) / shares - first};
      multiply_in_bands<T>(args, item / shares, by_rows ? share : Range{0, m}, by_rows ? Range{0, n} : share);
    }
  });
}

}  // namespace

void CpuBackend::matmul(const MatmulArgs& args) {
  if (args.a.dtype == float64) return multiply<double>(args);
  if (args.a.dtype == float32) return multiply<float>(args);
  multiply_in_float32(*this, Device::cpu, args);
}

}  // namespace flashgrad::detail::cpu
