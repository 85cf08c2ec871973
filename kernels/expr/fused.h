// What a generated elementwise kernel takes, whether it comes from `fuse` or from a group of queued ops.
#pragma once

#include <string>

#include "bounds.h"

namespace flashgrad::detail {

/// outputs[i] = results[i] of the program, element by element. All views are strided, of one shape with at least one
/// element, and of any dtypes. There is at least one view. An output may be just the same view as an input.
struct FusedArgs {
  static constexpr int max_views = 32, max_masks = 4;

  const char* op = "";  ///< for the message about an index out of range
  const Program* program = nullptr;
  std::vector<View> inputs;
  std::vector<View> outputs;
  std::vector<Value> results;
  std::vector<IndexCheck> checks;
  /// The program may reduce along the last dimension, and an output may have a stride of 0 along it.
  bool by_rows = false;
  /// A bit for each input that is a dropout mask: 1 where an element is kept. Such a view points at a Dropout, and its
  /// strides count the positions in that mask.
  unsigned masks = 0;
  std::string parts;  ///< the ops in it, for the profiler

  bool is_mask(size_t input) const { return (masks >> input & 1U) != 0; }
  /// The outputs and then the inputs.
  std::vector<View> views() const;
  /// The same in as few dimensions as possible.
  std::vector<View> coalesced_views() const;
  /// The results, and then the values that the checks read.
  std::vector<Value> wanted() const;
  /// The instructions that those need, in order.
  std::vector<Value> needed() const { return program->needed_for(wanted()); }
  bool reduces() const;
};

/// A bit for each view whose last stride is 0.
unsigned per_row_views(const std::vector<View>& views);

/// Which values are constant along a row, given the views that are.
std::vector<bool> per_row_values(const FusedArgs& args, unsigned per_row_views);

}  // namespace flashgrad::detail
