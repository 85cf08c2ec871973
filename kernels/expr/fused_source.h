// The source of a GPU's generated elementwise kernel. cuda/fused.h has the parts that it is put together from.
#pragma once

#include "fused.h"

namespace flashgrad::detail {

/// What a kernel is compiled for, beside its program and dtypes. No size, stride or captured value is part of it.
struct FusedForm {
  unsigned per_row_views = 0;
  bool needs_64_bits = false;  ///< for its indices
};

/// A cache key: equal for calls that have the same source, and much cheaper to make.
std::string fused_key(const FusedArgs& args, const FusedForm& form);
/// It exports `fused_kernel`.
std::string fused_source(const FusedArgs& args, const FusedForm& form);

}  // namespace flashgrad::detail
