#include "instruction.h"

#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// Rounds by storing and loading in that dtype, with the same code as an op that writes a tensor and one that reads it.
template <class From, class To>
void round_to(DType dtype, int64_t count, To* out, const From* in) {
  alignas(64) int64_t memory[piece];
  const View stored = {memory, dtype};
  for (int64_t first = 0; first < count; first += piece) {
    const int64_t n = std::min(piece, count - first);
    write_row(stored, 0, 1, n, in + first);
    const To* values = read_row(stored, 0, 1, n, out + first);
    if (values != out + first) std::copy_n(values, n, out + first);
  }
}

template <class T>
void run_as(const Program& program, const Instruction& instruction, int64_t count, T* out,
            const std::array<const void*, 3>& operands) {
  using Kind = Instruction::Kind;
  const auto operand = [&](int i) { return static_cast<const T*>(operands[i]); };
  if (instruction.kind == Kind::formula) {
    apply_formula(instruction.formula, count, out, operand(0), operand(1), operand(2));
  } else if (instruction.kind == Kind::convert || instruction.kind == Kind::round) {
    with_wide_type(program.dtype(instruction.operands[0]), [&]<class From>(From) {
      const auto* in = static_cast<const From*>(operands[0]);
      if (instruction.kind == Kind::round) return round_to(DType(instruction.slot), count, out, in);
      for (int64_t i = 0; i < count; ++i) out[i] = change_type<T>(in[i]);
    });
  } else if (instruction.kind == Kind::read) {
    const View& tensor = program.tensors[instruction.slot];
    const auto* offsets = static_cast<const int64_t*>(operands[0]);
    with_stored_type(tensor.dtype, [&]<class Stored>(Stored) {
      const auto* stored = tensor.as<const Stored>();
      for (int64_t i = 0; i < count; ++i) out[i] = change_type<T>(stored[offsets[i]]);
    });
  } else {
    std::fill_n(out, count, instruction.number.as<T>());
  }
}

}  // namespace

void run_instruction(const Program& program, const Instruction& instruction, int64_t count, void* out,
                     const std::array<const void*, 3>& operands) {
  with_wide_type(instruction.dtype,
                 [&]<class T>(T) { run_as(program, instruction, count, static_cast<T*>(out), operands); });
}

}  // namespace flashgrad::detail::cpu
