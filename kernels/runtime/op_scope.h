#pragma once

#include <string>
#include <utility>

namespace flashgrad::detail {

/// Tells the profiler which op the program called. The outermost scope on a thread counts.
class OpScope {
  struct State {
    const char* name = nullptr;
    bool backward = false;
  };

 public:
  /// `name` must outlive the scope. Null leaves the kernels to the ops within.
  explicit OpScope(const char* name, bool backward = false) : outermost_(state().name == nullptr) {
    if (outermost_) state() = {name, backward};
  }
  ~OpScope() {
    if (outermost_) state() = {};
  }
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

  /// Null outside every op.
  static const char* name() { return state().name; }
  static std::string describe() {
    return name() == nullptr ? "" : name() + std::string(state().backward ? " backward" : "");
  }

  /// For deferred work: while it lives, kernels are charged to the op `name`, whichever op the thread is in.
  class Instead {
   public:
    explicit Instead(const char* name) : before_(std::exchange(state(), {name})) {}
    ~Instead() { state() = before_; }
    Instead(const Instead&) = delete;
    Instead& operator=(const Instead&) = delete;

   private:
    State before_;
  };

 private:
  static State& state() {
    thread_local State current;
    return current;
  }

  bool outermost_;
};

}  // namespace flashgrad::detail

/// The first line of a public op.
#define FG_OP const ::flashgrad::detail::OpScope op_scope(__func__)
