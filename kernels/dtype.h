#pragma once

namespace flashgrad {

/// Element types. The narrow integers exist to store a corpus compactly.
enum class DType : unsigned char { boolean, uint8, uint16, int32, int64, bfloat16, float32, float64, float16 };

inline constexpr DType boolean = DType::boolean;
inline constexpr DType uint8 = DType::uint8;
inline constexpr DType uint16 = DType::uint16;
inline constexpr DType int32 = DType::int32;
inline constexpr DType int64 = DType::int64;
inline constexpr DType bfloat16 = DType::bfloat16;
inline constexpr DType float32 = DType::float32;
inline constexpr DType float64 = DType::float64;
inline constexpr DType float16 = DType::float16;

#ifndef __CUDACC_RTC__
namespace detail {
struct DTypeTraits {
  const char* name;
  int bytes;
  int digits;  ///< bits of precision, without the sign: every integer of that many bits is exact
  bool floating;
  bool has_sign;
};

// This is not inside a function, where it would be copied to the stack at each call.
inline constexpr DTypeTraits dtype_traits[] = {
    {"bool", 1, 1, false, false},   {"uint8", 1, 8, false, false},  {"uint16", 2, 16, false, false},
    {"int32", 4, 31, false, true},  {"int64", 8, 63, false, true},  {"bfloat16", 2, 8, true, true},
    {"float32", 4, 24, true, true}, {"float64", 8, 53, true, true}, {"float16", 2, 11, true, true},
};
constexpr const DTypeTraits& traits(DType dtype) { return dtype_traits[static_cast<int>(dtype)]; }

constexpr bool is_half(DType dtype) { return dtype == bfloat16 || dtype == float16; }

/// The dtype of an op on two tensors.
constexpr DType promote(DType a, DType b) {
  constexpr DType b1 = boolean, u8 = uint8, u16 = uint16, i32 = int32, i64 = int64;
  constexpr DType bf = bfloat16, f16 = float16, f32 = float32, f64 = float64;
  // clang-format off
  constexpr DType table[][9] = {
      {b1,  u8,  u16, i32, i64, bf,  f32, f64, f16},
      {u8,  u8,  u16, i32, i64, bf,  f32, f64, f16},
      {u16, u16, u16, i32, i64, bf,  f32, f64, f16},
      {i32, i32, i32, i32, i64, bf,  f32, f64, f16},
      {i64, i64, i64, i64, i64, bf,  f32, f64, f16},
      {bf,  bf,  bf,  bf,  bf,  bf,  f32, f64, f32},
      {f32, f32, f32, f32, f32, f32, f32, f64, f32},
      {f64, f64, f64, f64, f64, f64, f64, f64, f64},
      {f16, f16, f16, f16, f16, f32, f32, f64, f16},
  };
  // clang-format on
  return table[static_cast<int>(a)][static_cast<int>(b)];
}
}  // namespace detail

constexpr bool is_floating(DType dtype) { return detail::traits(dtype).floating; }
constexpr int element_size(DType dtype) { return detail::traits(dtype).bytes; }
constexpr const char* name(DType dtype) { return detail::traits(dtype).name; }
#endif

}  // namespace flashgrad
