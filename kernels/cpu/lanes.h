// One SIMD register of floats or doubles, on the compiler's vector types.
#pragma once

#include <cstring>
#include <limits>

#include "../portable/math.h"

#include <Eigen/Core>

namespace flashgrad::detail::math {

inline constexpr int register_bytes = std::max<int>(16, sizeof(Eigen::internal::packet_traits<float>::type));

template <class T>
struct Lanes {
  static constexpr int count = register_bytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(register_bytes)));  // NOLINT(modernize-use-using): GCC needs a typedef
  using Mask = decltype(Vector{} < Vector{});

  Vector v;

  Lanes() = default;
  FG_PORTABLE Lanes(Vector vector) : v(vector) {}
  FG_PORTABLE explicit Lanes(double value) : v(static_cast<T>(value) - Vector{}) {}

  static FG_PORTABLE Lanes broadcast(T value) { return value - Vector{}; }
  static FG_PORTABLE Lanes load(const T* from) {
    Vector result;
    std::memcpy(&result, from, sizeof result);
    return result;
  }
  /// The first `n` lanes; the others get `rest`.
  static FG_PORTABLE Lanes load(const T* from, int64_t n, T rest = 0) {
    if (n >= count) return load(from);
#ifdef __AVX512F__
    if constexpr (same_type<T, float>) return _mm512_mask_loadu_ps(broadcast(rest).v, first_lanes(n), from);
#elif defined(__AVX2__)
    if constexpr (same_type<T, float>) {
      const Mask wanted = Mask{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(n);
      return select(wanted, _mm256_maskload_ps(from, reinterpret_cast<__m256i>(wanted)), broadcast(rest));
    }
#endif
    T padded[count];
    for (int i = 0; i < count; ++i) padded[i] = i < n ? from[i] : rest;
    return load(padded);
  }
  FG_PORTABLE void store(T* to) const { std::memcpy(to, &v, sizeof v); }
  FG_PORTABLE void store(T* to, int64_t n) const {
    if (n >= count) return store(to);
#ifdef __AVX512F__
    if constexpr (same_type<T, float>) return _mm512_mask_storeu_ps(to, first_lanes(n), v);
#endif
    T all[count];
    store(all);
    for (int i = 0; i < n; ++i) to[i] = all[i];
  }

  static FG_PORTABLE uint16_t first_lanes(int64_t n) { return static_cast<uint16_t>((1U << n) - 1); }

  using Array = Eigen::Array<T, count, 1>;
  FG_PORTABLE Array array() const {
    Array values;
    store(values.data());
    return values;
  }
  static FG_PORTABLE Lanes of(const Array& values) { return load(values.data()); }
  FG_PORTABLE T sum() const { return array().sum(); }
  /// No lane may hold NaN.
  FG_PORTABLE T max() const { return array().maxCoeff(); }

  friend FG_PORTABLE Lanes operator-(Lanes a) { return -a.v; }
  friend FG_PORTABLE Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
  friend FG_PORTABLE Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
  friend FG_PORTABLE Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
  friend FG_PORTABLE Lanes operator/(Lanes a, Lanes b) { return a.v / b.v; }
  friend FG_PORTABLE Mask operator==(Lanes a, Lanes b) { return a.v == b.v; }
  friend FG_PORTABLE Mask operator!=(Lanes a, Lanes b) { return a.v != b.v; }
  friend FG_PORTABLE Mask operator<(Lanes a, Lanes b) { return a.v < b.v; }
  friend FG_PORTABLE Mask operator<=(Lanes a, Lanes b) { return a.v <= b.v; }
  friend FG_PORTABLE Mask operator>(Lanes a, Lanes b) { return a.v > b.v; }
  friend FG_PORTABLE Lanes select(Mask mask, Lanes chosen, Lanes otherwise) { return mask ? chosen.v : otherwise.v; }
};

using Floats = Lanes<float>;
// NOLINTBEGIN(modernize-use-using): GCC needs a typedef
typedef uint32_t Words __attribute__((vector_size(register_bytes)));
typedef uint16_t Halves __attribute__((vector_size(register_bytes / 2)));
// NOLINTEND(modernize-use-using)

FG_PORTABLE bool any_of(Floats::Mask mask) { return select(mask, Floats(1), Floats(0)).sum() != 0; }

/// The first `n` lanes; the others get 0.
FG_PORTABLE Floats load_floats(const BFloat16* from, int64_t n = Floats::count) {
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  const __m256i halves = n >= Floats::count ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))
                                            : _mm256_maskz_loadu_epi16(Floats::first_lanes(n), from);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
#else
  Halves halves{};
  n >= Floats::count ? std::memcpy(&halves, from, sizeof halves) : std::memcpy(&halves, from, n * sizeof *from);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(halves)), 16));
#else
  return reinterpret_cast<Floats::Vector>(__builtin_convertvector(halves, Words) << 16);
#endif
#endif
}
FG_PORTABLE Floats load_floats(const Float16* from, int64_t n = Floats::count) {
  Halves halves{};
  n >= Floats::count ? std::memcpy(&halves, from, sizeof halves) : std::memcpy(&halves, from, n * sizeof *from);
#ifdef __AVX512F__
  return _mm512_cvtph_ps(reinterpret_cast<__m256i>(halves));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves));
#else
  Floats::Vector values{};
  for (int i = 0; i < Floats::count; ++i) values[i] = bit_cast<Float16>(uint16_t{halves[i]});
  return values;
#endif
}
template <class T>
FG_PORTABLE Lanes<T> load_floats(const T* from, int64_t n = Lanes<T>::count) {
  return Lanes<T>::load(from, n);
}

/// Rounds as BFloat16 does. The processor's own instruction would flush subnormals.
FG_PORTABLE void store_floats(Floats x, BFloat16* to, int64_t n = Floats::count) {
  const auto bits = reinterpret_cast<Words>(x.v);
  const Words rounded = x.v != x.v ? Words{} + 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  const __m256i halves = _mm512_cvtepi32_epi16(reinterpret_cast<__m512i>(rounded));
  if (n < Floats::count) return _mm256_mask_storeu_epi16(to, Floats::first_lanes(n), halves);
#else
  const auto halves = __builtin_convertvector(rounded, Halves);
#endif
  void* bytes = to;
  n >= Floats::count ? std::memcpy(bytes, &halves, sizeof halves) : std::memcpy(bytes, &halves, n * sizeof *to);
}
FG_PORTABLE void store_floats(Floats x, Float16* to, int64_t n = Floats::count) {
#ifdef __AVX512F__
  const __m256i halves = _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  const __m128i halves = _mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT);
#else
  Halves halves{};
  for (int i = 0; i < Floats::count; ++i) halves[i] = Float16(x.v[i]).bits;
#endif
  void* bytes = to;
  n >= Floats::count ? std::memcpy(bytes, &halves, sizeof halves) : std::memcpy(bytes, &halves, n * sizeof *to);
}
template <class T>
FG_PORTABLE void store_floats(Lanes<T> x, T* to, int64_t n = Lanes<T>::count) {
  x.store(to, n);
}

}  // namespace flashgrad::detail::math

namespace flashgrad::detail::cpu {

using math::Lanes;
using math::load_floats;
using math::store_floats;

/// Calls `body(at, n)` for each register's worth of [0, count). `n` is a constant for all but the last, shorter one.
template <class T, class Body>
FG_PORTABLE void for_lanes(int64_t count, Body body) {
  constexpr int64_t width = Lanes<T>::count;
  int64_t at = 0;
  for (; at + width <= count; at += width) body(at, std::integral_constant<int64_t, width>{});
  if (at < count) body(at, count - at);
}

/// The sum of `term` over [0, count). `term` gets a function that loads the current register's worth of any row, padded
/// with `rest`.
template <class T, class Term>
FG_PORTABLE T sum_of(int64_t count, Term term) {
  // Blocked summation: otherwise a long row's small terms would be rounded away beside its running total.
  constexpr int64_t block = 32 * Lanes<T>::count;
  double total = 0;
  for (int64_t first = 0; first < count; first += block) {
    Lanes<T> part(0);
    for_lanes<T>(std::min(block, count - first), [&](int64_t at, auto n) {
      part = part + term([&](const T* row, T rest = 0) { return Lanes<T>::load(row + first + at, n, rest); });
    });
    total += part.sum();
  }
  return static_cast<T>(total);
}

}  // namespace flashgrad::detail::cpu
