#include "gradcheck.h"

#include "../autograd/grad_mode.h"
#include "../ops/in_place.h"
#include "../ops/views.h"

namespace flashgrad {

GradcheckResult gradcheck(const nn::Module& module, const std::function<Tensor(const Tensors&)>& function,
                          const Tensors& inputs, GradcheckOptions options) {
  Tensors all = inputs;
  options.names.resize(inputs.size());
  for (const auto& [name, parameter] : module.named_parameters()) {
    all.push_back(parameter);
    options.names.push_back(name);
  }

  // The check runs the forward pass many times, and in training mode each of those updates the buffers.
  std::vector<std::pair<Tensor, Tensor>> buffers;
  for (const auto& [name, buffer] : module.named_buffers()) buffers.emplace_back(buffer, clone(buffer));
  const auto restore_buffers = [&] {
    const NoGrad no_grad;
    for (const auto& [buffer, values] : buffers) copy_(buffer, values);
  };
  try {
    GradcheckResult result = gradcheck([&](const Tensors&) { return function(inputs); }, all, options);
    restore_buffers();
    return result;
  } catch (...) {
    restore_buffers();
    throw;
  }
}

}  // namespace flashgrad
