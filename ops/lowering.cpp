#include "lowering.h"

#include "../tensor/change_detection.h"
#include "support.h"

namespace flashgrad::detail {

void Lowering::bind(const Expr& placeholder, Value value) {
  values_[&placeholder.node()] = value;
  held_.push_back(placeholder);
}

Value Lowering::lower(const Expr& expression) {
  using Kind = Instruction::Kind;
  const ExprNode& node = expression.node();
  if (const auto known = values_.find(&node); known != values_.end()) return known->second;

  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (const Expr& operand : node.operands) operands.push_back(lower(operand));

  Value value = no_value;
  switch (node.kind) {
    case Kind::input:
      fail("{}: an Expr was kept from another call; it has a meaning only inside the lambda that received it", op_);
    case Kind::number:
      note_number(node.number.as<double>());
      value = program_.number(node.number);
      break;
    case Kind::literal:
      value = program_.literal(node.number);
      break;
    case Kind::read:
      value = lower_read(node.tensor, operands);
      break;
    case Kind::convert:
      value = program_.as_integer(operands[0]);
      break;
    default:
      operands.resize(3, no_value);
      value = program_.apply(node.formula, operands[0], operands[1], operands[2], node.slot);
      if (node.formula == Formula::pow && program_[value].integer()) {
        const auto power = program_[operands[1]].number.as<double>();
        check(power >= 0, "{}: integers cannot be raised to the negative integer {}; write {:.1f}", op_, power, power);
      }
  }
  bind(expression, value);
  return value;
}

Value Lowering::lower_read(const Tensor& tensor, const std::vector<Value>& index) {
  check(tensor.device() == device_, "{}: a captured tensor of shape {} is on {}, but the inputs are on {}", op_,
        tensor.shape(), tensor.device(), device_);
  for (size_t dim = 0; dim < index.size(); ++dim) {
    check(program_[index[dim]].integer(),
          "{}: index {} into a captured tensor of shape {} is a float; use floor_divide or to_integer", op_, dim,
          tensor.shape());
  }
  const auto found = std::find_if(captured_.begin(), captured_.end(), [&](const Tensor& x) { return x.is(tensor); });
  if (found != captured_.end()) return program_.read(static_cast<int>(found - captured_.begin()), index);
  captured_.push_back(tensor);
  return program_.read(program_.capture(view_of(tensor)), index);
}

}  // namespace flashgrad::detail
