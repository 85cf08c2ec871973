#pragma once

#include <memory>

#include "../backend/backend.h"

namespace flashgrad::detail {

/// Times the work that a device is given between the watch's creation and `stop`.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  virtual void stop() = 0;
  /// Waits for that work.
  virtual double seconds() = 0;
};

/// For work that is finished when its call returns.
std::unique_ptr<Stopwatch> host_stopwatch();
namespace cuda {
/// Also marks an NVTX range.
std::unique_ptr<Stopwatch> stopwatch(const char* name);
}  // namespace cuda

/// Whether this thread has a Profiler.
bool profiling();
/// `backend` itself, or while this thread has a Profiler, a wrapper that times it.
Backend& profiled(Device device, Backend& backend);

}  // namespace flashgrad::detail
