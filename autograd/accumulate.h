// The engine's own arithmetic on gradients. It is recorded like any op, for higher orders.
#pragma once

#include "graph.h"

namespace flashgrad::detail {

/// total += grad, in place if nothing else can see `total`. An undefined total takes the gradient itself.
void add_gradient(Tensor& total, Tensor grad);

/// The same by the node's `add_to`, from the gradient of its output. It records nothing, and `total` is defined.
void add_gradient_within(Tensor& total, const std::shared_ptr<Node>& node, Tensor grad);

/// Checks a gradient against what it is for, and converts its dtype. `source` names it in an error.
Tensor conform(Tensor grad, const Signature& signature, const std::string& source, size_t index);

/// leaf.grad() += grad
void accumulate_into_leaf(const Tensor& leaf, Tensor grad);

}  // namespace flashgrad::detail
