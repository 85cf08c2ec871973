#include "program.h"

#include "../check.h"

namespace flashgrad::detail {
namespace {

using Kind = Instruction::Kind;

}  // namespace

bool Program::is_literal(Value value, double number) const {
  return instructions_[value].kind == Kind::literal && instructions_[value].number.as<double>() == number;
}

std::vector<Value> Program::needed_for(const std::vector<Value>& results) const {
  std::vector<bool> needed(size());
  const auto mark = [&](const auto& values) {
    for (const Value value : values) {
      if (value != no_value) needed[value] = true;
    }
  };
  mark(results);
  std::vector<Value> order;
  order.reserve(size());
  for (Value value = size() - 1; value >= 0; --value) {
    if (!needed[value]) continue;
    mark(instructions_[value].operands);
    order.push_back(value);
  }
  std::ranges::reverse(order);
  return order;
}

std::string Program::key(const std::vector<Value>& results) const {
  std::vector<int64_t> words(results.begin(), results.end());
  for (const Value value : needed_for(results)) {
    const Instruction& each = instructions_[value];
    const int64_t detail = each.kind == Kind::literal ? bit_cast<int64_t>(each.number.as<double>())
                           : each.kind == Kind::read  ? static_cast<int64_t>(tensors[each.slot].dtype)
                                                      : 0;
    words.insert(words.end(), {value, static_cast<int64_t>(each.kind), static_cast<int64_t>(each.dtype),
                               static_cast<int64_t>(each.formula), each.slot, detail});
    words.insert(words.end(), each.operands.begin(), each.operands.end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

Value Program::push(Instruction instruction) {
  for (const Value operand : instruction.operands) {
    if (operand == no_value) continue;
    instruction.depends |= instructions_[operand].depends;
    instruction.reads |= instructions_[operand].reads;
  }
  instructions_.push_back(instruction);
  return size() - 1;
}

Value Program::append(Instruction instruction) {
  const auto [a, b, c] = instruction.operands;
  const int detail =
      instruction.kind == Kind::literal ? bit_cast<int>(instruction.number.as<float>()) : instruction.slot;
  const auto [entry, is_new] = known_.insert({{static_cast<int>(instruction.kind), static_cast<int>(instruction.dtype),
                                               static_cast<int>(instruction.formula), a, b, c, detail},
                                              size()});
  return is_new ? push(instruction) : entry->second;
}

// A tensor takes two arguments: its address and its gradient's.
void Program::claim_arguments(int count) {
  check(numbers_ + 2 * static_cast<int>(tensors.size()) + count <= ProgramArguments::capacity,
        "an expression captures too much: it can hold {} numbers, of which a tensor takes 2, and 3 more for each "
        "dimension. Put the numbers in one tensor and read them with at()",
        ProgramArguments::capacity);
}

Value Program::input(int slot, bool integer) {
  return append({.kind = Kind::input, .dtype = type_of(integer), .slot = slot, .depends = 1U << slot});
}

Value Program::number(Number value, DType dtype) {
  claim_arguments(1);
  return push({.kind = Kind::number, .dtype = dtype, .slot = numbers_++, .number = value});
}

Value Program::literal(Number value) {
  return append({.kind = Kind::literal, .dtype = type_of(value.dtype() != float64), .number = value});
}

int Program::capture(const View& tensor) {
  claim_arguments(2);
  tensors.push_back(tensor);
  return static_cast<int>(tensors.size()) - 1;
}

Value Program::layout_number(std::array<int, 3> name, int64_t value) {
  if (!layout_numbers_.contains(name)) layout_numbers_[name] = number(value);
  return layout_numbers_[name];
}

Value Program::last_index(int tensor, int dim) {
  return layout_number({tensor, dim, 0}, tensors[tensor].shape[dim] - 1);
}

Value Program::offset(int tensor, const std::vector<Value>& index, bool contiguous) {
  const Shape strides = contiguous ? contiguous_strides(tensors[tensor].shape) : tensors[tensor].strides;
  Value sum = literal(0);
  for (int dim = 0; dim < strides.size(); ++dim) {
    Value term = apply(Formula::maximum, apply(Formula::minimum, index[dim], last_index(tensor, dim)), literal(0));
    if (dim + 1 < strides.size() || strides[dim] != 1) {
      term = apply(Formula::mul, term, layout_number({tensor, dim, contiguous ? 2 : 1}, strides[dim]));
    }
    sum = dim == 0 ? term : apply(Formula::add, sum, term);
  }
  return sum;
}

Value Program::contiguous_offset(const Read& read) { return offset(read.tensor, read.index, true); }

Value Program::read(int tensor, const std::vector<Value>& index) {
  const Value at = offset(tensor, index, false);
  const int before = size();
  const Value value = append({.kind = Kind::read,
                              .dtype = type_of(!is_floating(tensors[tensor].dtype)),
                              .operands = {at, no_value, no_value},
                              .slot = tensor,
                              .reads = true});
  if (value == before) reads_.push_back({value, tensor, index});
  return value;
}

Value Program::as_real(Value x) {
  const Instruction from = instructions_[x];
  if (!from.integer()) return x;
  if (from.kind == Kind::literal) return literal(from.number.as<double>());
  return append({.kind = Kind::convert, .dtype = real_, .operands = {x, no_value, no_value}});
}

Value Program::as_integer(Value x) {
  if (instructions_[x].integer()) return x;
  return append({.kind = Kind::convert, .dtype = int64, .operands = {x, no_value, no_value}});
}

Value Program::as_truth(Value x) {
  const Instruction& from = instructions_[x];
  const Instruction& source = from.kind == Kind::convert ? instructions_[from.operands[0]] : from;
  return from.integer() && gives_truth(source.formula) ? x : apply(Formula::not_equal, x, literal(0));
}

Value Program::apply(Formula formula, Value a, Value b, Value c, int slot) {
  if (formula == Formula::where) a = as_truth(a);
  Instruction instruction{.dtype = type_of(is_exact(formula)), .formula = formula, .operands = {a, b, c}, .slot = slot};
  for (const Value operand : instruction.operands) {
    if (operand != no_value && !instructions_[operand].integer()) instruction.dtype = real_;
  }
  for (Value& operand : instruction.operands) {
    if (operand != no_value && !instruction.integer()) operand = as_real(operand);
  }
  const Value result = append(instruction);
  return gives_truth(formula) ? as_integer(result) : result;
}

}  // namespace flashgrad::detail
