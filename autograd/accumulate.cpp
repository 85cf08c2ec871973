#include "accumulate.h"

#include "../kernels/runtime/capture.h"

namespace flashgrad::detail {
namespace {

/// The derivative of a sum or a conversion: each input gets the gradient as it is.
Tensor record_pass_through(const char* name, Tensor output, Tensors inputs) {
  const auto backward = [count = inputs.size()](const Backward& pass) { return Tensors(count, pass.grad()); };
  return record(std::move(output), {name, std::move(inputs), {}, backward, true});
}

void add_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  const OpScope scope("summing gradients");
  add_values(out, a, b);
}

bool is_reusable(const Tensor& x) { return is_sole_owner(x) && x.is_contiguous() && !x.requires_grad(); }

/// A captured addition writes to one fixed buffer, so each replay first copies the leaf's current gradient there.
void keep_accumulating_into(Capture& capture, const Tensor& leaf, const Tensor& buffer) {
  capture.on_replay([leaf, buffer] {
    const Tensor current = leaf.grad();
    if (current.is(buffer)) return;
    current.defined() ? copy_values(buffer, current) : fill_values(buffer, 0);
    leaf.impl().grad = buffer;
  });
}

}  // namespace

void add_gradient(Tensor& total, Tensor grad) {
  if (!total.defined()) {
    total = std::move(grad);
    return;
  }
  if (!is_reusable(total)) std::swap(total, grad);
  if (is_reusable(total) && !needs_grad({grad})) return add_into(total, total, grad);
  const Tensor sum = allocate_like(total);
  add_into(sum, total, grad);
  total = record_pass_through("add", sum, {total, grad});
}

void add_gradient_within(Tensor& total, const std::shared_ptr<Node>& node, Tensor grad) {
  if (!is_reusable(total)) total = copy_of(total);
  const OpScope scope(node->caller.c_str(), true);
  node->add_to(total, Backward({std::move(grad)}, unpack_saved(node), {true}, true));
}

Tensor conform(Tensor grad, const Signature& signature, const std::string& source, size_t index) {
  check(grad.shape() == signature.shape && grad.device() == signature.device && is_floating(grad.dtype()),
        "{}: gradient {} is {} {} on {}, but must be floating and {} on {}", source, index, grad.dtype(), grad.shape(),
        grad.device(), signature.shape, signature.device);
  if (grad.dtype() == signature.dtype) return grad;
  return record_pass_through("to", copy_of(grad, signature.dtype, grad.device()), {grad});
}

void accumulate_into_leaf(const Tensor& leaf, Tensor grad) {
  const std::lock_guard lock(leaf.impl().mutex);
  Capture* capture = active_capture();
  Tensor total = leaf.grad();
  if (!total.defined()) {
    if (capture != nullptr) {
      capture->on_replay([leaf] {
        check(
            !leaf.grad().defined(),
            "CapturedStep: a parameter {} had no gradient when the step was recorded, and has one now; call zero_grad "
            "inside the step",
            leaf.shape());
      });
    }
    // Optimizers change gradients in place, so a leaf's gradient must not share memory with anything.
    leaf.set_grad(is_reusable(grad) ? grad : record_pass_through("clone", copy_of(grad), {grad}));
  } else if (grad_enabled() || total.requires_grad() || !total.is_contiguous()) {
    add_gradient(total, std::move(grad));
    leaf.set_grad(total);
  } else {
    if (capture != nullptr) keep_accumulating_into(*capture, leaf, total);
    add_into(total, total, grad);
    mark_changed(total);
  }
}

}  // namespace flashgrad::detail
