#include "op.h"

#include "../backend/backend.h"

namespace flashgrad::detail::fusion {

Op dropout_op(const Shape& shape, const Access& out, const Access& in, const Dropout& dropout) {
  const Access positions = {.dtype = boolean, .strides = contiguous_strides(shape)};
  return {Formula::dropout, {}, wide(in.dtype), shape, {out, in, positions}, {0, 0, dropout.scale}, dropout};
}

void run_alone(const Op& op) {
  Backend& kernels = backend(op.device());
  const auto view = [&](int operand) {
    return op.operands[operand].memory != nullptr ? op.operands[operand].view(op.shape) : View{};
  };
  if (op.combine) {
    const int64_t rows = op.shape[0];
    kernels.reduce({*op.combine, reshaped(view(0), {rows, 1}), {}, reshaped(view(1), {rows, op.shape[1], 1})});
  } else if (op.is_dropout()) {
    kernels.dropout({reshaped(view(0), op.shape), reshaped(view(1), op.shape), op.dropout});
  } else {
    kernels.map({op.formula, op.compute, view(0), {view(1), view(2), view(3)}, op.constants});
  }
}

QueuedOp::QueuedOp(const Op& op, std::string caller)
    : op(op), caller(std::move(caller)), makes_new_values(!op.output().memory->is_allocated()) {
  for (int i = 0; i < 4; ++i) {
    Access& access = this->op.operands[i];
    // Such a stride means nothing, and would make equal accesses look different.
    for (int d = 0; d < access.strides.size(); ++d) {
      if (op.shape[d] == 1) access.strides[d] = 0;
    }
    if (Memory* memory = access.memory) claims[i] = Claim(*memory, i == 0 ? memory->writers : memory->readers);
  }
}

}  // namespace flashgrad::detail::fusion
