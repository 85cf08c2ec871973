#pragma once

#include <functional>
#include <memory>

namespace flashgrad::detail {

/// Recorded GPU work.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch() = 0;
};

namespace cuda {
/// Records the kernels that `enqueue` starts on this thread, without running them. No other work gets the memory
/// that they allocated while the graph lives.
std::unique_ptr<Graph> record_graph(const std::function<void()>& enqueue);
}  // namespace cuda

}  // namespace flashgrad::detail
