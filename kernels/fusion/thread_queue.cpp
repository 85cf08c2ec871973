#include "thread_queue.h"

#include "../runtime/capture.h"
#include "../runtime/op_scope.h"
#include "../runtime/stopwatch.h"
#include "graph.h"

namespace flashgrad::detail::fusion {
namespace {

/// Planning takes time with the square of this, so it is bounded. The rest of `most_ops` is for recipes and slices.
constexpr size_t longest_queue = most_ops / 2;

/// Whether waiting keeps more memory from being freed than its share of its result would take.
bool hoards(const Op& op) {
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
  revive_readers(out);
  // Memory that was allocated without `settle`, as by another thread, has not had room made for it.
  const auto is_new = [&](const Access& input) {
    return input.memory != nullptr && input.memory->was_allocated_after(checked_);
  };
  if (std::ranges::any_of(op.inputs(), is_new) && is_hoarding()) run({});
  if (ops_.size() >= longest_queue) run({.leaves_the_latest = true});
  if (ops_.empty()) checked_ = Memory::allocations();
  for (const Access& access : op.operands) revive(access.memory);

  const std::lock_guard taking(out.queue_mutex);
  if (out.writers > 0 && out.queue != this) return false;
  out.queue = this;
  ops_.push_back(std::make_unique<QueuedOp>(op, profiling() ? OpScope::describe() : std::string()));
  return true;
}

void Queue::finish_with(Memory& memory, bool readers_too) {
  const std::lock_guard lock(mutex_);
  if (is_recorded_elsewhere()) return;
  if (readers_too) revive_readers(memory);
  const bool is_written_here = memory.queue == this && memory.writers > 0;
  if (is_written_here) revive(&memory);
  if (is_written_here || (readers_too && count_readers(memory) > 0)) run({.demanded = &memory});
}

void Queue::make_room_for(const Memory& memory) {
  const std::lock_guard lock(mutex_);
  if (is_hoarding()) run({.demanded = &memory});
  checked_ = Memory::allocations() + 1;
}

void Queue::flush() {
  const std::lock_guard lock(mutex_);
  if (is_recorded_elsewhere()) return;
  // Saved values that nobody has asked for again are written after all.
  for (; !recipes_.empty(); recipes_.pop_back()) {
    if (ops_.size() >= longest_queue) run({});
    revive(recipes_.back().lock().get());
  }
  recipes_by_input_.clear();
  recorder_ = {};
  run({});
}

bool Queue::is_read_elsewhere(Memory& memory) {
  if (memory.readers == 0) return false;
  const std::lock_guard lock(mutex_);
  revive_readers(memory);
  return memory.readers > count_readers(memory);
}

bool Queue::is_recorded_elsewhere() const {
  return recorder_ != std::thread::id() && recorder_ != std::this_thread::get_id();
}

bool Queue::is_hoarding() const {
  return std::ranges::any_of(ops_, [](const auto& each) { return hoards(each->op); });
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
    keep_as_recipes(unwritten);
    throw;
  }
  keep_as_recipes(unwritten);
}

void Queue::keep_as_recipes(QueuedOps& unwritten) {
  for (std::unique_ptr<QueuedOp>& each : unwritten) {
    QueuedOp& recipe = *each;
    for (int i = 0; i < 3; ++i) {
      if (Memory* input = recipe.op.inputs()[i].memory) recipe.recipe_claims[i] = Claim(*input, input->recipe_readers);
    }
    const std::shared_ptr<Memory> result = recipe.op.output().memory->shared_from_this();
    ++result->writers;
    recipe.claims[0] = {};
    result->recipe = std::move(each);
    list_recipe(result);
  }
  if (unwritten.empty() || recipes_.size() < next_sweep_) return;
  recipes_by_input_.clear();
  for (const auto& listed : std::exchange(recipes_, {})) {
    if (const auto result = listed.lock(); has_recipe(result.get())) list_recipe(result);
  }
  next_sweep_ = 2 * recipes_.size() + 64;
}

void Queue::list_recipe(const std::shared_ptr<Memory>& result) {
  recipes_.push_back(result);
  for (const Access& input : result->recipe->op.inputs()) {
    if (input.memory != nullptr) recipes_by_input_[input.memory].push_back(result);
  }
}

bool Queue::has_recipe(const Memory* memory) const {
  return memory != nullptr && memory->writers > 0 && memory->queue == this && memory->recipe != nullptr;
}

void Queue::revive(Memory* memory) {
  if (!has_recipe(memory)) return;
  const QueuedOp& recipe = *memory->recipe;
  for (const Access& input : recipe.op.inputs()) revive(input.memory);
  ops_.push_back(std::make_unique<QueuedOp>(recipe.op, recipe.caller));
  --memory->writers;
  memory->recipe = nullptr;
}

void Queue::revive_readers(const Memory& memory) {
  const auto found = memory.recipe_readers > 0 ? recipes_by_input_.find(&memory) : recipes_by_input_.end();
  if (found == recipes_by_input_.end()) return;
  for (auto& listed = found->second; !listed.empty(); listed.pop_back()) {
    if (ops_.size() >= longest_queue) run({});
    revive(listed.back().lock().get());
  }
}

}  // namespace flashgrad::detail::fusion
