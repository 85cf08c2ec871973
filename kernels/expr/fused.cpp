#include "fused.h"

namespace flashgrad::detail {

std::vector<View> FusedArgs::views() const {
  std::vector<View> all;
  all.reserve(outputs.size() + inputs.size());
  all.insert(all.end(), outputs.begin(), outputs.end());
  all.insert(all.end(), inputs.begin(), inputs.end());
  return all;
}

std::vector<View> FusedArgs::coalesced_views() const {
  std::vector<View> all = views();
  if (!by_rows) return coalesce(all), all;

  const int last = all.front().shape.size() - 1;
  const int64_t columns = all.front().shape[last];
  std::array<int64_t, max_views> steps{};
  for (size_t i = 0; i < all.size(); ++i) {
    steps[i] = all[i].strides[last];
    all[i].shape.erase(last);
    all[i].strides.erase(last);
  }
  coalesce(all);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i].shape.push_back(columns);
    all[i].strides.push_back(steps[i]);
  }
  return all;
}

std::vector<Value> FusedArgs::wanted() const {
  std::vector<Value> values = results;
  for (const IndexCheck& read : checks) values.insert(values.end(), {read.index, read.last_index});
  return values;
}

bool FusedArgs::reduces() const {
  const auto is_reduction = [&](Value value) { return (*program)[value].kind == Instruction::Kind::reduce; };
  return by_rows && std::ranges::any_of(needed(), is_reduction);
}

unsigned per_row_views(const std::vector<View>& views) {
  unsigned bits = 0;
  for (size_t i = 0; i < views.size(); ++i) bits |= views[i].strides.back() == 0 ? 1U << i : 0;
  return bits;
}

std::vector<bool> per_row_values(const FusedArgs& args, unsigned per_row_views) {
  const Program& program = *args.program;
  std::vector<bool> per_row(program.size());
  for (Value value = 0; value < program.size(); ++value) {
    const Instruction& instruction = program[value];
    const auto is_per_row = [&](Value operand) { return operand == no_value || per_row[operand]; };
    per_row[value] =
        instruction.kind == Instruction::Kind::input
            ? (uint64_t{per_row_views} >> (args.outputs.size() + instruction.slot) & 1U) != 0
            : instruction.kind == Instruction::Kind::reduce || std::ranges::all_of(instruction.operands, is_per_row);
  }
  return per_row;
}

}  // namespace flashgrad::detail
