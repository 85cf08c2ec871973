#pragma once

#include <exception>
#include <optional>

namespace flashgrad {

/// Within this scope, elementwise ops, copies and row reductions on this thread are queued, and run as a few fused
/// kernels when a result is needed. The results are the same, bit for bit. A CapturedStep turns fusion on, unless it is
/// called inside `Fusion(false)`. An op that is called inside `Fusion(false)` stays unfused in the backward pass too.
class Fusion {
 public:
  [[nodiscard("a scope acts only while it lives, so give it a name, as in `Fusion fusion;`")]] explicit Fusion(
      bool enabled = true);
  /// Runs what is still queued, and so may throw OutOfMemory.
  ~Fusion() noexcept(false);
  Fusion(const Fusion&) = delete;
  Fusion& operator=(const Fusion&) = delete;

 private:
  std::optional<bool> before_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace flashgrad
