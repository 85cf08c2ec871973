// Matmuls on 16 x 16 fragments, each spread over a warp, and the 64 x 64 tiles that fragments come from.
#pragma once

#include "../attention/tile.h"

namespace flashgrad::detail::cuda::chunked {

using flash::Fragment;
using flash::max_over_lanes;
using flash::Slab;
using flash::sum_over_lanes;

inline constexpr int tile_size = 64;
/// The fragments along a tile's side. A block has as many warps, and each takes one strip of a tile.
inline constexpr int strips = tile_size / 16;
inline constexpr int chunk_threads = strips * warp_size;

/// The warp's index, by way of a shuffle. The compiler then knows that a branch on it does not split the warp.
FG_DEVICE int own_strip() { return shuffle(warp_index(), 0); }

using SixteenBytes = Aligned<uint32_t, 4>;

/// A fragment in float32. A thread's element e lies at `strip_row(e)` and `strip_column(e)`.
struct Accumulator {
  float at[8] = {};

  FG_DEVICE float& operator[](int e) { return at[e]; }
  FG_DEVICE float operator[](int e) const { return at[e]; }
};

/// The fragment whose element e is `value(e)`.
template <class Value>
FG_DEVICE Accumulator each_element(Value value) {
  Accumulator result;
  FG_UNROLL
  for (int e = 0; e < 8; ++e) result[e] = value(e);
  return result;
}

/// float16 ends at 65,504, which a state soon passes. So a fragment of computed values is stored with a scale (`unit`),
/// a power of two that brings its largest to about 2^14. Values below 2^-28 of that largest lose digits. bfloat16 has
/// the range of float32, and needs no scale.
template <class Half>
inline constexpr bool has_unit = same_type<Half, Float16>;

/// A matmul's right operand.
template <class Half>
struct Right {
  Fragment fragment;
  float unit = 1;
};

/// A matmul's left operand, which is laid out as an accumulator is.
template <class Half>
struct Left {
  Fragment fragment;
  float unit = 1;

  FG_DEVICE float operator[](int e) const { return unit * unpack_pair<Half>(fragment.pair[e / 2], e % 2); }
  /// The same registers hold the transpose as a right operand.
  FG_DEVICE Right<Half> transposed() const {
    return {{{fragment.pair[0], fragment.pair[2], fragment.pair[1], fragment.pair[3]}}, unit};
  }
};

template <class Half>
FG_DEVICE Left<Half> rounded(const Accumulator& x) {
  Left<Half> result;
  float per_unit = 1;
  if constexpr (has_unit<Half>) {
    constexpr int fraction_bits = 23, bias = 127, largest_exponent = 14;
    float largest = 0x1p-112F;  // keeps the unit normal
    FG_UNROLL
    for (const float each : x.at) largest = flash::larger(largest, FG_LIBM(fabsf)(each));
    const uint32_t exponent = (bit_cast<uint32_t>(max_over_lanes(largest)) >> fraction_bits) - largest_exponent;
    result.unit = bit_cast<float>(exponent << fraction_bits);
    per_unit = bit_cast<float>((2 * bias - exponent) << fraction_bits);
  }
  FG_UNROLL
  for (int i = 0; i < 4; ++i) result.fragment.pair[i] = pack_pair<Half>(per_unit * x[2 * i], per_unit * x[2 * i + 1]);
  return result;
}

/// c += a b
template <class Half>
FG_DEVICE void add_matmul(Accumulator& c, const Left<Half>& a, const Right<Half>& b) {
  FG_UNROLL
  for (int side = 0; side < 2; ++side) {
    float sums[4];
    FG_UNROLL
    for (int e = 0; e < 4; ++e) sums[e] = has_unit<Half> ? 0 : c[4 * side + e];
    mma<Half>(sums, a.fragment.pair, b.fragment.pair[2 * side], b.fragment.pair[2 * side + 1]);
    FG_UNROLL
    for (int e = 0; e < 4; ++e)
      c[4 * side + e] = has_unit<Half> ? c[4 * side + e] + a.unit * b.unit * sums[e] : sums[e];
  }
}

/// Writes fragment (row, column) of a contiguous tensor, as far as the tensor goes. Neighbouring lanes trade a pair
/// first, so that one instruction writes all 32 bytes of a row.
template <class Half>
FG_DEVICE void store_fragment(Slab<Half> to, int row, int column, const Accumulator& x) {
  using Four = Aligned<uint32_t, 2>;
  const bool odd = lane_index() % 2 == 1;
  const int first = (odd ? 8 : 0) + (lane_index() & 2) * 2;
  FG_UNROLL
  for (int e = 0; e < 4; e += 2) {
    const uint32_t near = pack_pair<Half>(x[e], x[e + 1]), far = pack_pair<Half>(x[e + 4], x[e + 5]);
    const uint32_t traded = shuffle_xor(odd ? near : far, 1);
    const Four four = {{odd ? traded : near, odd ? far : traded}};
    const int i = 16 * row + strip_row(e);
    Half* at = to.data + (i * static_cast<int>(to.stride) + first) + 16 * column;
    if (i < to.rows && 16 * column + first < to.columns) *reinterpret_cast<Four*>(at) = four;
  }
}

/// Part of a tensor, in shared memory. Each function gives fragment (row, column), or its transpose.
template <class Half>
class InputTile {
 public:
  FG_DEVICE void start_load(Slab<Half> from) { tile_.template start_load<chunk_threads>(from); }

  FG_DEVICE Left<Half> left(int row, int column) const { return {tile_.from().left(16 * row, 16 * column)}; }
  FG_DEVICE Right<Half> right(int row, int column) const { return {tile_.from().right(16 * row, 16 * column)}; }
  FG_DEVICE Left<Half> left_transposed(int row, int column) const {
    return {tile_.transposed().left(16 * column, 16 * row)};
  }
  FG_DEVICE Right<Half> right_transposed(int row, int column) const {
    return {tile_.transposed().right(16 * column, 16 * row)};
  }

 private:
  flash::SharedTile<Ampere<Half>, tile_size, tile_size> tile_;
};

/// Computed fragments, each as its four 8 x 8 matrices in a row. This is how one kernel hands results to the next: a
/// warp writes them straight from its registers to global or shared memory, in whole lines, and ldmatrix reads them
/// without bank conflicts. A Lower tile leaves out the fragments above the diagonal.
template <class Half, bool Lower = false>
class PackedTile {
 public:
  FG_DEVICE void store(int row, int column, const Left<Half>& x) {
    auto* words = reinterpret_cast<uint32_t*>(rows_ + first_of(row, column));
    FG_UNROLL
    for (int i = 0; i < 4; ++i) words[i * warp_size + lane_index()] = x.fragment.pair[i];
    if (has_unit<Half> && lane_index() == 0) words[4 * warp_size] = bit_cast<uint32_t>(x.unit);
  }

  // These are as InputTile's, and for a tile in shared memory.
  FG_DEVICE Left<Half> left(int row, int column) const { return load<Left<Half>, false>(row, column); }
  FG_DEVICE Right<Half> right(int row, int column) const { return load<Right<Half>, false>(row, column); }
  FG_DEVICE Left<Half> left_transposed(int row, int column) const { return load<Left<Half>, true>(row, column); }
  FG_DEVICE Right<Half> right_transposed(int row, int column) const { return load<Right<Half>, true>(row, column); }

 private:
  static constexpr int fragment_rows = has_unit<Half> ? 33 : 32;  // the last holds the unit

  static FG_DEVICE int first_of(int row, int column) {
    return ((Lower ? row * (row + 1) / 2 : row * strips) + column) * fragment_rows;
  }

  template <class Operand, bool Transposed>
  FG_DEVICE Operand load(int row, int column) const {
    const int lane = lane_index(), first = first_of(row, column);
    // In a transpose, the second and third matrices change places.
    const SixteenBytes* mine = rows_ + (Transposed ? (lane & 7) | (lane & 8) << 1 | (lane & 16) >> 1 : lane);
    Operand x;
    if constexpr (same_type<Operand, Left<Half>> == Transposed) {
      load_matrices_transposed(x.fragment.pair, mine, 16 * first);
    } else {
      load_matrices(x.fragment.pair, mine, 16 * first);
    }
    if constexpr (has_unit<Half>) x.unit = bit_cast<float>(rows_[first + 32].at[0]);
    return x;
  }

  SixteenBytes rows_[(Lower ? strips * (strips + 1) / 2 : strips * strips) * fragment_rows];
};

template <class Half>
using LowerTile = PackedTile<Half, true>;

/// The block starts to copy an object from global to shared memory.
template <class T>
FG_DEVICE void start_copy(T& to, const T& from) {
  constexpr int count = sizeof(T) / 16;
  const int thread = fresh_thread_index();
  auto* target = reinterpret_cast<SixteenBytes*>(&to) + thread;
  const auto* source = reinterpret_cast<const SixteenBytes*>(&from) + thread;
  FG_UNROLL
  for (int i = 0; i < count; i += chunk_threads) {
    if (i + chunk_threads <= count || thread < count - i) copy_async(target + i, source + i, true);
  }
}

}  // namespace flashgrad::detail::cuda::chunked
