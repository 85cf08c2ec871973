// Finds the queues, of this thread or of others, that an op or a kernel has to wait for.
#include "queue.h"

#include "../backend/backend.h"
#include "../runtime/capture.h"
#include "thread_queue.h"

namespace flashgrad::detail::fusion {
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

  /// The other queues that this thread may flush. While it records, their kernels would go into its graph.
  std::vector<Queue*> others_than(const Queue* own) {
    if (is_recording()) return {};
    const std::lock_guard lock(mutex_);
    std::vector<Queue*> others = queues_;
    std::erase(others, own);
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
  // A thread-local destructor that runs after the loan has ended gets a queue that is never given back.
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
  if (own_queue != nullptr && !memory.is_allocated()) own_queue->free_memory_for(memory);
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
