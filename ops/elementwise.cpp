#include "elementwise.h"

#include "../tensor/change_detection.h"

namespace flashgrad::detail {
namespace {

int category(DType dtype) { return is_floating(dtype) ? 2 : dtype == boolean ? 0 : 1; }

Tensor allocate_result(const char* op, Operands operands, DType dtype) {
  Shape shape;
  Tensor first;
  for (const Operand& operand : operands) {
    if (operand.number) continue;
    if (!first.defined()) first = operand.tensor;
    check_same_device(op, {first, operand.tensor});
    shape = broadcast_shapes(op, shape, operand.tensor.shape());
  }
  return allocate(shape, dtype, first.defined() ? first.device() : Device::cpu);
}

}  // namespace

DType result_dtype(const char* op, Operands operands) {
  // As in PyTorch, tensors with dimensions decide. 0-D tensors, and then numbers, count only if they are of a higher
  // category (bool, integer, float).
  std::array<std::optional<DType>, 3> by_rank;
  for (const Operand& operand : operands) {
    check(operand.number || operand.tensor.defined(), "{}: a tensor is undefined", op);
    const DType dtype = operand.number ? default_dtype(operand.number->dtype()) : operand.tensor.dtype();
    std::optional<DType>& slot = by_rank[operand.number ? 2 : operand.tensor.dim() == 0 ? 1 : 0];
    slot = promote(slot.value_or(dtype), dtype);
  }
  DType result = boolean;
  for (const std::optional<DType>& dtype : by_rank) {
    if (dtype && category(*dtype) > category(result)) result = *dtype;
  }
  return result;
}

void run_formula(Formula formula, DType dtype, const Tensor& out, Operands operands) {
  std::array<const Tensor*, 3> inputs{};
  std::array<Number, 3> constants;
  int i = 0;
  for (const Operand& operand : operands) {
    inputs[i] = &operand.tensor;
    if (operand.number) note_number(operand.number->as<double>());
    constants[i++] = operand.number.value_or(0);
  }
  map_values(formula, wide(dtype), out, inputs, constants);
}

Tensor elementwise(const char* op, Rule rule, Operands operands) {
  const OpScope scope(op);
  DType dtype = result_dtype(op, operands);
  if (!is_exact(rule.formula) && !is_floating(dtype)) dtype = float32;
  Tensor out = allocate_result(op, operands, dtype);
  run_formula(rule.formula, dtype, out, operands);
  if (!grad_enabled() && !modes().anomaly) return out;

  const int count = static_cast<int>(operands.size());
  Tensors inputs(count);
  std::array<std::optional<Number>, 3> numbers;
  std::array<Shape, 3> shapes;
  unsigned used = 0;
  for (int i = 0; i < count; ++i) {
    const Operand& operand = operands.begin()[i];
    inputs[i] = operand.tensor;
    numbers[i] = operand.number;
    if (operand.number || !operand.tensor.requires_grad() || !grad_enabled()) continue;
    shapes[i] = operand.tensor.shape();
    used |= inputs_used(rule, i);
  }
  Tensors saved;
  for (int i = 0; i <= rule_output; ++i) {
    if ((used >> i & 1U) != 0) saved.push_back(i == rule_output ? out : inputs[i]);
  }

  const auto backward = [rule, numbers, shapes, used, count](const Backward& pass) {
    RuleInputs known;
    for (int i = 0, next = 0; i <= rule_output; ++i) {
      if ((used >> i & 1U) == 0) continue;
      const Tensor& kept = pass.saved(next++);
      known[i] = kept.defined() ? Operand(kept) : Operand(*numbers[i]);
    }
    known[rule_gradient] = pass.grad();
    Tensors grads(count);
    for (int i = 0; i < count; ++i) {
      if (pass.needs(i)) grads[i] = sum_to(operand_gradient(rule, i, known), shapes[i]);
    }
    return grads;
  };
  return record_plain(op, out, std::move(inputs), std::move(saved), backward);
}

Tensor predicate(const char* op, Formula formula, const Operand& a, const Operand& b) {
  const OpScope scope(op);
  const DType dtype = result_dtype(op, {a, b});
  Tensor out = allocate_result(op, {a, b}, boolean);
  // A number is rounded as the tensor was, so that a bfloat16 made from 0.1 equals 0.1.
  const auto rounded = [&](const Operand& side) -> Operand {
    if (!is_half(dtype) || !side.number) return side;
    const auto number = side.number->as<float>();
    return dtype == float16 ? static_cast<float>(Float16(number)) : static_cast<float>(BFloat16(number));
  };
  run_formula(formula, dtype, out, {rounded(a), rounded(b)});
  return out;
}

}  // namespace flashgrad::detail
