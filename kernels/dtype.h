#pragma once

namespace flashgrad {

/// Element types, in the order of type promotion. The narrow integers exist to store a corpus compactly.
enum class DType : unsigned char { boolean, uint8, uint16, int32, int64, bfloat16, float32, float64 };

inline constexpr DType boolean = DType::boolean;
inline constexpr DType uint8 = DType::uint8;
inline constexpr DType uint16 = DType::uint16;
inline constexpr DType int32 = DType::int32;
inline constexpr DType int64 = DType::int64;
inline constexpr DType bfloat16 = DType::bfloat16;
inline constexpr DType float32 = DType::float32;
inline constexpr DType float64 = DType::float64;

#ifndef __CUDACC_RTC__
constexpr bool is_floating(DType dtype) { return dtype >= bfloat16; }

constexpr int element_size(DType dtype) {
  constexpr int sizes[] = {1, 1, 2, 4, 8, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

constexpr const char* name(DType dtype) {
  constexpr const char* names[] = {"bool", "uint8", "uint16", "int32", "int64", "bfloat16", "float32", "float64"};
  return names[static_cast<int>(dtype)];
}
#endif

}  // namespace flashgrad
