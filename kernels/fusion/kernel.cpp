#include "kernel.h"

#include "../backend/backend.h"
#include "../expr/fused.h"
#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

using Kind = Instruction::Kind;

/// A result that stays in registers is still rounded to its tensor's dtype, so no bit depends on the grouping.
class KernelBuilder {
 public:
  explicit KernelBuilder(size_t ops) {
    program_.reserve(3 * ops);
    places_.reserve(2 * ops + 2);
    inputs_.reserve(FusedArgs::max_views);
  }

  void add(const Op& op, bool is_written) {
    const Value result = op.combine ? reduction(op) : formula(op);
    Place* place = find(op.output());
    if (place == nullptr) place = &places_.emplace_back(&op.output());
    place->result = result;
    place->is_truth = !op.combine && gives_truth(op.formula);
    place->read_back = no_value;
    place->is_written = place->is_written || is_written;
  }

  bool run(const Shape& shape, bool by_rows, std::string parts) const {
    FusedArgs args = {.op = "fused", .program = &program_, .by_rows = by_rows, .parts = std::move(parts)};
    if (!fits_one_kernel(shape)) return false;
    args.inputs.reserve(inputs_.size());
    for (const auto& [access, mask] : inputs_) {
      args.masks |= mask != nullptr ? 1U << args.inputs.size() : 0;
      args.inputs.push_back(mask != nullptr ? View{const_cast<Dropout*>(mask), boolean, shape, access->strides}
                                            : access->view(shape));
    }
    const size_t outputs = std::ranges::count(places_, true, &Place::is_written);
    args.outputs.reserve(outputs);
    args.results.reserve(outputs);
    Device device = Device::cpu;
    for (const Place& place : places_) {
      if (!place.is_written) continue;
      device = place.access->memory->device;
      args.outputs.push_back(place.access->view(shape));
      args.results.push_back(place.result);
    }
    backend(device).fused(args);
    return true;
  }

 private:
  /// Elements that the kernel reads or writes.
  struct Place {
    explicit Place(const Access* access) : access(access) {}

    const Access* access;
    int slot = -1;  ///< among the inputs, if it is loaded
    Value result = no_value;
    Value read_back = no_value;  ///< what the latest reader got
    bool is_truth = false, is_written = false;
  };
  struct Input {
    const Access* access;
    const Dropout* mask;
  };

  Place* find(const Access& access) {
    const auto is_it = [&](const Place& place) { return *place.access == access; };
    const auto found = std::ranges::find_if(places_, is_it);
    return found == places_.end() ? nullptr : &*found;
  }

  Value unary(Kind kind, DType dtype, Value operand, int slot = 0) {
    return program_.push({.kind = kind, .dtype = dtype, .operands = {operand, no_value, no_value}, .slot = slot});
  }
  Value input(int slot, DType dtype) { return program_.push({.kind = Kind::input, .dtype = dtype, .slot = slot}); }
  int add_input(const Access& access, const Dropout* mask = nullptr) {
    inputs_.push_back({&access, mask});
    return static_cast<int>(inputs_.size()) - 1;
  }

  Value read(const Access& access, DType dtype) {
    Place* place = find(access);
    if (place == nullptr) place = &places_.emplace_back(&access);
    if (place->read_back != no_value && program_.dtype(place->read_back) == dtype) return place->read_back;
    if (place->result == no_value) {
      if (place->slot < 0) place->slot = add_input(access);
      return place->read_back = input(place->slot, dtype);
    }
    Value value = place->result;
    if (!place->is_truth && program_.dtype(value) != access.dtype) {
      value = unary(Kind::round, wide(access.dtype), value, static_cast<int>(access.dtype));
    }
    return place->read_back = program_.dtype(value) == dtype ? value : unary(Kind::convert, dtype, value);
  }

  Value reduction(const Op& op) {
    const Access& in = op.operands[1];
    return unary(Kind::reduce, op.compute, read(in, wide(in.dtype)), static_cast<int>(*op.combine));
  }

  Value formula(const Op& op) {
    Instruction instruction = {.dtype = op.compute, .formula = op.formula};
    for (int i = 0; i < operand_count(op.formula); ++i) {
      const Access& access = op.operands[i + 1];
      instruction.operands[i] = access.memory != nullptr    ? read(access, op.compute)
                                : op.is_dropout() && i == 1 ? input(add_input(access, &op.dropout), op.compute)
                                                            : program_.number(op.constants[i], op.compute);
    }
    return op.formula == Formula::copy ? instruction.operands[0] : program_.push(instruction);
  }

  bool fits_one_kernel(const Shape& shape) const {
    size_t views = inputs_.size();
    for (const Place& place : places_) {
      // One thread writes a row's value, while others of that row may have yet to read the old one.
      if (place.is_written && place.slot >= 0 && is_broadcast(*place.access, shape)) return false;
      views += place.is_written ? 1 : 0;
    }
    return views <= FusedArgs::max_views &&
           std::ranges::count(inputs_, nullptr, &Input::mask) + FusedArgs::max_masks >= std::ssize(inputs_);
  }

  Program program_{float32};
  std::vector<Place> places_;
  std::vector<Input> inputs_;
};

}  // namespace

bool run_as_one_kernel(const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates, std::string parts) {
  KernelBuilder builder(group.members.size());
  for (const int member : group.members) builder.add(*ops[member], fates[member] == Fate::written);
  return builder.run(ops[group.members[0]]->shape, group.by_rows, std::move(parts));
}

}  // namespace flashgrad::detail::fusion
