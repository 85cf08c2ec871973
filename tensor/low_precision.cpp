// Mixed precision keeps parameters in float32, each with a cached 16-bit copy. AdamW's and Muon's kernels write the
// copy along with the update, and any other change invalidates it. In the same way, a 16-bit norm weight caches a
// float32 copy.
#include "../kernels/runtime/capture.h"
#include "change_detection.h"

namespace flashgrad::detail {
namespace {

bool is_current(const TensorImpl& impl) {
  return impl.low_precision.defined() && impl.low_precision_version == impl.storage->version;
}

void refresh(const Tensor& x, DType dtype) {
  TensorImpl& impl = x.impl();
  if (!impl.low_precision.defined()) {
    impl.low_precision = allocate(x.shape(), dtype, x.device());
    impl.low_precision.impl().storage->is_cache = true;
  }
  copy_values(impl.low_precision, x);
}

/// Marks the rewritten copy as up to date, and bumps its version so that a graph that saved the old values notices.
void mark_current(const Tensor& x) {
  mark_changed(x.impl().low_precision);
  now_and_on_replay([weak = std::weak_ptr(x.shared_impl())] {
    if (const auto impl = weak.lock()) impl->low_precision_version = impl->storage->version;
  });
}

}  // namespace

Tensor values_as(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return alias(x);
  const bool narrows = is_half(dtype) && x.dtype() == float32;
  const bool widens_gains = dtype == float32 && is_half(x.dtype()) && x.dim() == 1 && x.impl().is_parameter;
  const bool may_keep = (narrows || widens_gains) && x.is_leaf() && !x.impl().storage->exposed;
  if (!may_keep) return copy_of(x, dtype, x.device());

  TensorImpl& impl = x.impl();
  if (ReadLog* log = ReadLog::active()) log->note(impl.storage);
  const std::lock_guard lock(impl.mutex);
  // A captured step may be writing to the existing copy, so that copy must keep its dtype.
  if (impl.low_precision.defined() && impl.low_precision.dtype() != dtype) return copy_of(x, dtype, x.device());
  if (!is_current(impl)) {
    refresh(x, dtype);
    mark_current(x);
  } else if (Capture* capture = active_capture()) {
    // The CUDA graph contains no conversion, so each replay first refreshes the copy if the parameter has changed.
    capture->on_replay([weak = std::weak_ptr(x.shared_impl()), dtype] {
      if (const auto parameter = weak.lock()) values_as(Tensor(parameter), dtype);
    });
  }
  return alias(impl.low_precision);
}

void mark_changed_with_low_precision(const Tensor& parameter) {
  mark_changed(parameter);
  if (parameter.impl().low_precision.defined()) mark_current(parameter);
}

}  // namespace flashgrad::detail
