#include "in_place.h"

#include "elementwise.h"

namespace flashgrad {

using namespace detail;

namespace {

void check_writable(const char* op, const Tensor& x, Operands operands) {
  for (const Operand& operand : operands) {
    if (operand.number) continue;
    check(operand.tensor.defined(), "{}: a tensor is undefined", op);
    check(!needs_grad({operand.tensor}), "{}: has no gradient, but a tensor {} requires one; use it under NoGrad", op,
          operand.tensor.shape());
    check(broadcast_shapes(op, x.shape(), operand.tensor.shape()) == x.shape(), "{}: {} does not broadcast to {}", op,
          operand.tensor.shape(), x.shape());
  }
  check_distinct_elements(op, x);
}

/// An operand that overlaps `x` in another layout would be read after it was overwritten, so it is copied.
Operand apart_from(const Tensor& x, const Operand& operand) {
  if (operand.number) return operand;
  const TensorImpl& a = x.impl();
  const TensorImpl& b = operand.tensor.impl();
  if (a.storage != b.storage || (a.offset == b.offset && a.shape == b.shape && a.strides == b.strides)) return operand;
  return copy_of(operand.tensor);
}

/// x = formula(a, b, c), where one of the operands is x.
Tensor update(const char* op, Formula formula, const Tensor& x, const Operand& a, const Operand& b,
              const Operand& c = false) {
  check_writable(op, x, {a, b, c});
  check_same_device(op, {a.tensor, b.tensor, c.tensor});
  const DType given = result_dtype(op, {a, b, c});
  const DType dtype = is_exact(formula) || is_floating(given) ? given : float32;
  check(is_floating(x.dtype()) || (!is_floating(dtype) && x.dtype() != boolean),
        "{}: the result does not fit a tensor of {}", op, x.dtype());
  run_formula(formula, dtype, x, {apart_from(x, a), apart_from(x, b), apart_from(x, c)});
  mark_changed(x);
  return x;
}

}  // namespace

Destination::Destination(Tensor&& x) : Tensor(std::move(x)) {
  check(!defined() || !impl().is_selection || shared_impl().use_count() > 1,
        "an in-place op was given a temporary copy, such as x[ids], and would change nothing; write x[ids] = values");
}

Tensor copy_(const Destination& to, const Tensor& from) {
  FG_OP;
  check_writable("copy_", to, {to, from});
  copy_values(to, apart_from(to, from).tensor);
  mark_changed(to);
  return to;
}

Tensor fill_(const Destination& x, Number value) {
  FG_OP;
  check_writable("fill_", x, {x});
  check_holds("fill_", x.dtype(), value);
  fill_values(x, value);
  mark_changed(x);
  return x;
}

Tensor add_(const Destination& x, const Operand& other, const Operand& alpha) {
  FG_OP;
  return update("add_", Formula::multiply_add, x, other, alpha, x);
}
Tensor sub_(const Destination& x, const Operand& other) {
  FG_OP;
  return update("sub_", Formula::sub, x, x, other);
}
Tensor mul_(const Destination& x, const Operand& other) {
  FG_OP;
  return update("mul_", Formula::mul, x, x, other);
}
Tensor div_(const Destination& x, const Operand& other) {
  FG_OP;
  return update("div_", Formula::div, x, x, other);
}
Tensor lerp_(const Destination& x, const Operand& end, const Operand& weight) {
  FG_OP;
  return update("lerp_", Formula::lerp, x, x, end, weight);
}

}  // namespace flashgrad
