// What the kernel behind a user's elementwise expression takes.
#pragma once

#include <string>

#include "bounds.h"

namespace flashgrad::detail {

/// outputs[i] = results[i] of the program, element by element. All views are strided, of one shape with at least one
/// element, and of any dtypes. There is at least one input, and there may be no output.
struct FusedArgs {
  static constexpr int max_views = 24;

  const char* op = "";  ///< for the message about an index out of range
  const Program* program = nullptr;
  std::vector<View> inputs;
  std::vector<View> outputs;
  std::vector<Value> results;
  std::vector<IndexCheck> checks;

  /// The outputs and then the inputs, in as few dimensions as possible.
  std::vector<View> coalesced_views() const;
  /// The GPU's kernels, `fused_elements` and `fused_runs`. Shapes and captured values do not enter into it.
  std::string source() const;
};

}  // namespace flashgrad::detail
