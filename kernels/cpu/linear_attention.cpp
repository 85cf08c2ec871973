// Linear attention on the CPU. A thread takes whole heads, with a chunk and the state in its cache, so a call uses at
// most batch x heads threads.
#include <utility>

#include "../backend/backend.h"
#include "../backend/recurrent_problem.h"
#include "attention/tile.h"
#include "parallel.h"

namespace flashgrad::detail::cpu {
namespace {

using recurrent::Grid;

template <class W>
class CpuExecutor {
 public:
  CpuExecutor(const recurrent::Problem& p, bool backward)
      : spare_(recurrent::padded(p.size) * std::max(recurrent::padded(p.slice), recurrent::chunk) +
               recurrent::chunk * recurrent::padded(p.slice)),
        memory_(Device::cpu, (spare_ + recurrent::elements_taken(p.size, p.slice, 0, backward)) * sizeof(W)) {}

  void clear() { taken_ = spare_; }
  Grid<W> take(int rows, int columns) {
    W* data = memory_.data<W>() + std::exchange(taken_, taken_ + int64_t{rows} * columns);
    std::fill_n(data, rows * columns, W(0));
    return {data, rows, columns, columns};
  }

  template <class F>
  static void each(int rows, int columns, F f) {
    for (int i = 0; i < rows; ++i) {
#pragma omp simd
      for (int j = 0; j < columns; ++j) f(i, j);
    }
  }
  template <class F>
  static void down(int rows, int columns, F f) {
    each(rows, columns, f);
  }
  template <class F, class Use>
  static void row_sums(int rows, int columns, F f, Use use) {
    for (int i = 0; i < rows; ++i) {
      W terms[256];  // the largest size
#pragma omp simd
      for (int j = 0; j < columns; ++j) terms[j] = f(i, j);
      Lanes<W> sums(0);
      for (int j = 0; j < columns; j += Lanes<W>::count) sums = sums + Lanes<W>::load(terms + j);
      use(i, sums.sum());
    }
  }

  static void invert_unit_lower(Grid<W> inverse, Grid<W> below) {
    using L = Lanes<W>;
    each(inverse.rows, inverse.columns, [=](int i, int j) { inverse(i, j) = i == j ? 1 : 0; });
    for (int m = 0; m + 1 < inverse.rows; ++m) {
      for (int j = 0; j <= m; j += L::count) {
        const L finished = L::load(&inverse(m, j));
        for (int i = m + 1; i < inverse.rows; ++i)
          (L::load(&inverse(i, j)) - L::broadcast(below(i, m)) * finished).store(&inverse(i, j));
      }
    }
  }

  template <bool A, bool B>
  void multiply(Grid<W> c, Grid<W, A> a, Grid<W, B> b, bool adds = false) const {
    if constexpr (B) transpose(memory_.data<W>(), b.columns, b.data, b.pitch, b.columns, b.rows);
    TileMatmul<W>{c.data,
                  a.data,
                  A ? 1 : a.pitch,
                  A ? a.pitch : 1,
                  B ? memory_.data<W>() : b.data,
                  c.rows,
                  b.rows,
                  c.columns,
                  adds,
                  1,
                  false}
        .run();
  }
  template <bool A, bool B>
  void add_matmul(Grid<W> c, Grid<W, A> a, Grid<W, B> b) const {
    multiply(c, a, b, true);
  }

 private:
  int64_t spare_;  ///< the elements reserved at the start for transposing a right operand
  Buffer memory_;
  int64_t taken_ = 0;
};

template <bool Backward>
void run_heads(const recurrent::Problem& p, DType dtype) {
  with_floating_type(dtype, [&]<class T>(T) {
    parallel_for(p.batches * p.heads, p.time * p.size * p.value_size / 4, [&](int64_t begin, int64_t end) {
      CpuExecutor<Wide<T>> executor(p, Backward);
      for (int64_t index = begin; index < end; ++index) {
        executor.clear();
        recurrent::Head<T, CpuExecutor<Wide<T>>> head(p, executor, index, 0);
        Backward ? head.backward() : head.forward();
      }
    });
  });
}

/// A single token, as in decoding: the recurrence itself, in two passes over the state.
template <class W>
void take_token(const LinearAttentionArgs& a, int64_t head, W* scratch) {
  const int64_t size = a.q.shape[3], values = a.v.shape[3];
  const auto row = [&](const View& view, W* workspace) {
    return read_row(view, offset_of(view, head, 2), 1, view.shape[3], workspace);
  };
  const W *q = row(a.q, scratch), *k = row(a.k, scratch + size), *v = row(a.v, scratch + 2 * size);
  W *write = scratch + 2 * size + values, *out = write + values;
  W* state = a.last_state.as<W>() + head * size * values;
  const W* before = a.first_state ? a.first_state.as<W>() + head * size * values
                                  : std::fill_n(state, size * values, W(0)) - size * values;
  const W gate = a.log_decay ? std::exp(a.log_decay.as<W>()[head]) : 1;

  std::copy_n(v, values, write);
  if (a.beta) {
    CpuExecutor<W>::each(static_cast<int>(size), static_cast<int>(values),
                         [=](int i, int j) { write[j] -= gate * k[i] * before[i * values + j]; });
    for (int64_t j = 0; j < values; ++j) write[j] *= a.beta.as<W>()[head];
  }
  std::fill_n(out, values, W(0));
  CpuExecutor<W>::each(static_cast<int>(size), static_cast<int>(values),
                       [=, scale = static_cast<W>(a.scale)](int i, int j) {
                         state[i * values + j] = gate * before[i * values + j] + k[i] * write[j];
                         out[j] += scale * q[i] * state[i * values + j];
                       });
  write_row(a.out, offset_of(a.out, head, 2), 1, values, out);
}

}  // namespace

int64_t CpuBackend::linear_attention_kept_bytes(const LinearAttentionArgs& args) {
  return recurrent::states_bytes(args);
}

void CpuBackend::linear_attention(const LinearAttentionArgs& args) {
  const Shape& shape = args.q.shape;
  if (shape[2] > 1 || args.kept) return run_heads<false>(recurrent::problem_of(args, INT32_MAX), args.q.dtype);
  with_compute_type(args.q.dtype, [&]<class W>(W) {
    parallel_for(shape[0] * shape[1], shape[3] * args.v.shape[3], [&](int64_t begin, int64_t end) {
      std::vector<W> scratch(2 * shape[3] + 3 * args.v.shape[3]);
      for (int64_t head = begin; head < end; ++head) take_token(args, head, scratch.data());
    });
  });
}

void CpuBackend::linear_attention_backward(const LinearAttentionBackwardArgs& args) {
  run_heads<true>(recurrent::problem_of(args, INT32_MAX), args.dq.dtype);
}

}  // namespace flashgrad::detail::cpu
