// The emulator's version of kernels/cuda/driver.h. Work runs when it is enqueued, unless it is being recorded.
//
// The emulator shows that the kernels' indexing, arithmetic and synchronisation give right results under the thread
// orders that it tries. Each mistake shows in its own way:
//
//   reading fresh or released memory, shared memory too, or just past a tensor: NaN, or a negative integer
//   writing outside a tensor or shared memory: an error that names the kernel; further out, a guard page's crash
//   a misaligned load, store or copy: an error, with the source line or the instruction
//   too many threads, blocks or shared bytes, or an instruction that the GPU lacks: an error
//   a missing barrier: wrong results, because one warp runs far ahead
//   a missing wait for cp.async or TMA: NaN, as the destination is poisoned at once and filled only by the wait
//   a missing wait for wgmma: stale results; an error if an operand changes in flight
//   a deadlock, or a warp's lanes at different collective instructions: an error that says which threads wait where
//   a sum whose order is not fixed: different bits from one launch to the next
//   waiting for the device while a graph is recorded: an error
//
// It cannot check these:
//
//   cuBLASLt: the CPU's matmul stands in
//   CUDA graphs, streams and NCCL: a graph is a list of recorded calls, and work finishes as it is enqueued
//   memory ordering: one thread runs at a time and sees every write, so a missing fence passes, as may a missing atomic
//   the wrappers' PTX, register limits and nvcc's own faults: none of that is executed; the CUDA build warns of spills
//   host and device pointers mixed up: both are host memory; only copies, atomics and matmuls check which they got
//   the last bits of a result: approximate instructions and fused multiply-adds round differently
//   speed: it models no time, bank conflicts or occupancy
#include "cuda/driver.h"

#include <cstring>
#include <limits>
#include <mutex>

#include "backend/matmul_fallbacks.h"
#include "block.h"
#include "check.h"
#include "counts.h"
#include "enqueue.h"
#include "memory.h"
#include "runtime/emulator_fault.h"
#include "settings.h"

namespace flashgrad::detail::cuda::driver {
namespace {

std::recursive_mutex device_mutex;
thread_local std::vector<Work>* recording = nullptr;
emulator::Counts counts;

void count(int64_t& counter, int64_t more = 1) {
  const std::lock_guard lock(device_mutex);
  if (recording == nullptr) counter += more;
}

void check_not_recording(const char* call) {
  check(recording == nullptr, "emulator: {} waits for the device, which a graph cannot record", call);
}

void check_on_device(const char* call, const void* memory, size_t bytes) {
  check(bytes == 0 || emulator::is_device_memory(memory, bytes), "emulator: {} of {} bytes outside every allocation",
        call, bytes);
}

void check_on_device(const char* call, const View& view) {
  if (!view) return;
  int64_t last = 0;
  for (int i = 0; i < view.shape.size(); ++i) last += (view.shape[i] - 1) * view.strides[i];
  check_on_device(call, view.data, (last + 1) * element_size(view.dtype));
}

class RecordedGraph final : public Graph {
 public:
  std::vector<Work> nodes;

  void launch() override {
    count(counts.replays);
    count(counts.replayed_launches, std::ssize(nodes));
    for (const Work& node : nodes) enqueue(node);
  }
};

struct FinishedDownload final : Download {
  std::vector<char> bytes;

  void finish(void* host) override { std::memcpy(host, bytes.data(), bytes.size()); }
};

}  // namespace

void enqueue(Work work) {
  if (recording != nullptr) return recording->push_back(std::move(work));
  const std::lock_guard lock(device_mutex);
  work();
}

CudaStatus probe() { return {.available = true, .gpu_present = true, .device_count = 1}; }

void select_device(int /*index*/) {}

const Properties& properties() { return emulator::gpu(); }

void* allocate(size_t bytes) {
  const std::lock_guard lock(device_mutex);
  return emulator::allocate(bytes, properties().memory_bytes);
}

void release(void* memory) noexcept {
  const std::lock_guard lock(device_mutex);
  emulator::release(memory);
}

void upload(void* device, const void* host, size_t bytes) {
  check_not_recording("upload");
  count(counts.uploads);
  enqueue([=] {
    check_on_device("upload", device, bytes);
    std::memcpy(device, host, bytes);
  });
}

std::unique_ptr<Download> start_download(const void* device, size_t bytes) {
  check_not_recording("download");
  auto download = std::make_unique<FinishedDownload>();
  enqueue([&] {
    check_on_device("download", device, bytes);
    download->bytes.assign(static_cast<const char*>(device), static_cast<const char*>(device) + bytes);
  });
  return download;
}

void download(void* host, const void* device, size_t bytes) {
  driver::start_download(device, bytes)->finish(host);
  synchronize();
}

void fill_zero(void* device, size_t bytes) {
  count(counts.launches);
  enqueue([=] {
    check_on_device("fill_zero", device, bytes);
    std::memset(device, 0, bytes);
  });
}

void synchronize() {
  check_not_recording("synchronize");
  count(counts.synchronizations);
}

void launch(Function function, const Launch& launch, const void* kernel, size_t kernel_bytes) {
  struct alignas(64) Arguments {
    std::array<unsigned char, 4096> bytes;
  };
  const auto limit = [&](int64_t value, int64_t least, int64_t most, const char* what) {
    check(value >= least && value <= most, "emulator: {} asks for {} {}, outside the GPU's range of {} to {}",
          launch.name, value, what, least, most);
  };
  limit(launch.blocks, 1, std::numeric_limits<int>::max(), "blocks");
  limit(launch.threads, 1, emulator::max_threads, "threads");
  limit(static_cast<int64_t>(launch.shared_bytes), 0, properties().shared_bytes, "bytes of shared memory");
  limit(static_cast<int64_t>(kernel_bytes), 1, sizeof(Arguments), "bytes of arguments");

  count(counts.launches);
  const auto arguments = std::make_shared<Arguments>();
  std::memcpy(arguments->bytes.data(), kernel, kernel_bytes);
  enqueue([=, name = std::string(launch.name)] {
    const auto entry = reinterpret_cast<emulator::Entry>(const_cast<void*>(function.handle));
    try {
      emulator::run_grid(entry, {name.c_str(), launch.blocks, launch.threads, launch.shared_bytes}, arguments.get(),
                         emulator::shared_variables(function));
      emulator::check_fences(name.c_str());
    } catch (const Error& error) {
      throw EmulatorFault(error.what());
    }
  });
}

// Like cuBLASLt, this has an epilogue for some matmuls only, so the fallback gets tested too.
void matmul(const MatmulArgs& args) {
  const bool has_epilogue = args.a.dtype != float64 && args.out.shape.back() % 8 == 0;
  MatmulArgs call = args;
  check(has_epilogue || !args.bias, "emulator: a matmul of {} and width {} has a bias", args.a.dtype,
        args.out.shape.back());
  if (!has_epilogue) call.activated = call.slope_at = {};
  count(counts.launches);
  enqueue([call] {
    for (const View& view : {call.out, call.a, call.b, call.bias, call.activated, call.slope_at, call.addend}) {
      check_on_device("matmul", view);
    }
    cpu::backend().matmul(call);
  });
  if (!has_epilogue) activate(backend(), args);
}

std::unique_ptr<Graph> record(const std::function<void()>& enqueue) {
  check(recording == nullptr, "emulator: this thread is already recording");
  auto graph = std::make_unique<RecordedGraph>();
  recording = &graph->nodes;
  try {
    enqueue();
  } catch (...) {
    recording = nullptr;
    throw;
  }
  recording = nullptr;
  return graph;
}

extern "C" const emulator::Counts* flashgrad_emulator_counts() { return &counts; }

}  // namespace flashgrad::detail::cuda::driver
