#include "bounds.h"

namespace flashgrad::detail {
namespace {

using Kind = Instruction::Kind;

/// For each instruction up to `result`, the condition under which `result` uses it; `no_value` if it never does.
std::vector<Value> conditions_of_use(Program& program, Value result, unsigned unknown) {
  const Value always = program.literal(true);
  std::vector<Value> used(result + 1, no_value);
  used[result] = always;

  for (Value value = result; value >= 0; --value) {
    const Instruction instruction = program[value];
    if (used[value] == no_value) continue;
    const Formula formula = instruction.formula;
    const Value first = instruction.operands[0];
    const bool branches =
        formula == Formula::where || formula == Formula::logical_and || formula == Formula::logical_or;

    for (int i = 0; i < 3; ++i) {
      const Value operand = instruction.operands[i];
      if (operand == no_value || !program[operand].reads) continue;
      Value condition = used[value];
      if (branches && i > 0 && (program[first].depends & unknown) == 0) {
        const bool if_false = i == 2 || formula == Formula::logical_or;
        const Value taken = program.apply(if_false ? Formula::equal : Formula::not_equal, first, program.literal(0));
        condition = program.apply(Formula::logical_and, condition, taken);
      }
      used[operand] =
          used[operand] == no_value ? condition : program.apply(Formula::logical_or, used[operand], condition);
    }
  }
  return used;
}

}  // namespace

Bounds::Bounds(const Program& program, const std::vector<Value>& results, bool may_read)
    : program_(program), order_(program.needed_for(results)), bounds_(program.size()), may_read_(may_read) {}

void Bounds::compute(std::span<const Interval> inputs) {
  for (const Value value : order_) {
    with_wide_type(program_.dtype(value), [&]<class T>(T) { bounds_[value] = bound<T>(program_[value], inputs); });
  }
}

template <class T>
Interval Bounds::bound(const Instruction& instruction, std::span<const Interval> inputs) const {
  const Interval a = (*this)[instruction.operands[0]];
  Interval result = interval::anything();
  switch (instruction.kind) {
    case Kind::input:
      return inputs[instruction.slot];
    case Kind::number:
    case Kind::literal:
      return interval::point(instruction.number.as<T>());
    case Kind::convert:
      return interval::convert(a, instruction.integer());
    case Kind::read:
      if (may_read_) {
        const View& tensor = program_.tensors[instruction.slot];
        with_stored_type(tensor.dtype, [&]<class S>(S) { result = interval::read<T>(tensor.as<const S>(), a); });
      }
      break;
    case Kind::formula:
      with_formula<double>(instruction.formula, [&](auto formula) {
        result = interval::apply(formula, instruction.integer(), a, (*this)[instruction.operands[1]],
                                 (*this)[instruction.operands[2]]);
      });
      break;
    default:
      break;
  }
  return result;
}

std::vector<IndexCheck> index_checks(Program& program, Value result, std::span<const Interval> inputs,
                                     unsigned unknown) {
  std::vector<Value> indices;
  for (const Read& read : program.reads()) indices.insert(indices.end(), read.index.begin(), read.index.end());
  Bounds bounds(program, indices, false);
  bounds.compute(inputs);

  std::vector<IndexCheck> checks;
  std::vector<Value> used;
  for (const Read& read : program.reads()) {
    const Shape& shape = program.tensors[read.tensor].shape;
    for (int dim = 0; dim < shape.size() && read.value <= result; ++dim) {
      if (bounds[read.index[dim]].within(0, static_cast<double>(shape[dim] - 1))) continue;
      if (used.empty()) used = conditions_of_use(program, result, unknown);
      if (used[read.value] == no_value) continue;
      const Value index = program.apply(Formula::where, used[read.value], read.index[dim], program.literal(0));
      checks.push_back({index, program.last_index(read.tensor, dim), read.tensor, dim});
    }
  }
  return checks;
}

}  // namespace flashgrad::detail
