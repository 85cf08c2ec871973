// The source of the tensor-core kernels that are compiled on demand. It needs no GPU, so tests give it to NVRTC
// anywhere.
#pragma once

#include <string>

#include "../../expr/printer.h"

namespace flashgrad::detail::cuda::chunked {

/// Exports fill_tables, carry_state, carry_gradient and find_gradients, for keys of so many parts.
inline std::string source_text(DType dtype, int parts) {
  return std::string(R"(#include "cuda/recurrent/gradients.h"
#include "cuda/recurrent/states.h"
#include "cuda/recurrent/tables.h"
namespace flashgrad::detail::cuda::chunked {
using Element = )") +
         type_name(dtype) + ";\nconstexpr int key_parts = " + std::to_string(parts) + R"(;
FG_EXPORT_KERNEL(fill_tables, FillTables<Element>)
FG_EXPORT_KERNEL(carry_state, CarryState<Element, key_parts>)
FG_EXPORT_KERNEL(carry_gradient, CarryGradient<Element, key_parts>)
FG_EXPORT_KERNEL(find_gradients, FindGradients<Element>)
}
)";
}

}  // namespace flashgrad::detail::cuda::chunked
