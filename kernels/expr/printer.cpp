#include "printer.h"

#include "../check.h"

namespace flashgrad::detail {
namespace {

using Kind = Instruction::Kind;

std::string constant(const Instruction& instruction) {
  if (instruction.kind == Kind::literal) {
    return message("{}({})", type_name(instruction.dtype), instruction.number.as<double>());
  }
  const char* member = instruction.integer() ? "integer" : instruction.dtype == float32 ? "single" : "real";
  return message("arguments.at[{}].{}", instruction.slot, member);
}

std::string tensor_address(const Program& program, int tensor) {
  return message("static_cast<const {}*>(arguments.at[{}].address)", type_name(program.tensors[tensor].dtype),
                 tensor_argument(tensor));
}

std::string operand_list(const Printer& printer, const Instruction& instruction) {
  std::string list;
  for (const Value operand : instruction.operands) {
    if (operand != no_value) list += (list.empty() ? "" : ", ") + printer.name(operand);
  }
  return list;
}

bool is_narrow(const Printer& printer, Value value) {
  return value == no_value || (value < std::ssize(printer.narrow) && printer.narrow[value]);
}

std::string call(const Printer& printer, Value value) {
  const Program& program = printer.program;
  const Instruction& instruction = program[value];
  const Formula formula = instruction.formula;
  const auto [a, b, c] = instruction.operands;
  if (formula == Formula::div && (program[a].depends & printer.inexact_inputs) != 0 && program[b].depends == 0) {
    return message("v{} * (1 / v{})", a, b);
  }
  if (!instruction.integer() && printer.overrides.contains(formula)) {
    return message("{}({})", printer.overrides.at(formula), operand_list(printer, instruction));
  }
  if (printer.as_lone_ops) {
    return message("evaluate_op<math::formula_{}, {}>({})", formula_name(formula), type_name(instruction.dtype),
                   operand_list(printer, instruction));
  }
  const bool needs_64_bits =
      formula == Formula::pow || formula == Formula::floor_divide || formula == Formula::remainder;
  const bool narrow = !needs_64_bits && is_narrow(printer, value) && is_narrow(printer, a) && is_narrow(printer, b) &&
                      is_narrow(printer, c);
  return message("math::formula_{}{{}}.operator()<{}>({})", formula_name(formula),
                 narrow ? "int" : type_name(instruction.dtype), operand_list(printer, instruction));
}

std::string bound_definition(const Printer& printer, Value value) {
  const Program& program = printer.program;
  const Instruction& instruction = program[value];
  switch (instruction.kind) {
    case Kind::input:
      return printer.inputs[instruction.slot];
    case Kind::read:
      return message("interval::read<{}>({}, v{})", type_name(instruction.dtype),
                     tensor_address(program, instruction.slot), instruction.operands[0]);
    case Kind::convert:
      return message("interval::convert(v{}, {})", instruction.operands[0], instruction.integer());
    case Kind::formula:
      return message("interval::apply(math::formula_{}{{}}, {}, {})", formula_name(instruction.formula),
                     instruction.integer(), operand_list(printer, instruction));
    default:
      return message("interval::point({})", constant(instruction));
  }
}

}  // namespace

std::string Printer::name(Value value) const {
  return message("v{}{}", value, value < std::ssize(in_packs) && in_packs[value] ? "[i]" : "");
}

std::string Printer::definition(Value value) const {
  const Instruction& instruction = program[value];
  const char* type = type_name(instruction.dtype);
  const Value first = instruction.operands[0];
  switch (instruction.kind) {
    case Kind::input:
      return inputs[instruction.slot];
    case Kind::read:
      return message("change_type<{}>({}[{}])", type, tensor_address(program, instruction.slot), name(first));
    case Kind::convert:
      return message("change_type<{}>({})", type, name(first));
    case Kind::round:
      return message("convert<{}>(convert<{}>({}))", type, type_name(DType(instruction.slot)), name(first));
    case Kind::formula:
      return call(*this, value);
    default:
      return constant(instruction);
  }
}

std::string Printer::statements(const std::vector<Value>& results) const {
  std::string text;
  for (const Value value : program.needed_for(results)) {
    const char* type = is_narrow(*this, value) ? "int" : type_name(program.dtype(value));
    text += message("    const {} v{} = {};\n", type, value, definition(value));
  }
  return text;
}

std::string Printer::bound_statements(const std::vector<Value>& results) const {
  std::string text;
  for (const Value value : program.needed_for(results)) {
    text += message("    const Interval v{} = {};\n", value, bound_definition(*this, value));
  }
  return text;
}

const char* type_name(DType dtype) {
  constexpr const char* names[] = {"bool",     "uint8_t", "uint16_t", "int32_t", "int64_t",
                                   "BFloat16", "float",   "double",   "Float16"};
  return names[static_cast<int>(dtype)];
}

ProgramArguments arguments_of(const Program& program) {
  ProgramArguments arguments{};
  for (Value value = 0; value < program.size(); ++value) {
    const Instruction& instruction = program[value];
    if (instruction.kind != Kind::number) continue;
    ProgramArgument& argument = arguments.at[instruction.slot];
    if (instruction.integer()) {
      argument.integer = instruction.number.as<int64_t>();
    } else if (instruction.dtype == float32) {
      argument.single = instruction.number.as<float>();
    } else {
      argument.real = instruction.number.as<double>();
    }
  }
  for (int tensor = 0; tensor < std::ssize(program.tensors); ++tensor) {
    arguments.at[tensor_argument(tensor)].address = program.tensors[tensor].data;
  }
  return arguments;
}

}  // namespace flashgrad::detail
