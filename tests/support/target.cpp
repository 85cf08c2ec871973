#include "target.h"

namespace flashgrad::test {

std::string Target::obstacle() const {
  if (device == cpu) return {};
  if (!cuda_available()) return "no GPU: " + cuda_status().reason;
  const int capability = device_info(cuda).compute_capability;
  const bool runs = kernel == AttentionKernel::hopper        ? capability == 90
                    : kernel == AttentionKernel::tensor_core ? capability >= 80
                                                             : true;
  return runs ? "" : "not a kernel for " + device_info(cuda).name;
}

Tensor Target::leaf(const Tensor& values) const {
  return detach(to(to(detach(values), dtype), device)).set_requires_grad();
}

Tensors Target::place(const Tensors& values) const {
  Tensors leaves;
  for (const Tensor& value : values) {
    const bool is_float = is_floating(value.dtype());
    const DType stored = !is_float ? value.dtype() : leaves.size() < 3 ? dtype : detail::promote(dtype, float32);
    leaves.push_back(clone(to(to(detach(value), stored), device)).set_requires_grad(is_float));
  }
  return leaves;
}

Tensor exact_randn(const Shape& shape) { return to(to(randn(shape, {bfloat16}), float16), float64); }

}  // namespace flashgrad::test
