// What the printed form of an expression needs in order to run.
#pragma once

#include "formulas.h"

namespace flashgrad::detail {

/// One number or address that an expression captured.
union ProgramArgument {
  int64_t integer;
  float single;
  double real;
  void* address;
};

/// Travels among a kernel's arguments. Printed code indexes it with constants only.
struct ProgramArguments {
  static constexpr int capacity = 128;
  ProgramArgument at[capacity];
};

/// The inputs of an attention variant. Bit `1 << input` of a `depends` says that a value varies with that input.
enum VariantInput : unsigned char { batch_input, head_input, query_input, key_input, score_input };
inline constexpr unsigned on_batch = 1U << batch_input;
inline constexpr unsigned on_head = 1U << head_input;
inline constexpr unsigned on_query = 1U << query_input;
inline constexpr unsigned on_key = 1U << key_input;
inline constexpr unsigned on_score = 1U << score_input;

/// What a mask leaves of a tile. `empty` and `full` are certain; `partial` may be either in truth.
enum class Coverage : unsigned char { empty, partial, full };

/// Converts between an expression's floats and integers. A float loses its fraction and saturates, and NaN gives 0.
template <class To, class From>
FG_PORTABLE To change_type(From x) {
  if constexpr (same_type<To, int64_t> && one_of<From, float, double>) {
    constexpr From limit = 0x1p62;
    return static_cast<To>(x != x ? From(0) : x < -limit ? -limit : x > limit ? limit : x);
  } else {
    return convert<To>(x);
  }
}

}  // namespace flashgrad::detail
