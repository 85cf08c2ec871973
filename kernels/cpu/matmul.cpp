// Each thread multiplies a share of the output on its own, which beats a threaded BLAS at a small model's sizes and
// leaves that share in the thread's cache for the bias and the activation.
#include "../backend/backend.h"
#include "gemm.h"
#include "onednn/onednn.h"
#include "parallel.h"
#include "rows.h"
#include "workspace.h"

namespace flashgrad::detail::cpu {
namespace {

struct Range {
  int64_t first;
  int64_t count;
};

/// Part of one matrix of `view`.
template <class T>
Block<const T> block_of(const View& view, int64_t batch, Range rows, Range columns) {
  const T* start =
      view.as<T>() + batch * view.strides[0] + rows.first * view.strides[1] + columns.first * view.strides[2];
  const bool by_rows = view.strides[2] == 1 && view.strides[1] >= view.shape[2];
  return {start, rows.count, columns.count, view.strides[by_rows ? 1 : 2], !by_rows};
}

/// Splits `count` into the fewest equal parts of at most `most`, and returns their size, a multiple of 16.
int64_t even_share(int64_t count, int64_t most) { return ceil_div(count, 16 * ceil_div(count, most)) * 16; }

bool has_epilogue(const MatmulArgs& args) { return args.bias || args.activated || args.slope_at; }

template <class T>
void multiply_blocks(Wide<T> alpha, const Block<const T>& a, const Block<const T>& b, Wide<T> beta,
                     const Block<Wide<T>>& out, int threads) {
  if (threads > 1) return multiply_few_rows<T>(alpha, a, b, beta, out, threads);
  if constexpr (same_type<T, Wide<T>>) {
    if (b.columns > 1 && multiply_few_columns(alpha, a, b, beta, out)) return;
  }
  if (a.rows <= few_rows) return multiply_few_rows<T>(alpha, a, b, beta, out);
  if (b.columns == 1) return multiply_few_rows<T>(alpha, b.transposed(), a.transposed(), beta, out.transposed());
  gemm(alpha, a, b, beta, out);
}

/// Sums are in the wide dtype. A 16-bit output is rounded once, as each row leaves the cache. Only `multiply_few_rows`
/// uses several threads.
template <class T>
void multiply_block(const MatmulArgs& args, int64_t batch, Range rows, Range columns, int threads = 1) {
  using W = Wide<T>;
  const int64_t n = args.out.shape[2], width = columns.count;
  const int64_t start = (batch * args.out.shape[1] + rows.first) * n + columns.first;
  const bool is_narrow = is_half(args.out.dtype);
  const Workspace<W> scratch(is_narrow ? (rows.count + 2) * width : 0);
  W* const spare = scratch.data();
  const Block<W> out = is_narrow ? Block<W>{spare + 2 * width, rows.count, width, width}
                                 : Block<W>{args.out.as<W>() + start, rows.count, width, n};
  for (int64_t row = 0; row < rows.count && is_narrow && args.beta != 0; ++row) {
    read_row(args.out, start + row * n, 1, width, out.data + row * width);
  }
  const Range inner = {0, args.a.shape[2]};
  multiply_blocks<T>(static_cast<W>(args.alpha), block_of<T>(args.a, batch, rows, inner),
                     block_of<T>(args.b, batch, inner, columns), static_cast<W>(args.beta), out, threads);

  const W* bias = args.bias ? read_row(args.bias, columns.first, 1, width, is_narrow ? spare + width : spare) : nullptr;
  for (int64_t row = 0; row < rows.count && (is_narrow || has_epilogue(args)); ++row) {
    const int64_t at = start + row * n;
    W* values = out.data + row * out.stride;
    if (args.bias) add_to(values, bias, width);
    if (args.slope_at)
      apply_formula<W>(args.activation, width, values, values, read_row(args.slope_at, at, 1, width, spare));
    write_row(args.out, at, 1, width, values);
    if (!args.activated) continue;
    W* activated = row_target(args.activated, at, 1, spare);
    apply_formula<W>(args.activation, width, activated, read_row(args.out, at, 1, width, values));
    write_row(args.activated, at, 1, width, activated);
  }
}

/// A band of the output stays in the second-level cache while it is cleared, summed into and activated. Each band packs
/// b again, which only pays while b is small.
template <class T>
void multiply_in_bands(const MatmulArgs& args, int64_t batch, Range rows, Range columns) {
  constexpr int64_t cached_elements = 65536;
  const bool pays = args.a.shape[2] * columns.count <= cached_elements;
  // A 16-bit output needs a float32 workspace for its sums, so it is always cut into bands.
  const bool is_narrow = is_half(args.out.dtype);
  const int64_t width = is_narrow && rows.count > few_rows ? even_share(columns.count, 384) : columns.count;
  const int64_t band = is_narrow ? even_share(rows.count, 512)
                       : pays    ? std::max<int64_t>(cached_elements / columns.count, 128)
                                 : rows.count;
  for (int64_t row = 0; row < rows.count; row += band) {
    for (int64_t column = 0; column < columns.count; column += width) {
      multiply_block<T>(args, batch, {rows.first + row, std::min(band, rows.count - row)},
                        {columns.first + column, std::min(width, columns.count - column)});
    }
  }
}

/// Split-K, for a weight's gradient, whose inner dimension runs over the rows of two activations. Each thread takes the
/// rows that it has worked on in the ops before, and the partial results are summed, which moves far less between
/// caches.
template <class T>
void multiply_by_depth(const MatmulArgs& args, int threads) {
  const int64_t depth = args.a.shape[2];
  const int64_t size = args.out.numel();
  using W = Wide<T>;
  const bool is_narrow = is_half(args.out.dtype);
  const Buffer partials(Device::cpu, (is_narrow ? threads : threads - 1) * size * sizeof(W));
  W* const sums = is_narrow ? partials.data<W>() + (threads - 1) * size : args.out.as<W>();
  if (is_narrow && args.beta != 0) read_row(args.out, 0, 1, size, sums);
  parallel_parts(threads, [&](int part) {
    const int64_t first = depth * part / threads;
    MatmulArgs share = args;
    share.a.data = args.a.as<T>() + first * args.a.strides[2];
    share.b.data = args.b.as<T>() + first * args.b.strides[1];
    share.a.shape[2] = share.b.shape[1] = depth * (part + 1) / threads - first;
    share.out.dtype = wide(args.out.dtype);
    share.out.data = part == 0 ? sums : partials.data<W>() + (part - 1) * size;
    if (part > 0) share.beta = 0;
    multiply_block<T>(share, 0, {0, args.out.shape[1]}, {0, args.out.shape[2]});
  });
  parallel_for(size, threads, [&](int64_t begin, int64_t end) {
    for (int part = 1; part < threads; ++part) {
      add_to(sums + begin, partials.data<W>() + (part - 1) * size + begin, end - begin);
    }
    write_row(args.out, begin, 1, end - begin, sums + begin);
  });
}

template <class T>
void multiply(const MatmulArgs& args) {
  const int64_t batches = args.out.shape[0];
  const int64_t m = args.out.shape[1];
  const int64_t n = args.out.shape[2];
  // A multiply-add costs far less than an elementwise kernel's element.
  const int threads = part_count(batches * std::max(m, n), std::min(m, n) * args.a.shape[2] / 8);
  const int64_t depth = args.a.shape[2];
  const bool is_linear_layer = batches == 1 && block_of<T>(args.b, 0, {0, depth}, {0, n}).by_columns;
  if (is_linear_layer && m <= few_rows && n >= 16 * threads) return multiply_block<T>(args, 0, {0, m}, {0, n}, threads);
  const bool is_deep = depth > std::max(m, n) && depth >= 64 * threads && threads * m * n < depth * (m + n);
  if (is_deep && threads > 1 && batches == 1 && !has_epilogue(args)) return multiply_by_depth<T>(args, threads);

  const bool by_rows = 4 * m >= n && (m > few_rows || m >= n);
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

template <class T>
void multiply_and_gate(const SwigluArgs& args) {
  using W = Wide<T>;
  const int64_t rows = args.x.shape[0], depth = args.x.shape[1], n = args.out.shape[1];
  const Workspace<T> stored(rows * 2 * n);
  const View both = reshaped({stored.data(), args.out.dtype}, {1, rows, 2 * n});
  multiply<T>({.out = both,
               .a = reshaped(args.x, {1, rows, depth}),
               .b = {args.weight.data, args.weight.dtype, {1, depth, 2 * n}, {0, 1, depth}},
               .bias = args.bias});
  const Workspace<W> spare(2 * n);
  W *result = spare.data(), *values = result + n;
  for (int64_t row = 0; row < rows; ++row) {
    apply_formula<W>(Formula::silu, n, result, read_row(both, row * 2 * n, 1, n, result));
    write_row(args.out, row * n, 1, n, result);  // which rounds it
    apply_formula<W>(Formula::mul, n, result, read_row(args.out, row * n, 1, n, result),
                     read_row(both, row * 2 * n + n, 1, n, values));
    write_row(args.out, row * n, 1, n, result);
  }
}

}  // namespace

bool CpuBackend::convolution(const ConvolutionArgs& args) { return onednn::convolve(args); }

bool CpuBackend::swiglu(const SwigluArgs& args) {
  with_floating_type(args.x.dtype, [&]<class T>(T) { multiply_and_gate<T>(args); });
  return true;
}

void CpuBackend::matmul(const MatmulArgs& args) {
  if (args.addend) copy(args.out, args.addend);
  with_floating_type(args.a.dtype, [&]<class T>(T) { multiply<T>(args); });
}

}  // namespace flashgrad::detail::cpu
