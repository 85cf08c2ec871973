#include "capture.h"

#include "../check.h"

namespace flashgrad::detail {

Capture*& active_capture() {
  thread_local Capture* capture = nullptr;
  return capture;
}

void check_not_capturing(const char* op) {
  note_host_call();
  check(!is_recording(), "{}: cannot be part of a CapturedStep, because it needs the host; move it out of the step",
        op);
}

}  // namespace flashgrad::detail
