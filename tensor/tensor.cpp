#include "tensor.h"

#include "../kernels/runtime/capture.h"
#include "change_detection.h"

namespace flashgrad {

using detail::check;

detail::TensorImpl& Tensor::impl() const {
  check(defined(), "the tensor is undefined: it was never given a value, or is a gradient that nothing has computed");
  return *impl_;
}

const Shape& Tensor::shape() const { return impl().shape; }
const Shape& Tensor::strides() const { return impl().strides; }
DType Tensor::dtype() const { return impl().dtype; }
Device Tensor::device() const { return impl().storage->device; }
bool Tensor::is_contiguous() const { return detail::is_contiguous(shape(), strides()); }

int64_t Tensor::size(int dim) const {
  check(dim >= -this->dim() && dim < this->dim(), "size: dimension {} is out of range for {}", dim, shape());
  return shape()[dim < 0 ? dim + this->dim() : dim];
}

const Shape& Tensor::shape_of_rank(int rank) const {
  check(dim() == rank, "sizes<{}>: the tensor {} has {} dimensions", rank, shape(), dim());
  return shape();
}

Tensor Tensor::as_replacement(Tensor value) const {
  if (value.is(*this)) return value;
  // A computed value stays in the graph, so that a model can be run with other weights and then get its own back.
  if (role_ == Role::parameter && value.defined() && value.is_leaf() && !value.impl().is_parameter) {
    check(is_floating(value.dtype()), "Module: a parameter cannot become {}; make it floating", value.dtype());
    value = detail::dense(value).set_requires_grad(value.requires_grad() || !defined() || requires_grad());
    value.impl().is_parameter = true;
    if (defined()) value.impl().module = impl().module;
  }
  if (defined()) ++impl().times_replaced;
  if (value.defined() && value.impl().times_replaced > 0) --value.impl().times_replaced;
  return value;
}

bool Tensor::requires_grad() const { return impl().requires_grad; }
bool Tensor::is_leaf() const { return impl().node == nullptr; }
Tensor Tensor::grad() const { return impl().grad; }

const Tensor& Tensor::set_requires_grad(bool required) const {
  check(required || is_leaf(), "set_requires_grad: only a leaf can stop requiring a gradient; use detach");
  if (required) detail::check_floating("set_requires_grad", *this);
  impl().requires_grad = required;
  return *this;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (grad.defined()) {
    check(grad.shape() == shape() && grad.dtype() == dtype() && grad.device() == device(),
          "set_grad: the gradient is {} {} on {}, but the tensor is {} {} on {}", grad.dtype(), grad.shape(),
          grad.device(), dtype(), shape(), device());
  }
  detail::now_and_on_replay([self = *this, grad] { self.impl().grad = grad; });
}

void Tensor::read(const char* op, void* values, DType dtype, int64_t count) const {
  check(numel() == count, "{}: the tensor {} has {} elements, not {}", op, shape(), numel(), count);
  detail::check_not_capturing(op);
  if (is_floating(this->dtype())) detail::BackwardWatch::note_left_graph();
  if (count == 0) return;
  const Tensor here = device() == Device::cpu ? *this : detail::copy_of(*this, this->dtype(), Device::cpu);
  detail::backend(Device::cpu).copy(detail::reshaped({values, dtype}, shape()), detail::view_of(here));
}

void* Tensor::host_data(DType dtype, bool writable) const {
  check(device() == Device::cpu, "span: the tensor is on {}; use to_vector, or move it to the cpu", device());
  check(dtype == this->dtype(), "span: the tensor holds {}, not {}", this->dtype(), dtype);
  check(is_contiguous(), "span: the tensor {} has strides {}; make it contiguous first", shape(), strides());
  if (is_floating(this->dtype())) detail::BackwardWatch::note_left_graph();
  if (writable) {
    detail::mark_changed(*this);
    impl().storage->exposed = true;
  }
  impl().storage->memory->is_spanned = true;
  return detail::view_of(*this).data;
}

}  // namespace flashgrad
