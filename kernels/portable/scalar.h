// Scalar types for code that the host compiler, nvcc and NVRTC all compile. NVRTC has no standard headers, so nothing
// in this folder includes one.
#pragma once

#include "../dtype.h"

#ifdef __CUDACC__
#define FG_PORTABLE __host__ __device__ __forceinline__
#else
#define FG_PORTABLE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define FG_UNROLL _Pragma("unroll")
#define FG_PRAGMA(text) _Pragma(#text)
#define FG_UNROLL_BY(count) FG_PRAGMA(unroll count)
#else
#define FG_UNROLL
#define FG_UNROLL_BY(count)
#endif

namespace flashgrad::detail {

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
#ifdef __CUDACC_RTC__
using int64_t = long;
using uint64_t = unsigned long;
#else
using int64_t = __INT64_TYPE__;
using uint64_t = __UINT64_TYPE__;
#endif

template <class A, class B>
inline constexpr bool same_type = false;
template <class A>
inline constexpr bool same_type<A, A> = true;
template <class T, class... Listed>
inline constexpr bool one_of = (same_type<T, Listed> || ...);

template <class To, class From>
FG_PORTABLE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
#endif
  return to;
}

/// The upper half of a float32. Conversion rounds to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  FG_PORTABLE explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<uint32_t>(value);
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<uint16_t>(is_nan ? 0x7FFFU : (wide + 0x7FFFU + (wide >> 16 & 1U)) >> 16);
#endif
  }
  FG_PORTABLE operator float() const { return bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
};

/// IEEE half precision: 11 digits, up to 65,504. Conversion rounds to nearest, ties to even.
struct Float16 {
  uint16_t bits;

  Float16() = default;
  FG_PORTABLE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7FFFFFFFU;
    // Adding 0.5 rounds to a float16 subnormal: the last bit of a float near 0.5 is worth 2^-24, as a subnormal's is.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5F) & 0x7FFU;
    const uint32_t normal = (size - exponent_gap + 0xFFFU + (size >> 13 & 1U)) >> 13;
    const uint32_t finite = size < exponent_gap + (1U << 23) ? subnormal : normal < 0x7C00U ? normal : 0x7C00U;
    bits = static_cast<uint16_t>((size > 0x7F800000U ? 0x7E00U : finite) | (wide >> 16 & 0x8000U));
#endif
  }
  FG_PORTABLE operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = bits & 0x7FFFU;
    const uint32_t wide = size < 0x400U ? bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F)
                                        : (size << 13) + (size < 0x7C00U ? exponent_gap : 2 * exponent_gap);
    return bit_cast<float>(wide | (bits & 0x8000U) << 16);
#endif
  }

 private:
  static constexpr uint32_t exponent_gap = (127U - 15U) << 23;
};

/// In kernels, `Half` is either of the two 16-bit types.
template <class T>
inline constexpr bool is_half_type = one_of<T, BFloat16, Float16>;
template <class Half>
inline constexpr DType half_dtype = same_type<Half, Float16> ? float16 : bfloat16;

/// Of two 16-bit values in a word, the one at the lower address is number 0.
template <class Half>
FG_PORTABLE float unpack_pair(uint32_t pair, int which) {
  if constexpr (same_type<Half, BFloat16>) {
    return bit_cast<float>(which == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    return bit_cast<Half>(static_cast<uint16_t>(which == 0 ? pair : pair >> 16));
  }
}

template <class To, class From>
FG_PORTABLE To convert(From value) {
  if constexpr (same_type<To, From>) {
    return value;
  } else if constexpr (is_half_type<To> || is_half_type<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class T, bool = is_half_type<T>>
struct WideOf {
  using type = T;
};
template <class T>
struct WideOf<T, true> {
  using type = float;
};
/// The type that arithmetic on stored values of type T runs in.
template <class T>
using Wide = typename WideOf<T>::type;

/// Calls `visit` with a value of the C++ type that stores `dtype`.
template <class Visit>
FG_PORTABLE void with_stored_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::boolean:
      return visit(bool{});
    case DType::uint8:
      return visit(uint8_t{});
    case DType::uint16:
      return visit(uint16_t{});
    case DType::int32:
      return visit(int32_t{});
    case DType::int64:
      return visit(int64_t{});
    case DType::bfloat16:
      return visit(BFloat16{});
    case DType::float32:
      return visit(float{});
    case DType::float64:
      return visit(double{});
    case DType::float16:
      return visit(Float16{});
  }
}

/// A kernel argument that may change between the replays of a captured step. See `live()` in capture.h.
template <class T>
struct Live {
  T value{};
  const T* replayed = nullptr;  ///< device memory, rewritten before each replay

  FG_PORTABLE T get() const { return replayed != nullptr ? *replayed : value; }
};

template <class T>
FG_PORTABLE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace flashgrad::detail
