#include "thread_queue.h"

#include "../runtime/capture.h"
#include "../runtime/op_scope.h"
#include "../runtime/stopwatch.h"
#include "graph.h"

namespace flashgrad::detail::fusion {
namespace {

/// Planning takes time with the square of this, so it is bounded. The rest of `most_ops` is for recomputations and
/// slices.
constexpr size_t longest_queue = most_ops / 2;

/// Whether delaying the op keeps more dead inputs alive than its share of its result would take.
bool pins_memory(const Op& op) {
  size_t kept = 0;
  for (const Access& input : op.inputs()) {
    if (input.memory != nullptr && !input.memory->is_wanted() && input.memory->is_allocated())
      kept += input.memory->bytes;
  }
  const Memory& out = *op.output().memory;
  return kept > (out.has_tensors && !out.is_allocated() ? out.bytes / out.writers : 0);
}

}  // namespace

bool Queue::push(const Op& op) {
  const std::lock_guard lock(mutex_);
  Memory& out = *op.output().memory;
  recorder_ = is_recording() ? std::this_thread::get_id() : std::thread::id();
  requeue_readers(out);
  // Memory that was allocated without `settle`, as by another thread, has not been through `free_memory_for`.
  const auto is_new = [&](const Access& input) {
    return input.memory != nullptr && input.memory->was_allocated_after(checked_);
  };
  if (std::ranges::any_of(op.inputs(), is_new) && is_pinning_memory()) run({});
  if (ops_.size() >= longest_queue) run({.leaves_the_latest = true});
  if (ops_.empty()) checked_ = Memory::allocations();
  for (const Access& access : op.operands) requeue(access.memory);

  const std::lock_guard taking(out.queue_mutex);
  if (out.writers > 0 && out.queue != this) return false;
  out.queue = this;
  ops_.push_back(std::make_unique<QueuedOp>(op, profiling() ? OpScope::describe() : std::string()));
  return true;
}

void Queue::finish_with(Memory& memory, bool readers_too) {
  const std::lock_guard lock(mutex_);
  if (is_recorded_elsewhere()) return;
  if (readers_too) requeue_readers(memory);
  const bool is_written_here = memory.queue == this && memory.writers > 0;
  if (is_written_here) requeue(&memory);
  if (is_written_here || (readers_too && count_readers(memory) > 0)) run({.demanded = &memory});
}

void Queue::free_memory_for(const Memory& memory) {
  const std::lock_guard lock(mutex_);
  if (is_pinning_memory()) run({.demanded = &memory});
  checked_ = Memory::allocations() + 1;
}

void Queue::flush() {
  const std::lock_guard lock(mutex_);
  if (is_recorded_elsewhere()) return;
  // Values that were left to be recomputed, and that nobody has asked for, are written after all.
  for (; !recomputations_.empty(); recomputations_.pop_back()) {
    if (ops_.size() >= longest_queue) run({});
    requeue(recomputations_.back().lock().get());
  }
  recomputations_by_input_.clear();
  recorder_ = {};
  run({});
}

bool Queue::is_read_elsewhere(Memory& memory) {
  if (memory.readers == 0) return false;
  const std::lock_guard lock(mutex_);
  requeue_readers(memory);
  return memory.readers > count_readers(memory);
}

bool Queue::is_recorded_elsewhere() const {
  return recorder_ != std::thread::id() && recorder_ != std::this_thread::get_id();
}

bool Queue::is_pinning_memory() const {
  return std::ranges::any_of(ops_, [](const auto& each) { return pins_memory(each->op); });
}

int Queue::count_readers(const Memory& memory) const {
  int count = 0;
  for (const auto& each : ops_) {
    count += static_cast<int>(std::ranges::count(each->op.inputs(), &memory, &Access::memory));
  }
  return count;
}

void Queue::run(const RunOptions& options) {
  QueuedOps unwritten;
  try {
    run_ops(ops_, options, unwritten);
  } catch (...) {
    keep_for_recompute(unwritten);
    throw;
  }
  keep_for_recompute(unwritten);
}

void Queue::keep_for_recompute(QueuedOps& unwritten) {
  for (std::unique_ptr<QueuedOp>& each : unwritten) {
    QueuedOp& recomputation = *each;
    for (int i = 0; i < 3; ++i) {
      if (Memory* input = recomputation.op.inputs()[i].memory)
        recomputation.recompute_claims[i] = Claim(*input, input->recompute_readers);
    }
    const std::shared_ptr<Memory> result = recomputation.op.output().memory->shared_from_this();
    ++result->writers;
    recomputation.claims[0] = {};
    result->recomputation = std::move(each);
    list_recomputation(result);
  }
  if (unwritten.empty() || recomputations_.size() < next_sweep_) return;
  recomputations_by_input_.clear();
  for (const auto& listed : std::exchange(recomputations_, {})) {
    if (const auto result = listed.lock(); can_recompute(result.get())) list_recomputation(result);
  }
  next_sweep_ = 2 * recomputations_.size() + 64;
}

void Queue::list_recomputation(const std::shared_ptr<Memory>& result) {
  recomputations_.push_back(result);
  for (const Access& input : result->recomputation->op.inputs()) {
    if (input.memory != nullptr) recomputations_by_input_[input.memory].push_back(result);
  }
}

bool Queue::can_recompute(const Memory* memory) const {
  return memory != nullptr && memory->writers > 0 && memory->queue == this && memory->recomputation != nullptr;
}

void Queue::requeue(Memory* memory) {
  if (!can_recompute(memory)) return;
  const QueuedOp& recomputation = *memory->recomputation;
  for (const Access& input : recomputation.op.inputs()) requeue(input.memory);
  ops_.push_back(std::make_unique<QueuedOp>(recomputation.op, recomputation.caller));
  --memory->writers;
  memory->recomputation = nullptr;
}

void Queue::requeue_readers(const Memory& memory) {
  const auto found =
      memory.recompute_readers > 0 ? recomputations_by_input_.find(&memory) : recomputations_by_input_.end();
  if (found == recomputations_by_input_.end()) return;
  for (auto& listed = found->second; !listed.empty(); listed.pop_back()) {
    if (ops_.size() >= longest_queue) run({});
    requeue(listed.back().lock().get());
  }
}

}  // namespace flashgrad::detail::fusion
