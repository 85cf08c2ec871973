// The source of attention kernels that are compiled on demand. It needs no GPU, so tests give it to NVRTC anywhere.
#pragma once

#include "../../expr/variant.h"
#include "shared_budget.h"

namespace flashgrad::detail::cuda::flash {

struct KernelSource {
  const char* family;             ///< as in "simple", for simple_forward.h and simple_backward.h
  std::string forward, backward;  ///< the kernel types, in terms of `Variant`
  bool tensor_cores = false;      ///< they use strip.h, and take the hardware's approximate tanh
  bool mask_bits = false;         ///< they read `MaskMap::bits`
};

inline KernelSource tensor_core_source(DType dtype, int size, SharedBudget budget) {
  const std::string cores = budget == SharedBudget::turing ? "Turing" : std::string("Ampere<") + type_name(dtype) + ">";
  const std::string first = "<" + cores + ", " + std::to_string(size) + ", ";
  return {"tensor_core", "TensorCoreForward" + first + "Variant>",
          "TensorCoreBackward" + first + "SharedBudget(" + std::to_string(static_cast<int>(budget)) + "), Variant>",
          true};
}

inline KernelSource hopper_source(DType dtype, int size, bool drops, bool mask_bits) {
  const std::string parameters =
      std::string("<") + type_name(dtype) + ", " + std::to_string(size) + (drops ? ", true" : ", false") + ", Variant>";
  return {"hopper", "HopperForward" + parameters, "HopperBackward" + parameters, true, mask_bits};
}

/// Exports attention_forward, attention_backward and attention_mask_map. `variant` may be null.
inline std::string source_text(const KernelSource& kernels, const BoundVariant* variant, bool any_scale = false) {
  FormulaOverrides overrides;
  if (kernels.tensor_cores) overrides[Formula::tanh] = "fast_tanh";
  const std::string family = kernels.family;

  std::string text = "#include \"portable/interval.h\"\n";
  for (const std::string& header : {family + "_forward", family + "_backward", std::string("mask_map")}) {
    text += "#include \"cuda/attention/" + header + ".h\"\n";
  }
  text += "namespace flashgrad::detail::cuda::flash {\n";
  text += variant != nullptr ? variant_source(*variant, "Printed", overrides) : "using Printed = Plain<float>;\n";
  const std::string scaled = any_scale ? "AnyScale<Printed>" : "Printed";
  text += "using Variant = " + (kernels.mask_bits ? "WithMaskBits<" + scaled + ">" : scaled) + ";\n";
  text += "FG_EXPORT_KERNEL(attention_forward, " + kernels.forward + ")\n";
  text += "FG_EXPORT_KERNEL(attention_backward, " + kernels.backward + ")\n";
  return text + "FG_EXPORT_KERNEL(attention_mask_map, FillMaskMap<Variant>)\n}\n";
}

/// Exports attention_forward alone.
inline std::string split_keys_source(DType dtype, const BoundVariant& variant) {
  return "#include \"portable/interval.h\"\n#include \"cuda/attention/split_keys_forward.h\"\n"
         "namespace flashgrad::detail::cuda::flash {\n" +
         variant_source(variant, "Variant") + "FG_EXPORT_KERNEL(attention_forward, SplitKeysForward<" +
         type_name(dtype) + ", Variant>)\n}\n";
}

}  // namespace flashgrad::detail::cuda::flash
