// The GPU's memory and stream, and the entry points of the CUDA back end.
#include <atomic>

#include "../backend/backend.h"
#include "../check.h"
#include "driver.h"
#include "index_error.h"
#include "job_counter.h"

namespace flashgrad::detail::cuda {
namespace {

template <class T>
T* lasting_zeros(int count = 1) {
  void* memory = driver::allocate(count * sizeof(T));
  if (memory == nullptr) throw OutOfMemory("cuda: out of memory: other processes have filled the GPU");
  driver::fill_zero(memory, count * sizeof(T));
  return static_cast<T*>(memory);
}

class CudaRuntime final : public Runtime {
 public:
  CudaRuntime()
      : Runtime({.caches = driver::properties().cache_memory, .smallest_step = 512, .sizes_per_doubling = 16}) {}

  unsigned* const counter = lasting_zeros<unsigned>(job_counters);

  DeviceInfo info() override {
    const driver::Properties& gpu = driver::properties();
    return {gpu.name, gpu.sm_count, std::max(gpu.compute_capability, gpu.gpu_capability), gpu.memory_bytes};
  }

  void upload(void* device, const void* host, size_t bytes) override { driver::upload(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override {
    driver::download(host, device, bytes);
    throw_index_error();
  }
  void synchronize() override {
    driver::synchronize();
    throw_index_error();
  }

  IndexGuard guard(const char* op) {
    guarded_ = true;
    return {report_, op};
  }

 private:
  void* acquire(size_t bytes, const MemoryStats& /*stats*/) override { return driver::allocate(bytes); }
  void give_back(void* memory) noexcept override { driver::release(memory); }
  std::string refusal(const std::string& asked, const MemoryStats& stats) override {
    return message(
        "cuda: out of memory: asked for {}, while tensors hold {} and captured steps and the cache hold {} more, of "
        "the {} on {}",
        asked, format_bytes(stats.used_bytes), format_bytes(stats.reserved_bytes - stats.used_bytes),
        format_bytes(driver::properties().memory_bytes), driver::properties().name);
  }

  void throw_index_error() {
    if (!guarded_) return;
    const std::lock_guard lock(report_mutex_);
    IndexReport report{};
    driver::download(&report, report_, sizeof report);
    if (report.raised == 0) return;
    driver::fill_zero(report_, sizeof report);
    fail("{}: index {} is out of range for size {}", report.op, report.index, report.size);
  }

  IndexReport* report_ = lasting_zeros<IndexReport>();
  std::mutex report_mutex_;
  std::atomic<bool> guarded_ = false;
};

// Never destroyed, because a static tensor may outlive any other static.
CudaRuntime& the_runtime() {
  static auto* const instance = new CudaRuntime;
  return *instance;
}

class PooledGraph final : public Graph {
 public:
  ~PooledGraph() override { allocator_.dissolve(pool_); }

  void record(const std::function<void()>& enqueue) {
    allocator_.enter(pool_);
    const std::unique_ptr<Allocator, void (*)(Allocator*)> entered(&allocator_, [](Allocator* a) { a->leave(); });
    graph_ = driver::record(enqueue);
  }

  void launch() override {
    allocator_.count_replay(pool_);
    graph_->launch();
  }

 private:
  Allocator& allocator_ = the_runtime();
  Allocator::Pool pool_;
  std::unique_ptr<Graph> graph_;
};

}  // namespace

CudaStatus probe() { return driver::probe(); }
void select_device(int index) { driver::select_device(index); }
Runtime& runtime() { return the_runtime(); }
std::unique_ptr<Download> start_download(const void* device, size_t bytes) {
  return driver::start_download(device, bytes);
}

Backend& backend() {
  static CudaBackend instance;
  return instance;
}

IndexGuard index_guard(const char* op) { return the_runtime().guard(op); }
unsigned* job_counter() { return the_runtime().counter; }

std::unique_ptr<Graph> record_graph(const std::function<void()>& enqueue) {
  auto graph = std::make_unique<PooledGraph>();
  graph->record(enqueue);
  return graph;
}

}  // namespace flashgrad::detail::cuda
