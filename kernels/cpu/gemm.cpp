#include "gemm.h"

#include <dlfcn.h>

#include <Eigen/Core>
#include <climits>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <string_view>

#include "../runtime/machine.h"
#include "../runtime/runtime.h"
#include "lanes.h"
#include "onednn/onednn.h"
#include "parallel.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
using CblasGemm = void(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha, const T* a, int lda,
                       const T* b, int ldb, T beta, T* c, int ldc);

/// Builds of OpenBLAS differ in thread safety, so it is opened on first use and its configuration is checked.
class OpenBlas {
 public:
  OpenBlas() {
#ifdef FLASHGRAD_OPENBLAS_DIR
    // It maps 128 MiB for each caller, also while it loads, and retries for ever if that fails.
    if (address_space_is_limited()) return;
    library_ = dlopen(FLASHGRAD_OPENBLAS_DIR "/libopenblas.so.0", RTLD_LAZY);
    if (library_ == nullptr) library_ = dlopen("libopenblas.so.0", RTLD_LAZY);
#endif
    if (library_ == nullptr) return;
    // A single-threaded build reports no MAX_THREADS, and is not safe to call from two threads.
    const char* most = std::strstr(find<const char*()>("openblas_get_config")(), "MAX_THREADS=");
    if (most == nullptr) return;
    free_places_ = static_cast<int>(std::strtol(std::strchr(most, '=') + 1, nullptr, 10));
    constexpr int own_threads = 1;
    if (find<int()>("openblas_get_parallel")() == own_threads) find<void(int)>("openblas_set_num_threads")(1);
    functions_ = {find<CblasGemm<float>>("cblas_sgemm"), find<CblasGemm<double>>("cblas_dgemm")};
    const std::string_view core = find<const char*()>("openblas_get_corename")();
    is_narrow_ = core == "Haswell" || core == "Zen" || core == "Prescott";
  }

  /// Whether it chose kernels without AVX-512, as a version that is older than the processor does.
  bool is_narrow() const { return is_narrow_; }

  /// Returns false if it cannot.
  template <class T>
  bool multiply(T alpha, const Block<const T>& a, const Block<const T>& b, T beta, const Block<T>& out) {
    CblasGemm<T>* const function = std::get<CblasGemm<T>*>(functions_);
    if (function == nullptr || std::max({a.rows, a.columns, b.columns, a.stride, b.stride, out.stride}) > INT_MAX) {
      return false;
    }
    constexpr int row_major = 101;
    const auto transpose = [](const Block<const T>& x) { return x.by_columns ? 112 : 111; };
    const Place place(*this);
    const LibraryThreads alone(1);
    function(row_major, transpose(a), transpose(b), static_cast<int>(a.rows), static_cast<int>(b.columns),
             static_cast<int>(a.columns), alpha, a.data, static_cast<int>(a.stride), b.data, static_cast<int>(b.stride),
             beta, out.data, static_cast<int>(out.stride));
    return true;
  }

 private:
  /// Limits the number of concurrent callers: more than it was built for overrun its table of buffers.
  struct Place {
    explicit Place(OpenBlas& of) : blas(of) {
      std::unique_lock lock(blas.mutex_);
      blas.freed_.wait(lock, [&] { return blas.free_places_ > 0; });
      --blas.free_places_;
    }
    ~Place() {
      const std::lock_guard lock(blas.mutex_);
      ++blas.free_places_;
      blas.freed_.notify_one();
    }
    OpenBlas& blas;
  };

  template <class Function>
  Function* find(const char* symbol) const {
    return reinterpret_cast<Function*>(dlsym(library_, symbol));
  }

  void* library_ = nullptr;
  std::tuple<CblasGemm<float>*, CblasGemm<double>*> functions_;
  std::mutex mutex_;
  std::condition_variable freed_;
  int free_places_ = 0;
  bool is_narrow_ = false;
};

OpenBlas& open_blas() {
  static auto* const instance = new OpenBlas;
  return *instance;
}

template <int Order, class T>
auto as_eigen(const Block<T>& x) {
  using Matrix = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Order>;
  return Eigen::Map<std::conditional_t<std::is_const_v<T>, const Matrix, Matrix>, Eigen::Unaligned,
                    Eigen::OuterStride<>>(x.data, x.rows, x.columns, Eigen::OuterStride<>(x.stride));
}

template <class T, class Visit>
void in_its_order(const Block<T>& x, Visit visit) {
  x.by_columns ? visit(as_eigen<Eigen::ColMajor>(x)) : visit(as_eigen<Eigen::RowMajor>(x));
}

template <class Half>
Block<const float> widened(const Block<const Half>& x, float* scratch) {
  const int64_t lines = x.by_columns ? x.columns : x.rows, length = x.by_columns ? x.rows : x.columns;
  for (int64_t line = 0; line < lines; ++line) {
    const Half* from = x.data + line * x.stride;
    float* to = scratch + line * length;
    for_lanes<float>(length, [&](int64_t at, auto n) { load_floats(from + at, n).store(to + at, n); });
  }
  return {scratch, x.rows, x.columns, length, x.by_columns};
}

}  // namespace

template <class Half>
requires is_half_type<Half>
void gemm(float alpha, const Block<const Half>& a, const Block<const Half>& b, float beta, const Block<float>& out) {
  if constexpr (same_type<Half, BFloat16>) {
    if (onednn::multiply(alpha, a, b, beta, out)) return;
  }
  // The operands are converted to float32 a block at a time, so that no whole weight is copied.
  constexpr int64_t side = 512;
  const int64_t depth = std::min(side, a.columns);
  const Buffer left(Device::cpu, std::min(side, a.rows) * depth * sizeof(float));
  const Buffer right(Device::cpu, depth * std::min(side, b.columns) * sizeof(float));
  for (int64_t column = 0; column < b.columns; column += side) {
    for (int64_t step = 0; step < a.columns; step += side) {
      const int64_t n = std::min(side, b.columns - column), k = std::min(side, a.columns - step);
      const Block<const float> wide_b = widened(b.part(step, k, column, n), right.data<float>());
      for (int64_t row = 0; row < a.rows; row += side) {
        const int64_t m = std::min(side, a.rows - row);
        gemm<float>(alpha, widened(a.part(row, m, step, k), left.data<float>()), wide_b, step == 0 ? beta : 1,
                    out.part(row, m, column, n));
      }
    }
  }
}

template <class T>
void gemm(T alpha, const Block<const T>& a, const Block<const T>& b, T beta, const Block<T>& out) {
  if constexpr (same_type<T, float>) {
    const bool is_deep = a.columns >= 16;  // an outer product is bound by memory, and OpenBLAS starts sooner
    if (is_deep && open_blas().is_narrow() && onednn::multiply_with_avx512(alpha, a, b, beta, out)) return;
  }
  if (open_blas().multiply(alpha, a, b, beta, out)) return;
  auto result = as_eigen<Eigen::RowMajor>(out);
  if (beta == 0) {
    result.setZero();
  } else if (beta != 1) {
    result *= beta;
  }
  in_its_order(a, [&](const auto& left) {
    in_its_order(b, [&](const auto& right) { result.noalias() += alpha * left * right; });
  });
}

template void gemm(float, const Block<const BFloat16>&, const Block<const BFloat16>&, float, const Block<float>&);
template void gemm(float, const Block<const Float16>&, const Block<const Float16>&, float, const Block<float>&);
template void gemm(float, const Block<const float>&, const Block<const float>&, float, const Block<float>&);
template void gemm(double, const Block<const double>&, const Block<const double>&, double, const Block<double>&);

}  // namespace flashgrad::detail::cpu
