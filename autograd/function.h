// How an op, built-in or custom, registers its backward function with autograd.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "../tensor/tensor.h"
#include "grad_mode.h"

namespace flashgrad {

using Tensors = std::vector<Tensor>;

/// The argument of a backward function, like PyTorch's `ctx` together with the outputs' gradients.
class Backward {
 public:
  /// The gradient of an output. Among several outputs, one that was not used has an undefined gradient.
  const Tensor& grad(int output = 0) const { return grads_.at(output); }
  /// An entry of `Derivative::saved`.
  const Tensor& saved(int index) const { return saved_.at(index); }
  /// Whether this input's gradient is needed.
  bool needs(int input) const { return needed_.at(input); }
  /// Whether the graph outlives this pass, so that saved tensors must not be changed.
  bool retains_graph() const { return retains_graph_; }

  // For the engine's use.
  Backward(Tensors grads, Tensors saved, std::vector<bool> needed, bool retains_graph)
      : grads_(std::move(grads)), saved_(std::move(saved)), needed_(std::move(needed)), retains_graph_(retains_graph) {}
  std::array<const Tensors*, 2> given() const { return {&grads_, &saved_}; }

 private:
  Tensors grads_;
  Tensors saved_;
  std::vector<bool> needed_;
  bool retains_graph_;
};

struct Derivative {
  std::string name;
  /// Undefined entries are allowed, for optional arguments.
  Tensors inputs;
  /// Inputs, outputs or anything else that `backward` reads. List tensors here rather than capture them, so that the
  /// engine can free them early.
  Tensors saved;
  /// Returns one gradient for each input, with its shape and device, or an undefined tensor for none.
  std::function<Tensors(const Backward&)> backward;
  /// Set it if `backward` is itself made of differentiable ops on the saved inputs and outputs. Otherwise asking for a
  /// gradient of the gradient is an error.
  bool higher_order = false;
};

/// Whether an op on these inputs has to record a derivative.
bool needs_grad(const Tensors& inputs);

/// Returns `output`, which was computed under NoGrad, linked to its inputs through `derivative`.
Tensor record(Tensor output, Derivative derivative);
Tensors record_outputs(Tensors outputs, Derivative derivative);

/// Runs `forward` under NoGrad and records `backward` for it, like torch.autograd.Function. `saved(i)` is input i, and
/// the output comes after the inputs. A backward that uses only differentiable ops on those supports higher orders.
Tensor custom_op(std::string name, const Tensors& inputs, const std::function<Tensor()>& forward,
                 std::function<Tensors(const Backward&)> backward);

}  // namespace flashgrad
