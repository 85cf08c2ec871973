#include "onednn.h"

namespace flashgrad::detail::cpu::onednn {

bool multiplies_bfloat16() { return false; }
bool multiply(float /*alpha*/, const Block<const BFloat16>& /*a*/, const Block<const BFloat16>& /*b*/, float /*beta*/,
              const Block<float>& /*out*/) {
  return false;
}
bool multiply_with_avx512(float /*alpha*/, const Block<const float>& /*a*/, const Block<const float>& /*b*/,
                          float /*beta*/, const Block<float>& /*out*/) {
  return false;
}
bool convolve(const ConvolutionArgs& /*args*/) { return false; }

}  // namespace flashgrad::detail::cpu::onednn
