// One layer of an LSTM or a GRU, over whole sequences.
#pragma once

#include "operand.h"

namespace flashgrad::detail {

/// Of one direction. The biases are both there or both undefined.
struct RecurrentWeights {
  Tensor weight_ih, weight_hh, bias_ih, bias_hh;
};

struct Recurrence {
  Tensor output;  ///< [batch, time, directions * hidden], in the matmuls' dtype
  Tensor h, c;    ///< [directions, batch, hidden], in at least float32
};

/// Runs over x [batch, time, size] from the states `h` and `c`, and a second direction runs backwards. It is a GRU if
/// `c` is undefined. `lengths` is int64 [batch] or undefined. The caller has checked all of them.
Recurrence recurrence(const char* op, const Tensor& x, const std::vector<RecurrentWeights>& directions,
                      const Tensor& lengths, const Tensor& h, const Tensor& c);

}  // namespace flashgrad::detail
