#include "captured_step.h"

#include "../tensor/impl.h"
#include "engine.h"

namespace flashgrad {

struct CapturedStep::State {
  Function function;
  CaptureOptions options;
};

CapturedStep::CapturedStep(Function function, const CaptureOptions& options)
    : state_(new State{std::move(function), options}) {}
CapturedStep::~CapturedStep() = default;
CapturedStep::CapturedStep(CapturedStep&&) noexcept = default;
CapturedStep& CapturedStep::operator=(CapturedStep&&) noexcept = default;

Tensor CapturedStep::call(const Tensors& arguments) {
  detail::check(arguments.size() == state_->function.arity, "CapturedStep: the step takes {} tensors, but got {}",
                state_->function.arity, arguments.size());
  const Device device = state_->options.device.value_or(arguments.empty() ? best_device() : arguments[0].device());
  Tensors copies;
  for (const Tensor& argument : arguments) copies.push_back(detail::copy_of(argument, argument.dtype(), device));
  const Tensor result = state_->function.run(copies);
  return result.defined() ? detail::copy_of(result, result.dtype(), result.device()) : result;
}

}  // namespace flashgrad
