#include "queue.h"

#include <mutex>
#include <unordered_map>

#include "../backend/backend.h"
#include "../runtime/capture.h"
#include "../runtime/op_scope.h"
#include "../runtime/stopwatch.h"
#include "graph.h"
#include "plan.h"

namespace flashgrad::detail::fusion {
namespace {

/// Planning takes time with the square of this, so it is bounded. The rest of `most_ops` is for recipes and slices.
constexpr size_t longest_queue = most_ops / 2;

bool is_recording() { return active_capture() != nullptr && !active_capture()->only_watches; }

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

/// One thread's. Another thread flushes it if it needs a tensor that this one has handed over.
class Queue {
 public:
  /// Returns false if another thread has just queued a write to the same memory.
  bool push(const Op& op) {
    const std::lock_guard lock(mutex_);
    Memory& out = *op.output().memory;
    is_recorded_ = is_recording();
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

  /// Runs the queue if it writes `memory`, or with `readers_too`, reads it.
  void finish_with(Memory& memory, bool readers_too) {
    const std::lock_guard lock(mutex_);
    if (readers_too) revive_readers(memory);
    const bool is_written_here = memory.queue == this && memory.writers > 0;
    if (is_written_here) revive(&memory);
    if (is_written_here || (readers_too && count_readers(memory) > 0)) run({.demanded = &memory});
  }

  /// Runs the queue if it stands in the way of memory that another kernel could take. `memory` is that one's.
  void make_room_for(const Memory& memory) {
    const std::lock_guard lock(mutex_);
    if (is_hoarding()) run({.demanded = &memory});
    checked_ = Memory::allocations() + 1;
  }

  void flush() {
    const std::lock_guard lock(mutex_);
    // Saved values that nobody has asked for again are written after all.
    for (; !recipes_.empty(); recipes_.pop_back()) {
      if (ops_.size() >= longest_queue) run({});
      revive(recipes_.back().lock().get());
    }
    recipes_by_input_.clear();
    is_recorded_ = false;
    run({});
  }

  bool is_read_elsewhere(Memory& memory) {
    if (memory.readers == 0) return false;
    const std::lock_guard lock(mutex_);
    revive_readers(memory);
    return memory.readers > count_readers(memory);
  }

  /// Its ops belong to a graph that is being recorded, and no other thread may run them.
  bool is_recorded() const { return is_recorded_; }

 private:
  bool is_hoarding() const {
    return std::ranges::any_of(ops_, [](const auto& each) { return hoards(each->op); });
  }

  int count_readers(const Memory& memory) const {
    int count = 0;
    for (const auto& each : ops_) {
      count += static_cast<int>(std::ranges::count(each->op.inputs(), &memory, &Access::memory));
    }
    return count;
  }

  void run(const RunOptions& options) {
    QueuedOps unwritten;
    try {
      run_ops(ops_, options, unwritten);
    } catch (...) {
      keep_as_recipes(unwritten);
      throw;
    }
    keep_as_recipes(unwritten);
  }

  /// A recipe belongs to its result, so that it dies with that and lets go of its operands.
  void keep_as_recipes(QueuedOps& unwritten) {
    for (std::unique_ptr<QueuedOp>& each : unwritten) {
      QueuedOp& recipe = *each;
      for (int i = 0; i < 3; ++i) {
        if (Memory* input = recipe.op.inputs()[i].memory)
          recipe.recipe_claims[i] = Claim(*input, input->recipe_readers);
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

  void list_recipe(const std::shared_ptr<Memory>& result) {
    recipes_.push_back(result);
    for (const Access& input : result->recipe->op.inputs()) {
      if (input.memory != nullptr) recipes_by_input_[input.memory].push_back(result);
    }
  }

  bool has_recipe(const Memory* memory) const {
    return memory != nullptr && memory->writers > 0 && memory->queue == this && memory->recipe != nullptr;
  }

  /// Puts its recipe back in the queue, if it has one.
  void revive(Memory* memory) {
    if (!has_recipe(memory)) return;
    const QueuedOp& recipe = *memory->recipe;
    for (const Access& input : recipe.op.inputs()) revive(input.memory);
    ops_.push_back(std::make_unique<QueuedOp>(recipe.op, recipe.caller));
    --memory->writers;
    memory->recipe = nullptr;
  }

  /// Recipes that read `memory` must run before it changes.
  void revive_readers(const Memory& memory) {
    const auto found = memory.recipe_readers > 0 ? recipes_by_input_.find(&memory) : recipes_by_input_.end();
    if (found == recipes_by_input_.end()) return;
    for (auto& listed = found->second; !listed.empty(); listed.pop_back()) {
      if (ops_.size() >= longest_queue) run({});
      revive(listed.back().lock().get());
    }
  }

  std::mutex mutex_;
  QueuedOps ops_;
  std::vector<std::weak_ptr<Memory>> recipes_;  ///< some have since died or been revived
  std::unordered_map<const Memory*, std::vector<std::weak_ptr<Memory>>> recipes_by_input_;
  size_t next_sweep_ = 0;
  uint64_t checked_ = 0;  ///< the allocations for which room has been made
  std::atomic<bool> is_recorded_ = false;
};

namespace {

class Queues {
 public:
  /// It is never destroyed, since threads may outlive the program's statics.
  static Queues& all() {
    static Queues& queues = *new Queues;
    return queues;
  }

  /// A thread that has ended leaves its queue to the next.
  Queue* lend() {
    const std::lock_guard lock(mutex_);
    if (spare_.empty()) return queues_.emplace_back(new Queue);
    Queue* queue = spare_.back();
    spare_.pop_back();
    return queue;
  }
  void take_back(Queue* queue) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(queue);
  }

  /// Those that this thread may run. Kernels that it starts while it records would go into its graph.
  std::vector<Queue*> others_than(const Queue* own) {
    if (is_recording()) return {};
    const std::lock_guard lock(mutex_);
    std::vector<Queue*> others = queues_;
    std::erase_if(others, [&](const Queue* queue) { return queue == own || queue->is_recorded(); });
    return others;
  }

 private:
  std::mutex mutex_;
  std::vector<Queue*> queues_, spare_;
};

/// Null until this thread has queued an op.
thread_local Queue* own_queue = nullptr;

Queue& queue_of_this_thread() {
  struct Loan {
    ~Loan() { Queues::all().take_back(std::exchange(own_queue, nullptr)); }
  };
  // A destructor that runs after the loan's gets a queue that is never given back.
  if (own_queue == nullptr) own_queue = Queues::all().lend();
  thread_local const Loan loan;
  return *own_queue;
}

bool is_queued(const Memory& memory, bool readers_too) {
  return memory.writers > 0 || (readers_too && memory.readers > 0);
}

void finish_elsewhere(Memory& memory, bool readers_too) {
  for (Queue* queue : Queues::all().others_than(own_queue)) queue->finish_with(memory, readers_too);
}

void finish_everywhere(Memory& memory, bool readers_too) {
  if (own_queue != nullptr && is_queued(memory, readers_too)) own_queue->finish_with(memory, readers_too);
  if (is_queued(memory, readers_too)) finish_elsewhere(memory, readers_too);
}

bool try_to_queue(const Op& op) {
  Queue& queue = queue_of_this_thread();
  for (int i = 0; i < 4; ++i) {
    Memory* memory = op.operands[i].memory;
    const bool writes = i == 0;
    if (memory == nullptr) continue;
    if ((memory->writers > 0 && memory->queue != &queue) || (writes && queue.is_read_elsewhere(*memory))) {
      finish_elsewhere(*memory, writes);
    }
    if (memory->writers == 0 && memory->failure) std::rethrow_exception(memory->failure);
  }
  return queue.push(op);
}

}  // namespace

std::optional<bool>& mode() {
  thread_local std::optional<bool> current;
  return current;
}

void submit(const Op& op) {
  // It throws now, while the op that was called is known, if the device cannot be used.
  backend(op.device());
  if (op.shape.numel() == 0) return;
  const auto is_spanned = [](const Access& access) { return access.memory != nullptr && access.memory->is_spanned; };
  if (is_on() && std::ranges::none_of(op.operands, is_spanned) && try_to_queue(op)) return;
  for (int i = 0; i < 4; ++i) {
    if (Memory* memory = op.operands[i].memory) finish_everywhere(*memory, i == 0);
  }
  run_alone(op);
}

char* settle(Memory& memory) {
  finish_everywhere(memory, true);
  if (own_queue != nullptr && !memory.is_allocated()) own_queue->make_room_for(memory);
  return memory.data();
}

void flush() {
  if (own_queue != nullptr) own_queue->flush();
}

void flush_quietly() noexcept {
  try {
    flush();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): each result keeps its error
  }
}

void flush_every_thread() {
  flush();
  for (Queue* queue : Queues::all().others_than(own_queue)) queue->flush();
}

}  // namespace flashgrad::detail::fusion
