#include "captured_step.h"

#include <list>

#include "../kernels/runtime/stopwatch.h"
#include "fusion.h"
#include "recording.h"

namespace flashgrad {

using namespace detail;

namespace {

// Each holds a step's worth of memory.
constexpr size_t most_recordings = 8;

/// The modes, shapes and dtypes that must match for a recording to be replayed. The step may add conditions of its own.
std::vector<int64_t> signature_of(const Tensors& arguments) {
  std::vector<int64_t> signature = {modes().grad, static_cast<int>(modes().autocast), deterministic(),
                                    fusion::mode().value_or(true)};
  for (const Tensor& argument : arguments) {
    signature.push_back(argument.defined() ? argument.dim() : -1);
    if (!argument.defined()) continue;
    signature.push_back(static_cast<int>(argument.dtype()));
    signature.insert(signature.end(), argument.shape().begin(), argument.shape().end());
  }
  return signature;
}

Tensors own_copies(Tensors arguments, Device device) {
  for (Tensor& argument : arguments) {
    if (argument.defined()) argument = copy_of(argument, argument.dtype(), device);
  }
  return arguments;
}

/// Two runs can be compared bit for bit only if kernels add in a fixed order.
class FixedOrder {
 public:
  explicit FixedOrder(bool wanted) : changed_(wanted && !deterministic()) {
    if (changed_) set_deterministic(true);
  }
  ~FixedOrder() {
    if (changed_) set_deterministic(false);
  }
  FixedOrder(const FixedOrder&) = delete;
  FixedOrder& operator=(const FixedOrder&) = delete;

 private:
  bool changed_;
};

}  // namespace

struct CapturedStep::State {
  struct Case {
    std::vector<int64_t> signature;
    HostTrace warm_up;
    std::optional<Recording> recording;

    bool matches(const std::vector<int64_t>& wanted) const {
      return signature == wanted && (recording ? recording->trace() : warm_up).conditions_hold();
    }
  };

  Function function;
  CaptureOptions options;
  std::list<Case> cases;  ///< the latest first

  /// Turns fusion on for the step, unless the caller has a Fusion scope that says otherwise.
  static Function fused(Function function) {
    return {function.arity, [run = std::move(function.run)](const Tensors& arguments) {
              const Fusion scope(fusion::mode().value_or(true));
              return run(arguments);
            }};
  }

  Tensor run_on_gpu(const Tensors& arguments) {
    const FixedOrder order(options.check);
    const std::vector<int64_t> signature = signature_of(arguments);
    const auto found = std::find_if(cases.begin(), cases.end(), [&](const Case& c) { return c.matches(signature); });
    if (found == cases.end()) return run_warm_up(signature, arguments);

    // A first call may need the host only to fill a cache, such as RoPE's table, so the next call is checked again.
    if (options.falls_back && found->warm_up.needed_host) {
      cases.erase(found);
      return run_warm_up(signature, arguments);
    }

    cases.splice(cases.begin(), cases, found);
    if (!found->recording) {
      return found->recording.emplace(function.run, own_copies(arguments, Device::cuda), found->warm_up).result();
    }
    if (options.check) return found->recording->run_and_compare(function.run, own_copies(arguments, Device::cuda));
    found->recording->replay(arguments);
    return found->recording->result();
  }

  // An eager first run creates the optimizer's state, compiles kernels and tunes matmuls, none of which can be
  // captured.
  Tensor run_warm_up(const std::vector<int64_t>& signature, const Tensors& arguments) {
    if (cases.size() == most_recordings) cases.pop_back();
    HostTrace trace;
    Tensor result = run_watched(function.run, own_copies(arguments, Device::cuda), trace);
    trace.touched.clear();
    Case& added = cases.emplace_front();
    added.signature = signature;
    added.warm_up = std::move(trace);
    return result;
  }
};

void needs_host(const char* what) { check_not_capturing(what); }

CapturedStep::CapturedStep(Function function, const CaptureOptions& options)
    : state_(new State{State::fused(std::move(function)), options}) {}
CapturedStep::~CapturedStep() = default;
CapturedStep::CapturedStep(CapturedStep&&) noexcept = default;
CapturedStep& CapturedStep::operator=(CapturedStep&&) noexcept = default;

Tensor CapturedStep::call(const Tensors& arguments) {
  check(state_ != nullptr, "CapturedStep: it has been moved from");
  check(arguments.size() == state_->function.arity, "CapturedStep: the step takes {} tensors, but got {}",
        state_->function.arity, arguments.size());
  std::optional<Device> device = state_->options.device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].defined()) continue;
    check(!arguments[i].requires_grad() || !grad_enabled(),
          "CapturedStep: argument {} requires a gradient, but the step gets only a copy of it; detach it, or let the "
          "step refer to it",
          i);
    if (!device) device = arguments[i].device();
  }
  if (!device) device = best_device();

  // Inside another captured step, this one becomes part of that one's graph.
  const bool plain = device == Device::cpu || !state_->options.enabled || active_capture() != nullptr ||
                     modes().anomaly || profiling();
  return copy_of(plain ? state_->function.run(own_copies(arguments, *device)) : state_->run_on_gpu(arguments));
}

}  // namespace flashgrad
