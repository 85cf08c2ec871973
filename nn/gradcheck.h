// `gradcheck` for a whole module, which must be in float64. Messages name its parameters.
#pragma once

#include "../autograd/gradcheck.h"
#include "../kernels/error.h"
#include "module.h"

namespace flashgrad {

/// Checks `function` for every parameter of `module` that is not frozen, and for the inputs that require gradients.
/// Buffers, such as BatchNorm's statistics, get their values back afterwards.
GradcheckResult gradcheck(const nn::Module& module, const std::function<Tensor(const Tensors&)>& function,
                          const Tensors& inputs, GradcheckOptions options = {});

/// The same for `module(inputs...)`, with up to three inputs.
template <std::derived_from<nn::Module> Model>
GradcheckResult gradcheck(Model& module, const Tensors& inputs, const GradcheckOptions& options = {}) {
  const auto call = [&](const Tensors& x) -> Tensor {
    if constexpr (requires { Tensor(module(x[0])); }) {
      if (x.size() == 1) return module(x[0]);
    }
    if constexpr (requires { Tensor(module(x[0], x[1])); }) {
      if (x.size() == 2) return module(x[0], x[1]);
    }
    if constexpr (requires { Tensor(module(x[0], x[1], x[2])); }) {
      if (x.size() == 3) return module(x[0], x[1], x[2]);
    }
    throw Error("gradcheck: the module has no operator() from " + std::to_string(x.size()) +
                " tensors to one; use gradcheck(module, function, inputs), with a function that calls it");
  };
  return gradcheck(module, call, inputs, options);
}

}  // namespace flashgrad
