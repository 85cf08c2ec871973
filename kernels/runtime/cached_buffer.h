#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "capture.h"
#include "runtime.h"

namespace flashgrad::detail {

/// GPU memory that one kernel fills and many read, such as a mask map. A replay runs only the kernels of its own
/// recording, so each recording has a copy of its own, and fills that.
class CachedBuffer {
 public:
  /// Identifies what it was computed from, so that callers can tell whether to share it.
  std::string key;

  void* get(size_t bytes, const std::function<void(void*)>& fill) {
    Capture* capture = active_capture();
    const uint64_t recording = is_recording() ? capture->id : 0;
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Buffer> memory = recording == 0 ? plain_ : recording == recording_ ? recorded_.lock() : nullptr;
    if (memory != nullptr) return memory->data();

    memory = std::make_shared<Buffer>(Device::cuda, bytes);
    fill(memory->data());
    if (recording == 0) {
      plain_ = memory;
    } else {
      capture->keep(memory);
      recorded_ = memory;
      recording_ = recording;
    }
    return memory->data();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<Buffer> plain_;
  std::weak_ptr<Buffer> recorded_;
  uint64_t recording_ = 0;
};

}  // namespace flashgrad::detail
