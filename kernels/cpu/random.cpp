// The kernels that draw random numbers. The RNG is counter-based, so loops over positions vectorise.
#include "../backend/backend.h"
#include "lanes.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

typedef uint64_t Longs __attribute__((vector_size(math::register_bytes)));  // NOLINT(modernize-use-using): for GCC

/// The low half of each lane, times `factor`.
FG_PORTABLE Longs wide_product(Longs x, uint32_t factor) {
#if defined(__AVX512F__)
  return reinterpret_cast<Longs>(_mm512_mul_epu32(reinterpret_cast<__m512i>(x), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
  return reinterpret_cast<Longs>(_mm256_mul_epu32(reinterpret_cast<__m256i>(x), _mm256_set1_epi64x(factor)));
#else
  return (x & UINT32_MAX) * factor;
#endif
}

/// `random_words` for up to `piece` positions. Each word is the low half of a 64-bit lane, so the multiplications need
/// no shuffles.
struct PieceOfWords {
  PieceOfWords(RandomKey key, int64_t first, int64_t count) {
    constexpr int lanes = sizeof(Longs) / sizeof(uint64_t);
    Longs position{};
    for (int i = 0; i < lanes; ++i) position[i] = first + i;
    for (int64_t at = 0; at < count; at += lanes, position += lanes) {
      Longs x0 = position, x1 = position >> 32, x2 = Longs{} + key.draw, x3 = x2 >> 32;
#pragma GCC unroll 10
      for (uint64_t round = 0; round < 10; ++round) {
        const Longs a = wide_product(x0, philox_factor0), b = wide_product(x2, philox_factor1);
        x0 = b >> 32 ^ x1 ^ (key.seed + round * philox_step0), x1 = b;
        x2 = a >> 32 ^ x3 ^ ((key.seed >> 32) + round * philox_step1), x3 = a;
      }
      const Longs both[] = {x0 << 32 | (x1 & UINT32_MAX), x2 << 32 | (x3 & UINT32_MAX)};
      for (const int half : {0, 1}) std::memcpy(halves[half] + at, &both[half], sizeof(Longs));
    }
  }
  uint64_t bits(int64_t i, int half) const { return halves[half][i]; }

  uint64_t halves[2][piece];
};

/// `random_normal`, with its functions applied to a whole piece.
template <class T>
void normals(const PieceOfWords& words, int64_t count, T* out) {
  T angles[piece];
  const T unit = T(1) / static_cast<T>(uint64_t{1} << 53);
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<T>(static_cast<int64_t>(words.bits(i, 0) >> 11) + 1) * unit;
    angles[i] = T(6.283185307179586) * static_cast<T>(static_cast<int64_t>(words.bits(i, 1) >> 11)) * unit;
  }
  apply_formula<T>(Formula::log, count, out, out);
  apply_formula<T>(Formula::cos, count, angles, angles);
  for (int64_t i = 0; i < count; ++i) out[i] = math::sqrt(T(-2) * out[i]) * angles[i];
}

template <class T>
void fill_piece(const GenerateArgs& args, int64_t first, int64_t count, T* out) {
  if (args.distribution == Distribution::sequence) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<T>(first + i);
    return;
  }
  const PieceOfWords words(args.key.get(), first, count);
  if constexpr (same_type<T, int64_t>) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(words.bits(i, 0) % args.bound);
  } else if (args.distribution == Distribution::normal) {
    normals(words, count, out);
  } else {
    const int digits = traits(args.out.dtype).digits;
    const T unit = T(1) / static_cast<T>(uint64_t{1} << digits);
    for (int64_t i = 0; i < count; ++i)
      out[i] = static_cast<T>(static_cast<int64_t>(words.bits(i, 0) >> (64 - digits))) * unit;
  }
}

/// Calls `fill(first, count, target, scratch)` for each piece of a contiguous view.
template <class T, class Fill>
void fill_in_pieces(const View& out, int64_t cost, const Fill& fill) {
  parallel_for(out.numel(), cost, [&](int64_t begin, int64_t end) {
    T scratch[piece];
    for (int64_t first = begin; first < end; first += piece) {
      const int64_t count = std::min(piece, end - first);
      T* result = row_target(out, first, 1, scratch);
      fill(first, count, result, scratch);
      write_row(out, first, 1, count, result);
    }
  });
}

}  // namespace

void CpuBackend::generate(const GenerateArgs& args) {
  with_wide_type(args.out.dtype, [&]<class T>(T) {
    fill_in_pieces<T>(args.out, 4,
                      [&](int64_t first, int64_t count, T* out, T*) { fill_piece(args, first, count, out); });
  });
}

void CpuBackend::dropout(const DropoutArgs& args) {
  with_compute_type(args.in.dtype, [&]<class T>(T) {
    fill_in_pieces<T>(args.out, 2, [&](int64_t first, int64_t count, T* out, T* scratch) {
      drop_row(args.dropout, first, count, out, read_row(args.in, first, 1, count, scratch));
    });
  });
}

}  // namespace flashgrad::detail::cpu
