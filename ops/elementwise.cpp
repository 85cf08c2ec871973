#include "elementwise.h"

#include "../tensor/witness.h"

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

Tensor gradient_of(const Partial& partial, const Point& p) {
  if (!partial.at_once || grad_enabled()) return partial.gradient(p);
  Tensor gradient = allocate_like(p.grad);
  run_formula(*partial.at_once, gradient.dtype(), gradient,
              {p.grad, partial.uses == uses_out ? p.out : p.x(), p.b.number.value_or(0)});
  return gradient;
}

}  // namespace

DType result_dtype(const char* op, Operands operands) {
  // Tensors with dimensions decide. Those without, and then numbers, count only if they are of a higher category.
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
  MapArgs args = {.formula = formula, .compute = wide(dtype), .out = view_of(out)};
  int i = 0;
  for (const Operand& operand : operands) {
    args.inputs[i] = broadcast_view(operand.tensor, out.shape());
    if (operand.number) note_number(operand.number->as<double>());
    args.constants[i++] = operand.number.value_or(0);
  }
  backend(out.device()).map(args);
}

Tensor elementwise(const char* op, Formula formula, Operands operands, const std::array<Partial, 3>& partials) {
  const OpScope scope(op);
  DType dtype = result_dtype(op, operands);
  if (!is_exact(formula) && !is_floating(dtype)) dtype = float32;
  Tensor out = allocate_result(op, operands, dtype);
  run_formula(formula, dtype, out, operands);
  if (!grad_enabled() && !modes().anomaly) return out;

  Tensors inputs(operands.size());
  std::array<std::optional<Number>, 3> numbers;
  std::array<Shape, 3> shapes;
  unsigned used = uses_nothing;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands.begin()[i];
    inputs[i] = operand.tensor;
    numbers[i] = operand.number;
    if (operand.number || !operand.tensor.requires_grad()) continue;
    shapes[i] = operand.tensor.shape();
    used |= partials[i].uses;
  }
  Tensors saved;
  for (size_t i = 0; i < 4; ++i) {
    if ((used >> i & 1U) != 0) saved.push_back(i < 3 ? inputs[i] : out);
  }

  const auto backward = [partials, numbers, shapes, used,
                         count = static_cast<int>(operands.size())](const Backward& pass) {
    int next = 0;
    const auto tensor = [&](int i) { return (used >> i & 1U) != 0 ? pass.saved(next++) : Tensor(); };
    const auto operand = [&](int i) {
      const Tensor kept = tensor(i);
      return numbers[i] ? Operand(*numbers[i]) : Operand(kept);
    };
    const Point point = {pass.grad(), operand(0), operand(1), operand(2), tensor(3)};
    Tensors grads(count);
    for (int i = 0; i < count; ++i) {
      if (pass.needs(i)) grads[i] = sum_to(gradient_of(partials[i], point), shapes[i]);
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
