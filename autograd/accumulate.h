// The engine's own arithmetic on gradients. It is recorded like any op, for higher orders.
#pragma once

#include "graph.h"

namespace flashgrad::detail {

/// total += grad, in place if nothing else can see `total`. An undefined total takes the gradient itself.
void add_gradient(Tensor& total, Tensor grad);

/// Adds to `total` through the node's `add_to`, given the gradient of the node's output. It records nothing, and
/// `total` must be defined.
void add_gradient_within(Tensor& total, const std::shared_ptr<Node>& node, Tensor grad);

/// Checks a gradient's shape and device against its tensor's, and converts its dtype. `source` names it in an error.
Tensor conform(Tensor grad, const Signature& signature, const std::string& source, size_t index);

/// leaf.grad() += grad
void accumulate_into_leaf(const Tensor& leaf, Tensor grad);

}  // namespace flashgrad::detail
