#include "slices.h"

#include "graph.h"
#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

/// Each slice copies a whole chain of ops, so a sequence that is stacked or unbound along time stays whole.
constexpr size_t most_slices = 6;

/// Adds `slice` unless it is there. Returns false if the slices can no longer be a tiling of `whole` elements.
bool add_slice(std::vector<Region>& slices, const Region& slice, int64_t whole) {
  if (slice.shape.numel() >= whole) return false;
  if (std::ranges::find(slices, slice) != slices.end()) return true;
  const auto overlaps = [&](const Region& other) {
    return may_overlap(other.access, other.shape, slice.access, slice.shape);
  };
  if (slices.size() == most_slices || !is_one_to_one(slice.access, slice.shape)) return false;
  if (std::ranges::any_of(slices, overlaps)) return false;
  slices.push_back(slice);
  return true;
}

/// The slices in which the ops before `at` write what it reads as `operand`; or none.
std::vector<Region> written_slices(const QueuedOps& ops, size_t at, int operand) {
  const Op& op = ops[at]->op;
  const Memory* memory = op.operands[operand].memory;
  std::vector<Region> slices;
  if (memory == nullptr || memory->writers < 2) return slices;
  for (size_t i = 0; i < at; ++i) {
    const Op& writer = ops[i]->op;
    if (writer.output().memory != memory) continue;
    if (!may_overlap(writer.output(), writer.shape, op.operands[operand], op.shape)) continue;
    if (!add_slice(slices, {writer.output(), writer.shape}, op.shape.numel())) return {};
  }
  return slices;
}

/// The slices in which the ops after `at` read its output; or none.
std::vector<Region> read_slices(const QueuedOps& ops, size_t at) {
  const Op& op = ops[at]->op;
  std::vector<Region> slices;
  if (op.output().memory->readers < 2) return slices;
  for (size_t i = at + 1; i < ops.size(); ++i) {
    const Op& reader = ops[i]->op;
    for (const Access& input : reader.inputs()) {
      if (input.memory != op.output().memory || !may_overlap(op.output(), op.shape, input, reader.shape)) continue;
      if (!add_slice(slices, {input, reader.shape}, op.shape.numel())) return {};
    }
  }
  return slices;
}

/// Whether values flow between op `at` and a reduction, going towards later ops or earlier ones. A reduction needs
/// whole rows, so slices of such an op could not share its kernel.
bool meets_reduction(const QueuedOps& ops, size_t at, bool later) {
  std::vector<const Op*> reached = {&ops[at]->op};
  const auto feeds = [](const Op& producer, const Op& consumer) {
    return std::ranges::count(consumer.inputs(), producer.output().memory, &Access::memory) > 0;
  };
  while (later ? ++at < ops.size() : at-- > 0) {
    const Op& op = ops[at]->op;
    const auto is_next = [&](const Op* other) { return later ? feeds(*other, op) : feeds(op, *other); };
    if (std::ranges::none_of(reached, is_next)) continue;
    if (op.combine) return true;
    reached.push_back(&op);
  }
  return false;
}

/// Replaces op `at` by one for each slice of its `operand`, if they tile that.
bool split(QueuedOps& ops, size_t at, int operand, const std::vector<Region>& slices) {
  if (slices.empty()) return false;
  const Op& op = ops[at]->op;
  int64_t covered = 0;
  for (const Region& slice : slices) covered += slice.shape.numel();
  if (covered != op.shape.numel() || op.combine || op.is_dropout() || ops.size() + slices.size() > most_ops ||
      !is_one_to_one(op.operands[operand], op.shape) || meets_reduction(ops, at, operand != 0)) {
    return false;
  }
  QueuedOps parts;
  for (const Region& slice : slices) {
    const std::optional<Op> part = follow({op.operands[operand], op.shape}, op, slice);
    if (!part) return false;
    parts.push_back(std::make_unique<QueuedOp>(*part, ops[at]->caller));
  }
  const auto place = ops.erase(ops.begin() + static_cast<ptrdiff_t>(at));
  ops.insert(place, std::move_iterator(parts.begin()), std::move_iterator(parts.end()));
  return true;
}

}  // namespace

void split_into_slices(QueuedOps& ops) {
  for (size_t at = 0; at < ops.size(); ++at) {
    for (int operand = 1; operand < 4; ++operand) {
      if (split(ops, at, operand, written_slices(ops, at, operand))) operand = 0;  // starts again on the first slice
    }
  }
  // Backwards, so that a whole chain is cut.
  for (size_t at = ops.size(); at-- > 0;) split(ops, at, 0, read_slices(ops, at));
}

}  // namespace flashgrad::detail::fusion
