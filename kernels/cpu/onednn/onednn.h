// What oneDNN does for us. Each returns false if the build, the processor or the arguments rule it out.
#pragma once

#include "../../backend/shortcut_arguments.h"
#include "../gemm.h"

namespace flashgrad::detail::cpu::onednn {

bool multiplies_bfloat16();
/// As `gemm`, on the calling thread.
bool multiply(float alpha, const Block<const BFloat16>& a, const Block<const BFloat16>& b, float beta,
              const Block<float>& out);
bool multiply_with_avx512(float alpha, const Block<const float>& a, const Block<const float>& b, float beta,
                          const Block<float>& out);
bool convolve(const ConvolutionArgs& args);

}  // namespace flashgrad::detail::cpu::onednn
