// The source of attention kernels that are compiled on demand. It needs no GPU, so tests give it to NVRTC anywhere.
#pragma once

#include "../../check.h"
#include "../../expr/variant.h"

namespace flashgrad::detail::cuda::flash {

struct KernelSource {
  const char* family;             ///< as in "simple", for simple_forward.h and simple_backward.h
  std::string forward, backward;  ///< the kernel types, in terms of `Variant`
  bool tensor_cores = false;      ///< they use strip.h, and take the hardware's approximate tanh
};

/// Exports attention_forward, attention_backward and attention_mask_map. `variant` may be null.
inline std::string source_text(const KernelSource& kernels, const BoundVariant* variant, bool any_scale = false) {
  constexpr const char* pattern = R"(
#include "cuda/attention/mask_map.h"
#include "cuda/attention/{0}_backward.h"
#include "cuda/attention/{0}_forward.h"
#include "portable/interval.h"

namespace flashgrad::detail::cuda::flash {{
{1}
using Variant = {2};
FG_EXPORT_KERNEL(attention_forward, {3})
FG_EXPORT_KERNEL(attention_backward, {4})
FG_EXPORT_KERNEL(attention_mask_map, FillMaskMap<Variant>)
}}
)";
  FormulaOverrides overrides;
  if (kernels.tensor_cores) overrides[Formula::tanh] = "fast_tanh";
  const std::string definition =
      variant != nullptr ? variant_source(*variant, "Printed", overrides) : "using Printed = Plain<float>;";
  return message(pattern, kernels.family, definition, any_scale ? "AnyScale<Printed>" : "Printed", kernels.forward,
                 kernels.backward);
}

}  // namespace flashgrad::detail::cuda::flash
