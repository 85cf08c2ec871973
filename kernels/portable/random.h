// A counter-based RNG (Philox; Salmon et al., 2011). A value depends only on its key and its position, so the CPU and
// the GPU draw the same numbers in any order, backward redraws a dropout mask instead of storing it, and a checkpoint
// stores two integers.
#pragma once

#include "math.h"

namespace flashgrad::detail {

/// Identifies the random numbers of one op: its generator's seed, and how many ops drew from that generator before it.
struct RandomKey {
  uint64_t seed = 0;
  uint64_t draw = 0;
};

struct RandomWords {
  uint32_t word[4];
};

inline constexpr uint32_t philox_factor0 = 0xD2511F53U, philox_factor1 = 0xCD9E8D57U;
inline constexpr uint32_t philox_step0 = 0x9E3779B9U, philox_step1 = 0xBB67AE85U;

/// Philox4x32-10.
FG_PORTABLE RandomWords random_words(RandomKey key, uint64_t position) {
  RandomWords x = {{uint32_t(position), uint32_t(position >> 32), uint32_t(key.draw), uint32_t(key.draw >> 32)}};
  auto low_key = uint32_t(key.seed);
  auto high_key = uint32_t(key.seed >> 32);
  FG_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{philox_factor0} * x.word[0];
    const uint64_t b = uint64_t{philox_factor1} * x.word[2];
    x = {{uint32_t(b >> 32) ^ x.word[1] ^ low_key, uint32_t(b), uint32_t(a >> 32) ^ x.word[3] ^ high_key, uint32_t(a)}};
    low_key += philox_step0;
    high_key += philox_step1;
  }
  return x;
}

FG_PORTABLE uint64_t random_bits(RandomWords x, int half) {
  return uint64_t{x.word[2 * half]} << 32 | x.word[2 * half + 1];
}

/// In [0, 1), with no more digits than T stores, so that rounding cannot reach 1.
template <class T>
FG_PORTABLE T random_uniform(RandomKey key, uint64_t position) {
  constexpr int digits = same_type<T, double> ? 53 : same_type<T, float> ? 24 : same_type<T, Float16> ? 11 : 8;
  const uint64_t bits = random_bits(random_words(key, position), 0) >> (64 - digits);
  return convert<T>(static_cast<Wide<T>>(bits) / static_cast<Wide<T>>(uint64_t{1} << digits));
}

/// Standard normal, by the Box-Muller transform.
template <class T>
FG_PORTABLE T random_normal(RandomKey key, uint64_t position) {
  using W = Wide<T>;
  const RandomWords x = random_words(key, position);
  const W unit = W(1) / static_cast<W>(uint64_t{1} << 53);
  const W radius = math::sqrt(W(-2) * math::log(static_cast<W>((random_bits(x, 0) >> 11) + 1) * unit));
  return convert<T>(radius * math::cos(W(6.283185307179586) * static_cast<W>(random_bits(x, 1) >> 11) * unit));
}

FG_PORTABLE int64_t random_below(RandomKey key, uint64_t position, uint64_t bound) {
  return static_cast<int64_t>(random_bits(random_words(key, position), 0) % bound);
}

/// Four 16-bit numbers, each of which decides one element of a dropout mask.
struct DropoutBits {
  uint32_t word[2];

  FG_PORTABLE uint32_t operator[](int i) const { return word[i / 2] >> (i % 2 * 16) & 0xFFFFU; }
};

/// The dropout bits of one tensor, or of one attention head: Philox2x32-7, cheap enough for an inner loop.
class DropoutStream {
 public:
  FG_PORTABLE DropoutStream(RandomKey key, uint64_t stream) : salt_(random_words(key, stream)) {}

  FG_PORTABLE DropoutBits bits(uint32_t x, uint32_t y) const {
    x ^= salt_.word[0];
    y ^= salt_.word[1];
    FG_UNROLL
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t product = uint64_t{0xD256D193U} * x;
      x = uint32_t(product >> 32) ^ y ^ (salt_.word[2] + round * 0x9E3779B9U);
      y = uint32_t(product);
    }
    return {{x, y}};
  }

  /// A plain tensor uses stream 0. Entry i of the result decides its element 4 * group + i.
  FG_PORTABLE DropoutBits element_group(uint64_t group) const { return bits(uint32_t(group), uint32_t(group >> 32)); }

  /// Attention uses stream batch * heads + head. For a row and a key whose bit 3 is clear, the entries decide
  /// (row, key), (row, key + 8), (row + 8, key) and (row + 8, key + 8): a tensor-core thread holds all four whether
  /// its scores are transposed or not.
  FG_PORTABLE DropoutBits score_group(uint32_t row, uint32_t key) const { return bits(row, key); }
  FG_PORTABLE uint32_t score(uint32_t row, uint32_t key) const {
    return score_group(row & ~8U, key & ~8U)[static_cast<int>((row >> 2 & 2U) | (key >> 3 & 1U))];
  }

 private:
  RandomWords salt_;
};

/// What a kernel needs in order to drop. The default keeps everything.
struct Dropout {
  uint32_t threshold = 0;  ///< the rate, in 65,536ths
  double scale = 1;        ///< for the elements kept: 1 / (1 - rate)
  Live<RandomKey> key;

  FG_PORTABLE bool active() const { return threshold != 0; }
  FG_PORTABLE bool keeps(uint32_t bits) const { return bits >= threshold; }
  /// keeps(group[i]), if active. The upper half of a word is compared without a shift, which saves an instruction.
  FG_PORTABLE bool keeps(DropoutBits group, int i) const {
    return (i % 2 == 1 ? group.word[i / 2] : group.word[i / 2] << 16) > (threshold << 16) - 1;
  }
};

}  // namespace flashgrad::detail
