#pragma once

#include "function.h"

namespace flashgrad {

struct BackwardOptions {
  /// The gradient of each output. It may be left out for an output of one element.
  Tensors grad_outputs;
  /// Keeps saved tensors, for another pass through the same graph.
  bool retain_graph = false;
  /// Records the pass itself, for higher-order gradients. It implies `retain_graph`.
  bool create_graph = false;
  /// For `grad`: an input that the outputs do not depend on gets an undefined tensor instead of an error.
  bool allow_unused = false;
};

/// Adds the gradient of `output` to the `grad()` of every leaf that requires one. Several threads may do so into the
/// same leaf.
///
/// Backward reads the values that forward saw, or else it throws. That covers writes in place and through a span,
/// optimizer steps, Autocast's copies, and whatever a checkpoint's function captures. It also covers the tensors that a
/// custom op's backward captures, except for a write through a span that is older than the op.
void backward(const Tensor& output, const BackwardOptions& options = {});
void backward(const Tensors& outputs, const BackwardOptions& options = {});

/// Returns the gradients for `inputs`, and changes no `grad()`.
Tensors grad(const Tensors& outputs, const Tensors& inputs, const BackwardOptions& options = {});

/// The same memory, outside the graph.
Tensor detach(const Tensor& x);

/// Removes a hook when asked to. Dropping the handle leaves the hook in place.
struct HookHandle {
  std::function<void()> remove;
};

/// Calls `hook` with x's total gradient in each backward pass. It returns a replacement for the gradient, or `{}` to
/// keep it.
HookHandle register_hook(const Tensor& x, std::function<Tensor(const Tensor&)> hook);
/// Calls `hook` with the leaf, once a pass has added to its `grad()`.
HookHandle register_post_accumulate_hook(const Tensor& leaf, std::function<void(const Tensor&)> hook);

/// Activation checkpointing: runs `function` without keeping the tensors that its ops save, and runs it again during
/// backward, with the same random numbers. Whatever it captures must stay alive until then, and backward throws if the
/// second run differs from the first.
Tensors checkpoint(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs);
/// Runs a side effect of the forward pass, such as an update of running statistics, under NoGrad. It is skipped when
/// `checkpoint` recomputes the forward pass.
void once_per_forward(const std::function<void()>& effect);

}  // namespace flashgrad
