// A fused kernel as the CPU runs it: a list of steps over one patch of elements, each a vectorised loop. Values between
// steps lie in a few reused buffers, which stay in the first-level cache.
#pragma once

#include "../expr/fused.h"
#include "rows.h"

namespace flashgrad::detail::cpu {

struct FusedStep {
  enum class Action : unsigned char {
    load,     ///< from `view`
    mask,     ///< dropout's, at the positions in `view`
    compute,  ///< the instruction of `value`
    reduce,   ///< the same, for a reduction
    spread,   ///< from one value for each row to one for each element
    store,    ///< to `view`
    check,    ///< number `view` of the index checks
  };

  Action action = Action::compute;
  DType dtype = float32;
  bool per_row = false;  ///< whether it has one value for each row of the patch, and not each element
  /// Its values are the same in every patch, so it runs once.
  bool is_constant = false;
  /// Its values lie in `view` itself, and not in a buffer: an input that is read in place, or an output made there.
  bool lies_in_view = false;
  FormulaLoop loop = nullptr;  ///< a specialised loop for the commonest steps, which is cheap to call
  Value value = no_value;
  int view = -1;
  std::array<int, 3> operands = {-1, -1, -1};  ///< earlier steps
  int buffer = -1;
};

struct FusedSteps {
  /// `views` are those of `args`, as the patches see them.
  FusedSteps(const FusedArgs& args, const std::vector<View>& views);

  std::vector<FusedStep> steps;
  int buffers = 0;
  int widest_element = 4;  ///< in bytes
};

}  // namespace flashgrad::detail::cpu
