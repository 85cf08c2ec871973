// Linear attention, a chunk of tokens at a time. docs/derivations.md derives it under the same names. This is the
// general kernel, for any dtype and size; cuda/recurrent/chunked.cu has faster ones for 16 bits. Forward saves the
// state before each chunk, and backward recomputes the rest.
//
// It is written once, for an Executor: one CPU thread with its vectors, or one GPU block. An executor has these
// functions, and each has finished when it returns:
//
//   take(rows, columns)                  a new Grid, full of zeros
//   each(rows, columns, f)               f(i, j) for every element, in any order
//   down(rows, columns, f)               the same, but each column's rows in order
//   row_sums(rows, columns, f, use)      use(i, the sum of f(i, j) over j)
//   invert_unit_lower(inverse, below)    the inverse of 1 + below, which is zero from its diagonal up
//   multiply(c, a, b), add_matmul(...)   c = a b, and c += a b; a and b may be `transposed()`
#pragma once

#include "math.h"

#ifdef __CUDACC__
#define FG_ON_EXECUTOR __device__ __forceinline__
#else
#define FG_ON_EXECUTOR inline
#endif

namespace flashgrad::detail::recurrent {

inline constexpr int chunk = 32;

/// [batch, heads, time, size], with a last stride of 1.
struct Sequences {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
};

/// "Wide" arrays are contiguous. Those marked optional may be null.
struct Problem {
  Sequences q, k, v;
  const void *log_decay, *beta;  ///< optional, wide [batch, heads, time]
  const void* first_state;       ///< optional, wide [batch, heads, size, value_size]
  void* last_state;
  void* states;  ///< optional, wide [batch, heads, chunks, size, value_size]: the state before each chunk
  Sequences out;
  int64_t batches, heads, time;
  int size, value_size;
  double scale;
  /// The columns of v are independent, so an executor may take a slice of them. The gradients that sum over those
  /// columns then have one wide copy for each slice, `slices` arrays in a row.
  int slice, slices;

  // For backward only.
  Sequences dout, dv;
  void *dq, *dk;             ///< contiguous
  void *dlog_decay, *dbeta;  ///< optional
  const void* dlast_state;   ///< optional
  void* dfirst_state;        ///< optional
};

/// A matrix in an executor's fast memory. Both of its sizes are multiples of 16, with zeros for padding.
template <class W, bool Transposed = false>
struct Grid {
  W* data;
  int rows, columns, pitch;

  // The row is found first, since a compiler does not vectorise over an index that may wrap.
  FG_PORTABLE W* row(int i) const { return data + static_cast<int64_t>(i * pitch); }
  FG_PORTABLE W& operator()(int i, int j) const { return Transposed ? row(j)[i] : row(i)[j]; }
  FG_PORTABLE Grid<W, !Transposed> transposed() const { return {data, columns, rows, pitch}; }
};

FG_PORTABLE constexpr int padded(int size) { return ceil_div(size, 16) * 16; }

/// One head's slice of the values. T is the stored type.
template <class T, class Executor>
class Head {
 public:
  using W = Wide<T>;

  FG_ON_EXECUTOR Head(const Problem& p, Executor& executor, int64_t index, int slice)
      : p_(p),
        exec_(executor),
        index_(index),
        slice_(slice),
        first_column_(slice * p.slice),
        columns_(p.value_size - first_column_ < p.slice ? p.value_size - first_column_ : p.slice) {}

  FG_ON_EXECUTOR void forward() {
    load_state(state_, p_.first_state, index_);
    for (int64_t number = 0; number < chunks(); ++number) {
      if (p_.states != nullptr) store_state(state_, p_.states, index_ * chunks() + number);
      prepare(number);
      exec_.multiply(spare_, q_, state_);
      scale_rows(spare_, spare_, since_start_);
      exec_.add_matmul(spare_, reads_, writes_);
      store(spare_, at(p_.out, first_column_), p_.out.row_stride, columns_);

      scale_rows(spare_, writes_, until_end_);
      decay(state_);
      exec_.add_matmul(state_, k_.transposed(), spare_);
    }
    store_state(state_, p_.last_state, index_);
  }

  FG_ON_EXECUTOR void backward() {
    const Gradients d{exec_.take(size(), values()),
                      exec_.take(chunk, values()),
                      exec_.take(chunk, values()),
                      exec_.take(chunk, chunk),
                      exec_.take(chunk, chunk),
                      exec_.take(chunk, size()),
                      exec_.take(chunk, size()),
                      &per_token_(4, 0),
                      &per_token_(5, 0),
                      &per_token_(6, 0)};
    load_state(d.state, p_.dlast_state, index_);
    for (int64_t number = chunks() - 1; number >= 0; --number) {
      load_state(state_, p_.states, index_ * chunks() + number);
      prepare(number);
      load(d.out, p_.dout, first_column_, columns_, 1);
      differentiate_values(d);
      differentiate_queries(d);
      differentiate_keys(d);
      if (p_.dlog_decay != nullptr) differentiate_decays(d);

      decay(d.state);
      scale_rows(spare_, d.out, since_start_);
      exec_.add_matmul(d.state, q_.transposed(), spare_);
      if (!erases()) continue;
      exec_.each(chunk, values(), [s = spare_, du = d.u, since = since_start_, beta = beta_](int i, int j) {
        s(i, j) = -since[i] * beta[i] * du(i, j);
      });
      exec_.add_matmul(d.state, k_.transposed(), spare_);
    }
    if (p_.dfirst_state != nullptr) store_state(d.state, p_.dfirst_state, index_);
  }

 private:
  struct Gradients {
    Grid<W> state, out, u;
    Grid<W> reads, erases;              ///< each already times `between`
    Grid<W> k, other;                   ///< `other` is the gradient of q, and then that of e = beta k
    W *since_start, *until_end, *beta;  ///< the first two are multiplied by their own values
  };

  FG_ON_EXECUTOR int64_t chunks() const { return ceil_div<int64_t>(p_.time, chunk); }
  FG_ON_EXECUTOR int size() const { return padded(p_.size); }
  FG_ON_EXECUTOR int values() const { return padded(columns_); }
  FG_ON_EXECUTOR bool erases() const { return p_.beta != nullptr; }
  /// Decays this small become 0, since multiplying by them would give subnormals, which are slow.
  static FG_ON_EXECUTOR W flushed(W x) { return x < W(sizeof(W) == 4 ? 1e-24 : 1e-200) ? W(0) : x; }

  /// What both passes compute from a chunk and the state before it. Tokens past the end change nothing.
  FG_ON_EXECUTOR void prepare(int64_t number) {
    first_ = number * chunk;
    rows_ = static_cast<int>(p_.time - first_ < chunk ? p_.time - first_ : chunk);
    load(q_, p_.q, 0, p_.size, static_cast<W>(p_.scale));
    load(k_, p_.k, 0, p_.size, 1);
    load(v_, p_.v, first_column_, columns_, 1);
    exec_.each(1, chunk, [&](int, int t) {
      const int64_t token = index_ * p_.time + first_ + t;
      gate_[t] =
          t < rows_ && p_.log_decay != nullptr ? flushed(math::exp(static_cast<const W*>(p_.log_decay)[token])) : 1;
      beta_[t] = t < rows_ && erases() ? static_cast<const W*>(p_.beta)[token] : 0;
    });
    // This multiplies gates, and never subtracts sums of their logarithms, which a gate of 0 would make NaN.
    exec_.down(chunk, chunk, [between = between_, gate = gate_](int i, int j) {
      const W before = flushed(between(i > 0 ? i - 1 : 0, j) * gate[i]);
      between(i, j) = j < i ? before : j == i ? W(1) : W(0);
    });
    exec_.each(1, chunk, [&](int, int t) {
      since_start_[t] = flushed(between_(t, 0) * gate_[0]);
      until_end_[t] = between_(chunk - 1, t);
    });
    exec_.multiply(reads_, q_, k_.transposed());
    mask(reads_);
    if (!erases()) return;

    // Each write depends on those before it: (1 + erases) writes = u. The inverse solves that triangular system.
    exec_.multiply(erases_, k_, k_.transposed());
    exec_.each(chunk, chunk, [e = erases_, between = between_, beta = beta_](int i, int j) {
      e(i, j) = j < i ? e(i, j) * between(i, j) * beta[i] : W(0);
    });
    exec_.invert_unit_lower(inverse_, erases_);
    exec_.multiply(spare_, k_, state_);
    exec_.each(chunk, values(), [s = spare_, v = v_, since = since_start_, beta = beta_](int i, int j) {
      s(i, j) = beta[i] * (v(i, j) - since[i] * s(i, j));
    });
    exec_.multiply(writes_, inverse_, spare_);
  }

  FG_ON_EXECUTOR void differentiate_values(const Gradients& d) {
    const Grid<W> dwrites = erases() ? spare_ : d.u;
    exec_.multiply(dwrites, k_, d.state);
    scale_rows(dwrites, dwrites, until_end_);
    exec_.add_matmul(dwrites, reads_.transposed(), d.out);
    if (erases()) {
      exec_.multiply(d.u, inverse_.transposed(), dwrites);
      row_dots(d.beta, d.u, v_, false);
      scale_rows(spare_, d.u, beta_);
    }
    store(dwrites, at(p_.dv, first_column_), p_.dv.row_stride, columns_);

    // From here on, `reads_` holds the gradient of `between` times `between`.
    exec_.multiply(d.reads, d.out, writes_.transposed());
    exec_.each(chunk, chunk, [dreads = d.reads, reads = reads_, between = between_](int i, int j) {
      reads(i, j) *= dreads(i, j);
      dreads(i, j) *= between(i, j);
    });
    if (!erases()) return;
    exec_.multiply(d.erases, d.u, writes_.transposed());
    exec_.each(chunk, chunk, [de = d.erases, e = erases_, both = reads_, between = between_](int i, int j) {
      both(i, j) -= de(i, j) * e(i, j);
      de(i, j) = j < i ? -de(i, j) * between(i, j) : W(0);
    });
  }

  FG_ON_EXECUTOR void differentiate_queries(const Gradients& d) {
    exec_.multiply(d.other, d.out, state_.transposed());
    scale_rows(d.other, d.other, since_start_);
    row_dots(d.since_start, d.other, q_, false);
    exec_.add_matmul(d.other, d.reads, k_);
    store_sum(d.other, p_.dq, static_cast<W>(p_.scale));
  }

  FG_ON_EXECUTOR void differentiate_keys(const Gradients& d) {
    exec_.multiply(d.k, writes_, d.state.transposed());
    scale_rows(d.k, d.k, until_end_);
    row_dots(d.until_end, d.k, k_, false);
    exec_.add_matmul(d.k, d.reads.transposed(), q_);
    if (erases()) {
      exec_.multiply(d.other, d.u, state_.transposed());
      exec_.each(chunk, size(), [de = d.other, since = since_start_](int i, int j) { de(i, j) *= -since[i]; });
      exec_.row_sums(
          chunk, size(), [de = d.other, k = k_](int i, int j) { return de(i, j) * k(i, j); },
          [&](int i, W sum) { d.since_start[i] += beta_[i] * sum; });
      exec_.add_matmul(d.other, d.erases, k_);
      row_dots(d.beta, d.other, k_, true);
      store_per_token(p_.dbeta, [&](int t) { return d.beta[t]; });
      scale_rows(d.erases, d.erases, beta_);
      exec_.add_matmul(d.k, d.erases.transposed(), k_);
      exec_.each(chunk, size(),
                 [dk = d.k, de = d.other, beta = beta_](int i, int j) { dk(i, j) += beta[i] * de(i, j); });
    }
    store_sum(d.k, p_.dk, 1);
  }

  /// A path is a product of consecutive gates. The gradient of a token's log_decay sums over the paths that contain its
  /// gate. Adding up just those cancels nothing, and gives exactly 0 where the gate is 0.
  FG_ON_EXECUTOR void differentiate_decays(const Gradients& d) {
    // Paths from the state before the chunk to the one after it join those that end at its last token.
    exec_.row_sums(
        size(), values(), [s = state_, ds = d.state](int i, int j) { return s(i, j) * ds(i, j); },
        [&](int i, W sum) { d.other(0, i) = sum; });
    exec_.row_sums(
        1, size(), [sums = d.other](int, int j) { return sums(0, j); },
        [&](int, W sum) { d.since_start[chunk - 1] += since_start_[chunk - 1] * sum; });
    // Row t becomes, for each earlier token, its paths to the tokens from t on and to the chunk's end.
    exec_.down(chunk, chunk, [paths = reads_, to_end = d.until_end](int from_end, int j) {
      const int i = chunk - 1 - from_end;
      paths(i, j) += from_end == 0 ? to_end[j] : paths(i + 1, j);
    });
    exec_.row_sums(
        chunk, chunk,
        [paths = reads_, from_start = d.since_start](int t, int j) {
          const W earlier = paths(t, j), later = from_start[j];
          return j < t ? earlier : later;
        },
        [&](int t, W sum) { gate_[t] = sum; });
    store_per_token(p_.dlog_decay, [&](int t) { return gate_[t]; });
  }

  // ---- Elementwise steps ----

  FG_ON_EXECUTOR void scale_rows(Grid<W> to, Grid<W> from, const W* factors) const {
    exec_.each(chunk, to.columns, [=](int i, int j) { to(i, j) = from(i, j) * factors[i]; });
  }
  FG_ON_EXECUTOR void mask(Grid<W> products) const {
    exec_.each(chunk, chunk, [products, between = between_](int i, int j) {
      products(i, j) = j <= i ? products(i, j) * between(i, j) : W(0);
    });
  }
  FG_ON_EXECUTOR void decay(Grid<W> state) const {
    exec_.each(size(), values(), [state, gate = since_start_[chunk - 1]](int i, int j) { state(i, j) *= gate; });
  }
  FG_ON_EXECUTOR void row_dots(W* to, Grid<W> a, Grid<W> b, bool adds) const {
    exec_.row_sums(
        chunk, a.columns, [=](int i, int j) { return a(i, j) * b(i, j); },
        [=](int i, W sum) { to[i] = adds ? to[i] + sum : sum; });
  }

  // ---- To and from the tensors ----

  FG_ON_EXECUTOR T* at(const Sequences& x, int column) const {
    return static_cast<T*>(x.data) + index_ / p_.heads * x.batch_stride + index_ % p_.heads * x.head_stride +
           first_ * x.row_stride + column;
  }
  FG_ON_EXECUTOR void load(Grid<W> to, const Sequences& x, int first_column, int columns, W factor) const {
    exec_.each(rows_, columns, [=, from = at(x, first_column), stride = x.row_stride](int i, int j) {
      to(i, j) = factor * convert<W>(from[i * stride + j]);
    });
    if (rows_ < chunk) exec_.each(chunk - rows_, columns, [to, first = rows_](int i, int j) { to(first + i, j) = 0; });
  }
  template <class Stored>
  FG_ON_EXECUTOR void store(Grid<W> from, Stored* to, int64_t stride, int columns, W factor = 1) const {
    exec_.each(rows_, columns, [=](int i, int j) { to[i * stride + j] = convert<Stored>(factor * from(i, j)); });
  }
  /// The first token of the chunk, in this slice's copy of a gradient.
  FG_ON_EXECUTOR int64_t token_in_slice() const { return (slice_ * p_.batches * p_.heads + index_) * p_.time + first_; }
  FG_ON_EXECUTOR void store_sum(Grid<W> from, void* to, W factor) const {
    const int64_t first = token_in_slice() * p_.size;
    if (p_.slices > 1) return store(from, static_cast<W*>(to) + first, p_.size, p_.size, factor);
    store(from, static_cast<T*>(to) + first, p_.size, p_.size, factor);
  }
  template <class Value>
  FG_ON_EXECUTOR void store_per_token(void* to, Value value) const {
    exec_.each(1, rows_, [&, first = static_cast<W*>(to) + token_in_slice()](int, int t) { first[t] = value(t); });
  }
  FG_ON_EXECUTOR int64_t state_offset(int64_t number) const { return number * p_.size * p_.value_size + first_column_; }
  FG_ON_EXECUTOR void load_state(Grid<W> to, const void* all, int64_t number) const {
    if (all == nullptr) return;
    exec_.each(p_.size, columns_,
               [to, from = static_cast<const W*>(all) + state_offset(number), stride = int64_t{p_.value_size}](
                   int i, int j) { to(i, j) = from[i * stride + j]; });
  }
  FG_ON_EXECUTOR void store_state(Grid<W> from, void* all, int64_t number) const {
    exec_.each(p_.size, columns_,
               [from, to = static_cast<W*>(all) + state_offset(number), stride = int64_t{p_.value_size}](int i, int j) {
                 to[i * stride + j] = from(i, j);
               });
  }

  const Problem& p_;
  Executor& exec_;
  const int64_t index_;
  const int slice_, first_column_, columns_;
  int64_t first_ = 0;  ///< the chunk's first token
  int rows_ = 0;

  // The most used come first, since an executor's fastest memory may not hold all.
  const Grid<W> per_token_ = exec_.take(16, chunk);
  W *const gate_ = &per_token_(0, 0), *const beta_ = &per_token_(1, 0);
  W *const since_start_ = &per_token_(2, 0), *const until_end_ = &per_token_(3, 0);
  const Grid<W> between_ = exec_.take(chunk, chunk);  ///< the decay from token j to token i
  const Grid<W> reads_ = exec_.take(chunk, chunk);    ///< how much query i sees of write j
  const Grid<W> erases_ = exec_.take(chunk, chunk), inverse_ = exec_.take(chunk, chunk);
  const Grid<W> k_ = exec_.take(chunk, size()), state_ = exec_.take(size(), values());
  const Grid<W> spare_ = exec_.take(chunk, values()), v_ = exec_.take(chunk, values());
  const Grid<W> writes_ = erases() ? exec_.take(chunk, values()) : v_;
  const Grid<W> q_ = exec_.take(chunk, size());
};

/// The most elements that a Head takes, for rows that are `gap` longer than their columns.
FG_PORTABLE constexpr int64_t elements_taken(int size, int slice, int gap, bool backward) {
  const int64_t keys = padded(size) + gap, values = padded(slice) + gap, square = chunk + gap;
  const int64_t forward = 16 * square + chunk * (4 * square + 2 * keys + 3 * values) + padded(size) * values;
  return forward + (backward ? chunk * (2 * square + 2 * keys + 2 * values) + padded(size) * values : 0);
}

}  // namespace flashgrad::detail::recurrent
