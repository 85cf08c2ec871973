// One instruction of a program, over a run of values. Fused kernels and attention's variants both interpret with it.
#pragma once

#include "../expr/program.h"

namespace flashgrad::detail::cpu {

/// Computes `count` values of the instruction's type from as many of each operand's. The instruction must not be an
/// input or a reduction. `out` may be an operand of the same type.
void run_instruction(const Program& program, const Instruction& instruction, int64_t count, void* out,
                     const std::array<const void*, 3>& operands);

}  // namespace flashgrad::detail::cpu
