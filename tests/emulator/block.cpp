#include "block.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <boost/context/detail/fcontext.hpp>
#include <csignal>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "check.h"
#include "memory.h"
#include "settings.h"

namespace flashgrad::detail::emulator {

Running running = {.thread = max_threads};

namespace {

// The bare switch rather than boost::context::fiber, which would unwind the threads of a kernel that has faulted.
namespace context = boost::context::detail;

constexpr size_t stack_bytes = size_t{256} * 1024;
constexpr size_t shared_capacity = size_t{256} * 1024;
constexpr uint32_t shared_origin = 1024;  // the hardware reserves the addresses below
constexpr int host = max_threads;

struct Thread {
  context::fcontext_t context = nullptr;  ///< null until it starts
  unsigned char* stack = nullptr;
  const char* waits_for = nullptr;
};

struct Warp {
  uint32_t ready = 0;
  int arrived = 0;
  const Collective* instruction = nullptr;
  std::array<void*, lanes> operands{};
};

struct Grid {
  Entry entry = nullptr;
  const void* kernel = nullptr;
  cuda::driver::Launch launch;
  int capability = 0;
  std::string problem;
  std::minstd_rand order{thread_order_seed()};
  uint64_t serial = 0;

  std::array<Thread, max_threads + 1> threads;
  std::array<Warp, max_threads / lanes> warps;
  uint32_t ready_warps = 0;
  int first_lane = 0;
  int unfinished = 0;
  Waiters at_barrier;
  std::vector<void (*)()> exit_checks;

  Pages shared{shared_capacity};
  std::vector<std::unique_ptr<Pages>> stacks;
  std::vector<unsigned char*> free_stacks;
};

Grid& grid = *new Grid;

/// The first set bit from `start` on, wrapping round.
int next_bit(uint32_t bits, int start) { return (std::countr_zero(std::rotr(bits, start)) + start) % 32; }

int take_ready_thread(bool keep_warp) {
  if (grid.ready_warps == 0) return host;
  int index = running.thread / lanes;
  if (!keep_warp || (grid.ready_warps >> index & 1U) == 0) {
    index = next_bit(grid.ready_warps, random_below(ceil_div(running.threads, lanes)));
    grid.first_lane = random_below(lanes);
  }
  Warp& warp = grid.warps[index];
  const int lane = next_bit(warp.ready, grid.first_lane);
  warp.ready &= ~(1U << lane);
  if (warp.ready == 0) grid.ready_warps &= ~(1U << index);
  return index * lanes + lane;
}

unsigned char* take_stack() {
  if (grid.free_stacks.empty()) {
    grid.stacks.push_back(std::make_unique<Pages>(stack_bytes));
    // Staggered, or the tops of all stacks would compete for the same few cache sets.
    return grid.stacks.back()->end() - grid.stacks.size() % 61 * 320;
  }
  unsigned char* top = grid.free_stacks.back();
  grid.free_stacks.pop_back();
  return top;
}

/// Saves the context of the fiber that has just been left.
void put_aside(context::transfer_t previous) {
  Thread& thread = *static_cast<Thread*>(previous.data);
  thread.context = previous.fctx;
  if (thread.waits_for == nullptr && thread.stack != nullptr)
    grid.free_stacks.push_back(std::exchange(thread.stack, {}));
}

void thread_main(context::transfer_t previous);

void switch_to(int next) {
  Thread& from = grid.threads[running.thread];
  Thread& to = grid.threads[next];
  if (&from == &to) return;
  if (to.context == nullptr) {
    to.stack = take_stack();
    to.context = context::make_fcontext(to.stack, stack_bytes / 2, thread_main);
  }
  running.thread = next;
  put_aside(context::jump_fcontext(to.context, &from));
}

void thread_main(context::transfer_t previous) {
  put_aside(previous);
  grid.entry(grid.kernel);
  // As on hardware, a thread that has returned does not hold up the block's barrier.
  if (--grid.unfinished == grid.at_barrier.size()) grid.at_barrier.wake_all();
  if (grid.unfinished == 0) {
    for (const auto check : grid.exit_checks) check();
  }
  wait(nullptr);
}

std::string describe_deadlock() {
  std::map<std::string, std::vector<int>> waiting;
  for (int i = 0; i < running.threads; ++i) {
    if (grid.threads[i].waits_for != nullptr) waiting[grid.threads[i].waits_for].push_back(i);
  }
  std::string text = "deadlock";
  for (const auto& [reason, threads] : waiting) {
    text += message("; {} threads, the first being {}, wait at {}", threads.size(), threads.front(), reason);
  }
  return text;
}

void run_block() {
  ++grid.serial;
  grid.unfinished = running.threads;
  grid.exit_checks.clear();
  std::memset(running.shared, poison, grid.launch.shared_bytes);
  for (int i = 0; i < running.threads; ++i) {
    grid.threads[i] = {};
    wake(i);
  }
  running.thread = host;
  switch_to(take_ready_thread(false));
  if (grid.problem.empty() && grid.unfinished > 0) grid.problem = describe_deadlock();
}

/// Releases what the threads of a failed block hold.
void abandon_block() {
  for (Thread& thread : grid.threads) {
    if (thread.stack != nullptr) grid.free_stacks.push_back(thread.stack);
    thread = {};
  }
  grid.warps = {};
  grid.ready_warps = 0;
  grid.at_barrier = {};
}

/// While it lives, an access to a guard page names the kernel before it ends the process.
class CrashReport {
 public:
  CrashReport() {
    struct sigaction action {};
    action.sa_handler = report;
    action.sa_flags = SA_RESETHAND;
    sigaction(SIGSEGV, &action, &previous_);
  }
  ~CrashReport() { sigaction(SIGSEGV, &previous_, nullptr); }

 private:
  static void report(int /*signal*/) {
    for (const char* part : {"emulator: ", grid.launch.name, " touched memory that is not allocated\n"}) {
      if (write(STDERR_FILENO, part, std::strlen(part)) < 0) return;
    }
  }

  struct sigaction previous_ {};
};

bool is_shared(const void* pointer, size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(pointer);
  return first >= running.shared && first + bytes <= running.shared + grid.launch.shared_bytes;
}

[[noreturn]] void fault_in(const char* instruction, const std::string& problem) {
  fault(message("{}: {}", instruction, problem).c_str());
}

void require_aligned(const void* pointer, size_t alignment, const char* instruction) {
  if ((reinterpret_cast<uintptr_t>(pointer) & (alignment - 1)) == 0) return;
  fault_in(instruction, message("the address is not aligned to {} bytes", alignment));
}

}  // namespace

void run_grid(Entry entry, const cuda::driver::Launch& launch, const void* kernel,
              std::span<unsigned char> shared_variables) {
  grid.entry = entry;
  grid.kernel = kernel;
  grid.launch = launch;
  grid.capability = gpu().compute_capability;
  running.threads = launch.threads;
  running.blocks = static_cast<int>(launch.blocks);
  running.shared = grid.shared.end() - (ceil_div<size_t>(launch.shared_bytes, 1024) + 1) * 1024;
  const Fence before(running.shared - 1024, running.shared);
  const Fence after(running.shared + launch.shared_bytes, grid.shared.end());
  const CrashReport crash_report;

  // A stride that shares no factor with the count visits every block once.
  int64_t stride = 1 + random_below(running.blocks);
  while (std::gcd(stride, launch.blocks) != 1) ++stride;
  running.block = random_below(running.blocks);
  for (int64_t i = 0; i < launch.blocks; ++i) {
    running.block = static_cast<int>((running.block + stride) % launch.blocks);
    std::ranges::fill(shared_variables, poison);
    run_block();
    if (grid.problem.empty()) continue;
    abandon_block();
    fail("emulator: {}, block {}: {}", launch.name, running.block, std::exchange(grid.problem, {}));
  }
  check(before.intact() && after.intact(), "emulator: {} wrote outside its {} bytes of shared memory", launch.name,
        launch.shared_bytes);
}

void fault(const char* problem) {
  grid.problem = message("thread {}: {}", running.thread, problem);
  switch_to(host);
  __builtin_unreachable();
}

void wait(const char* reason) {
  grid.threads[running.thread].waits_for = reason;
  switch_to(take_ready_thread(true));
}

void wake(int thread) {
  grid.warps[thread / lanes].ready |= 1U << thread % lanes;
  grid.ready_warps |= 1U << thread / lanes;
}

void yield() {
  grid.threads[running.thread].waits_for = "a yield";
  wake(running.thread);
  switch_to(take_ready_thread(false));
}

void meet(const Collective& instruction, void* operands) {
  const int index = running.thread / lanes;
  const int lane = running.thread % lanes;
  Warp& warp = grid.warps[index];
  if (warp.arrived > 0 && warp.instruction != &instruction) {
    fault_in(instruction.name, message("other lanes of the warp are at {}", warp.instruction->name));
  }
  warp.instruction = &instruction;
  warp.operands[lane] = operands;
  if (++warp.arrived < lanes) return wait(instruction.name);
  warp.arrived = 0;
  instruction.run(warp.operands);
  warp.ready = ~(1U << lane);
  grid.ready_warps |= 1U << index;
}

void sync_block() {
  if (grid.at_barrier.size() + 1 < grid.unfinished) return grid.at_barrier.join("sync_block");
  grid.at_barrier.wake_all();
  yield();
}

int random_below(int bound) { return static_cast<int>(grid.order() % bound); }

uint64_t block_serial() { return grid.serial; }

void at_block_exit(void (*check)()) { grid.exit_checks.push_back(check); }

void require_ampere(const char* instruction) {
  if (grid.capability < 80) fault_in(instruction, "the GPU lacks this instruction");
}

void require_hopper(const char* instruction) {
  if (grid.capability != 90) fault_in(instruction, "the GPU lacks this instruction");
}

void require_shared(const void* pointer, size_t bytes, size_t alignment, const char* instruction) {
  if (!is_shared(pointer, bytes)) fault_in(instruction, "the address is outside the block's shared memory");
  require_aligned(pointer, alignment, instruction);
}

void require_global(const void* pointer, size_t bytes, size_t alignment, const char* instruction) {
  if (!is_device_memory(pointer, bytes)) fault_in(instruction, "the address is outside every allocation");
  require_aligned(pointer, alignment, instruction);
}

void check_atomic(const void* pointer, int bytes) {
  (is_shared(pointer, bytes) ? require_shared : require_global)(pointer, bytes, bytes, "atomic");
}

uint32_t shared_address(const void* pointer) {
  require_shared(pointer, 0, 1, "shared_address");
  return static_cast<const unsigned char*>(pointer) - running.shared + shared_origin;
}

unsigned char* shared_pointer(uint32_t address) { return running.shared - shared_origin + address; }

}  // namespace flashgrad::detail::emulator

#ifndef FLASHGRAD_HAS_SANITIZER_RUNTIME
struct SourceLocation {
  const char* file;
  unsigned line;
};

// Kernels are compiled with -fsanitize=alignment, which calls this.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[noreturn]] void __ubsan_handle_type_mismatch_v1_abort(void* location, void* /*address*/) {
  using namespace flashgrad::detail;
  const auto& [file, line] = *static_cast<const SourceLocation*>(location);
  const std::string problem = message("a misaligned access at {}:{}", file, line);
  if (emulator::running.thread == emulator::host) fail("emulator: {}", problem);
  emulator::fault(problem.c_str());
}
#endif
