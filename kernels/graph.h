#pragma once

#include <functional>
#include <memory>

namespace flashgrad::detail {

/// Recorded GPU work, with the memory that it allocated. No other work gets that memory while the graph lives.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch() = 0;
};

namespace cuda {
/// Records the kernels that `enqueue` starts on this thread, without running them.
std::unique_ptr<Graph> record_graph(const std::function<void()>& enqueue);
/// The size of the allocation that starts at `memory`.
size_t allocated_bytes(void* memory);
}  // namespace cuda

/// Whether this thread's `active_capture()` only watches a step that really runs, and so may do anything.
bool& capture_only_watches();

}  // namespace flashgrad::detail
