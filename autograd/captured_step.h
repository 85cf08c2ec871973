#pragma once

#include <optional>
#include <utility>

#include "function.h"

namespace flashgrad {

struct CaptureOptions {
  /// Where the step runs. By default, where its first argument is, or with no arguments, `best_device()`.
  std::optional<Device> device;
  bool enabled = true;  ///< if false, every call runs eagerly
  /// Also runs the step eagerly at each replay, and throws if the result or any changed tensor differs. This finds C++
  /// values that were frozen by mistake. It runs in deterministic mode and copies every tensor that the step touches to
  /// the host three times a call, so use it for a few steps only.
  bool check = false;
  /// If true, a step that cannot be captured, because it calls `item()` for instance, keeps running eagerly. If false,
  /// its second call throws.
  bool falls_back = false;
};

/// Call this from code that a replay would get wrong, because it reads a C++ value that changes from call to call. The
/// step then cannot be captured, just as if it had called `item()`. `what` names the code in the error.
void needs_host(const char* what);

/// A step that runs as one CUDA graph on a GPU, and eagerly on the CPU. On every device, its ops are fused.
///
/// The first call runs eagerly, the second captures the graph, and later calls replay it without running `step`. That
/// starts again for each new combination of argument shapes and dtypes, train or eval mode, grad mode, Autocast, Fusion
/// and `set_deterministic`. The latest eight graphs are kept, each with its own memory. Calls run eagerly while a
/// Profiler or DetectAnomaly is active.
///
/// A replay sees the current values of the arguments and of any tensor that the step refers to, new random numbers, an
/// optimizer's step count, schedule and `set_lr`, and gradients that accumulate across calls.
///
/// The rest is frozen at capture: C++ numbers, branches and loop counts; which tensor a handle names, so write
/// `copy_(state, next)` and not `state = next`; a module's parameters, children, device and dtype, and which are
/// frozen; and an optimizer's other options. Hooks and printing do not run again. After changing any of those, make a
/// new CapturedStep.
///
/// An op that needs the host cannot be captured, and the second call throws with its name: `item`, `to_vector`,
/// `synchronize`, `multinomial`, `nonzero`, indexing by a mask, `tensor` from C++ values, copies between devices, and
/// any op on CPU tensors.
///
/// On every device, `step` gets copies of the arguments, moved to its device, and the caller gets a detached copy of
/// the result. An argument cannot require a gradient.
class CapturedStep {
 public:
  /// `step` takes any number of tensors, and returns one or nothing.
  template <class Step>
  explicit CapturedStep(Step step, const CaptureOptions& options = {})
      : CapturedStep(adapt(std::move(step), std::index_sequence<>()), options) {}
  ~CapturedStep();
  CapturedStep(CapturedStep&&) noexcept;
  CapturedStep& operator=(CapturedStep&&) noexcept;

  template <class... Arguments>
  Tensor operator()(const Arguments&... arguments) {
    return call({Tensor(arguments)...});
  }

 private:
  struct Function {
    size_t arity;
    std::function<Tensor(const Tensors&)> run;
  };
  struct State;

  CapturedStep(Function function, const CaptureOptions& options);
  Tensor call(const Tensors& arguments);

  // Tries one more argument until `step` accepts them.
  template <class Step, size_t... I>
  static Function adapt(Step step, std::index_sequence<I...> /*indices*/) {
    if constexpr (requires(const Tensors& arguments) { step(arguments[I]...); }) {
      return {sizeof...(I), [step = std::move(step)]([[maybe_unused]] const Tensors& arguments) mutable {
                if constexpr (std::is_void_v<decltype(step(arguments[I]...))>) {
                  step(arguments[I]...);
                  return Tensor();
                } else {
                  return Tensor(step(arguments[I]...));
                }
              }};
    } else if constexpr (sizeof...(I) < 16) {
      return adapt(std::move(step), std::make_index_sequence<sizeof...(I) + 1>());
    } else {
      static_assert(sizeof(Step) == 0, "a step takes up to 16 tensors, by value or by const reference");
    }
  }

  std::unique_ptr<State> state_;
};

}  // namespace flashgrad
