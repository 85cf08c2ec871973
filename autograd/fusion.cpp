#include "fusion.h"

#include <utility>

#include "../kernels/fusion/queue.h"

namespace flashgrad {

Fusion::Fusion(bool enabled) : before_(std::exchange(detail::fusion::mode(), enabled)) {}

Fusion::~Fusion() noexcept(false) {  // NOLINT(bugprone-exception-escape)
  const bool was_on = detail::fusion::is_on();
  detail::fusion::mode() = before_;
  if (!was_on || detail::fusion::is_on()) return;
  std::uncaught_exceptions() > exceptions_ ? detail::fusion::flush_quietly() : detail::fusion::flush();
}

}  // namespace flashgrad
