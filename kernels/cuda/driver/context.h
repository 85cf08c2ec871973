// What the parts of the driver share.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "../driver.h"

namespace flashgrad::detail::cuda::driver {

/// Throws, naming `doing`, unless the call succeeded.
void ok(cudaError_t result, const char* doing);

/// The stream for this thread's work. It also makes the process's GPU this thread's current one.
cudaStream_t stream();
bool recording();

struct DestroyHandle {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
};
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyHandle>;

Owned<cudaEvent_t> new_event(unsigned flags);
Owned<cudaStream_t> new_stream(int priority = 0);

/// The compute capability of the newest built-in code that a GPU can run, or 0 if there is none.
int built_for(int gpu_capability);

}  // namespace flashgrad::detail::cuda::driver
