#include "donations.h"

#include "strides.h"

namespace flashgrad::detail::fusion {
namespace {

bool lie_alike(const Access& a, const Access& b) {
  return a.offset == b.offset && a.strides == b.strides && a.memory->bytes == b.memory->bytes &&
         element_size(a.dtype) == element_size(b.dtype);
}

/// Whether this group is the last to use the input's memory, and reads it only through this access.
bool dies_here(const Access& input, const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates) {
  const Memory& memory = *input.memory;
  if (memory.is_wanted() || memory.writers > 0 || !memory.is_allocated()) return false;
  int64_t reads = 0;
  for (const int member : group.members) {
    if (fates[member] != Fate::recomputed) reads += std::ranges::count(ops[member]->inputs(), input);
  }
  return reads == memory.readers;
}

}  // namespace

Donations::Donations(const Group& group, const GroupedOps& ops, const std::vector<Fate>& fates) {
  for (const int member : group.members) {
    const Op& op = *ops[member];
    Memory& out = *op.output().memory;
    if (fates[member] != Fate::written || out.is_allocated() || out.writers > 1) continue;
    if (is_broadcast(op.output(), op.shape) || !fills_its_memory(op.output(), op.shape)) continue;
    for (size_t i = 0; i < group.members.size() && out.donor == nullptr; ++i) {
      for (const Access& input : ops[group.members[i]]->inputs()) {
        if (input.memory == nullptr || !lie_alike(input, op.output())) continue;
        if (std::ranges::count(takers_, input.memory, &Memory::donor) > 0 || !dies_here(input, group, ops, fates))
          continue;
        takers_.push_back(&out);
        out.donor = input.memory;
        break;
      }
    }
  }
}

Donations::~Donations() {
  for (Memory* taker : takers_) taker->donor = nullptr;
}

void Donations::keep() {
  for (Memory* taker : takers_) taker->keep_donation();
}

}  // namespace flashgrad::detail::fusion
