// A plain op as a queue holds it: a formula or a reduction along rows, over strided parts of memory.
#pragma once

#include "../backend/arguments.h"
#include "memory.h"

namespace flashgrad::detail::fusion {

/// Where an operand's elements lie, for each position in its op's shape. With no memory and no strides, there is no
/// such operand.
struct Access {
  Memory* memory = nullptr;
  int64_t offset = 0;  ///< in elements, like the strides
  DType dtype = float32;
  Shape strides;  ///< 0 where it is broadcast, and once it is queued, along any size of 1

  bool operator==(const Access&) const = default;
  View view(const Shape& shape) const { return {memory->data() + offset * element_size(dtype), dtype, shape, strides}; }
};

struct Op {
  Formula formula = Formula::copy;
  /// If set, it reduces operand 1 along the last dimension, along which the output's stride is 0.
  std::optional<Combine> combine;
  DType compute = float32;
  Shape shape;
  /// The output, and then the inputs. An input that is left out is replaced by its constant.
  std::array<Access, 4> operands;
  std::array<Number, 3> constants;
  /// Of Formula::dropout, whose operand 2 has no memory: its strides count the positions in the mask.
  Dropout dropout;

  const Access& output() const { return operands[0]; }
  std::span<const Access> inputs() const { return std::span(operands).subspan(1); }
  Device device() const { return output().memory->device; }
  bool is_dropout() const { return formula == Formula::dropout; }
};

/// `out` and `in` are contiguous, and of one floating dtype.
Op dropout_op(const Shape& shape, const Access& out, const Access& in, const Dropout& dropout);

/// Runs it in its built-in kernel, without flushing any queue.
void run_alone(const Op& op);

/// An op in a queue. It keeps its operands' memory alive.
struct QueuedOp {
  QueuedOp(const Op& op, std::string caller);

  Op op;
  std::string caller;     ///< the op that the program called, if a profiler wants to know
  bool makes_new_values;  ///< as opposed to changing old ones in place
  std::array<Claim, 4> claims;
  std::array<Claim, 3> recompute_claims;  ///< on its inputs, while it is a recomputation
};

using QueuedOps = std::vector<std::unique_ptr<QueuedOp>>;

}  // namespace flashgrad::detail::fusion
