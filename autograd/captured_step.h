#pragma once

#include <optional>
#include <utility>

#include "function.h"

namespace flashgrad {

struct CaptureOptions {
  /// Where the step runs. By default, where its first argument is, or with no arguments, `best_device()`.
  std::optional<Device> device;
  bool enabled = true;  ///< off, every call is a plain call
  /// Runs the step itself beside each replay, and throws if the two differ. It is slow, and finds frozen host values.
  bool check = false;
  /// A step that needs the host, as for `item()`, stays a plain call. Otherwise that is an error.
  bool falls_back = false;
};

/// For code that a replay would get wrong, since it reads a C++ value that changes from call to call. To a
/// CapturedStep, `what` then needs the host, as `item()` does.
void needs_host(const char* what);

/// A step that runs as one CUDA graph on a GPU, and as a plain call on the CPU.
///
/// The first call is a plain one, the second records, and later calls replay the recording without running `step`. So
/// C++ values that `step` reads are frozen. Its arguments, the values of tensors, random numbers, and an optimizer's
/// step count and learning rate stay live. New argument shapes, or a change of train or eval mode, record again.
///
/// On every device, `step` gets copies of the arguments, and the caller gets a result of its own, outside the graph.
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
