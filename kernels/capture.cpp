#include "capture.h"

#include "check.h"
#include "graph.h"

namespace flashgrad::detail {

Capture*& active_capture() {
  thread_local Capture* capture = nullptr;
  return capture;
}

bool& capture_only_watches() {
  thread_local bool watches = false;
  return watches;
}

void check_not_capturing(const char* op) {
  check(active_capture() == nullptr || capture_only_watches(),
        "{}: cannot be part of a CapturedStep, because it needs the host; move it out of the step", op);
}

}  // namespace flashgrad::detail
