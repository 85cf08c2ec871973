// Everything that the source of a CudaKernel may use, besides CUDA's built-ins. ops/cuda_kernel.h lists it.
#pragma once

#include "../portable/math.h"
#include "platform.h"

#ifdef FLASHGRAD_PTX_HEADER
#include <cuda_builtins.h>
#endif

namespace flashgrad::detail::cuda {

template <class Arguments, int Threads>
struct UserKernel : KernelOf<Threads> {
  Arguments arguments;
  FG_DEVICE void operator()() const { arguments.run_body(); }
};

}  // namespace flashgrad::detail::cuda

namespace flashgrad_user {

using bfloat16 = flashgrad::detail::BFloat16;
using float16 = flashgrad::detail::Float16;
using flashgrad::detail::ceil_div, flashgrad::detail::convert;
using flashgrad::detail::int64_t, flashgrad::detail::uint16_t, flashgrad::detail::uint32_t, flashgrad::detail::uint64_t,
    flashgrad::detail::uint8_t;
using flashgrad::detail::math::cos, flashgrad::detail::math::erf, flashgrad::detail::math::exp,
    flashgrad::detail::math::log, flashgrad::detail::math::pow, flashgrad::detail::math::sin,
    flashgrad::detail::math::sqrt, flashgrad::detail::math::tanh;
using flashgrad::detail::math::infinity, flashgrad::detail::math::sigmoid;

/// All 32 lanes call these, and each gets the result.
template <class Value>
FG_DEVICE Value warp_sum(Value value) {
  for (int bit = 1; bit < 32; bit *= 2) value += flashgrad::detail::cuda::shuffle_xor(value, bit);
  return value;
}
template <class Value>
FG_DEVICE Value warp_max(Value value) {
  for (int bit = 1; bit < 32; bit *= 2) {
    const Value other = flashgrad::detail::cuda::shuffle_xor(value, bit);
    value = other > value ? other : value;
  }
  return value;
}

}  // namespace flashgrad_user
