#include "evaluator.h"

#include "instruction.h"

namespace flashgrad::detail::cpu {
namespace {

using Kind = Instruction::Kind;

Spread join(Spread a, Spread b) { return a == b || b == Spread::uniform ? a : a == Spread::uniform ? b : Spread::full; }

}  // namespace

Evaluator::Evaluator(const Program& program, const std::vector<Spread>& inputs, int64_t capacity)
    : program_(program), capacity_(capacity), inputs_(inputs.size()), results_(program.size()) {
  const auto is_counter = [&](Value value) {
    return program[value].kind == Kind::input &&
           (spread(value) == Spread::by_row || spread(value) == Spread::by_column);
  };
  for (Value value = 0; value < program.size(); ++value) {
    const Instruction& instruction = program[value];
    // A pass may leave out the last inputs, if nothing that it computes needs them.
    const bool is_given = instruction.kind == Kind::input && instruction.slot < std::ssize(inputs);
    Spread joined = is_given ? inputs[instruction.slot] : Spread::uniform;
    for (const Value operand : instruction.operands) {
      if (operand != no_value) joined = join(joined, spread(operand));
    }
    // Most variants use query - key, which is constant along each diagonal.
    const bool is_distance = instruction.formula == Formula::sub && joined == Spread::full &&
                             is_counter(instruction.operands[0]) && is_counter(instruction.operands[1]);
    spreads_.push_back(is_distance ? Spread::by_diagonal : joined);
  }
}

void Evaluator::set_tile(int64_t rows, int64_t columns) {
  if (rows == rows_ && columns == columns_) return;
  rows_ = rows;
  columns_ = columns;
  for (auto& forms : results_) {
    for (size_t as = 1; as < forms.size(); ++as) forms[as].values = nullptr;
  }
}

void Evaluator::set_input(int slot, const void* values) {
  inputs_[slot] = values;
  for (Value value = 0; value < program_.size(); ++value) {
    if ((program_[value].depends >> slot & 1U) == 0) continue;
    for (Result& result : results_[value]) result.values = nullptr;
  }
}

int64_t Evaluator::count(Spread spread) const {
  const int64_t counts[] = {1, rows_, columns_, rows_ + columns_ - 1, rows_ * columns_};
  return counts[static_cast<int>(spread)];
}

const void* Evaluator::fetch(Value value, Spread as) {
  if (value == no_value) return nullptr;
  const Instruction& instruction = program_[value];
  const Spread own = spread(value);
  if (instruction.kind == Kind::input && as == own) return inputs_[instruction.slot];

  Result& result = results_[value][static_cast<int>(as)];
  if (result.values != nullptr) return result.values;
  with_wide_type(program_.dtype(value), [&]<class T>(T) {
    if (!result.memory)
      result.memory = std::make_unique<Buffer>(Device::cpu, (as == Spread::uniform ? 1 : capacity_) * sizeof(T));
    T* out = result.memory->data<T>();
    as == own ? compute(instruction, own, out) : widen(get<T>(value, own), own, as, out);
    result.values = out;
  });
  return result.values;
}

void Evaluator::compute(const Instruction& instruction, Spread spread, void* out) {
  const auto [a, b, c] = instruction.operands;
  run_instruction(program_, instruction, count(spread), out, {fetch(a, spread), fetch(b, spread), fetch(c, spread)});
}

template <class T>
void Evaluator::widen(const T* in, Spread from, Spread to, T* out) const {
  const int64_t rows = rows_, columns = columns_;
  if (from == Spread::uniform) {
    std::fill_n(out, count(to), in[0]);
  } else if (to == Spread::by_diagonal) {
    // Each diagonal is represented by its element in the first column or the first row.
    for (int64_t i = 0; i < rows + columns - 1; ++i) {
      out[i] = in[std::max<int64_t>(from == Spread::by_row ? rows - 1 - i : i - (rows - 1), 0)];
    }
  } else if (from == Spread::by_row) {
    for (int64_t row = 0; row < rows; ++row) std::fill_n(out + row * columns, columns, in[row]);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(from == Spread::by_column ? in : in + rows - 1 - row, columns, out + row * columns);
    }
  }
}

}  // namespace flashgrad::detail::cpu
