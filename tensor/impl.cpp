#include "impl.h"

#include "../kernels/runtime/capture.h"
#include "change_detection.h"

namespace flashgrad::detail {

namespace {

std::atomic<uint64_t> storage_clock = 0;

/// Reports that an op uses `x` to this thread's graph capture, ReadLog and BackwardWatch, where those are active.
const TensorImpl& note_use(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  Capture* capture = active_capture();
  if (capture != nullptr && impl.storage->capture != capture->id) capture->keep(impl.storage);
  if (ReadLog* log = ReadLog::active()) log->note(impl.storage);
  if (BackwardWatch* watch = BackwardWatch::active()) watch->note(x);
  return impl;
}

}  // namespace

Storage::Storage(Device device, size_t bytes)
    : device(device),
      memory(std::make_shared<fusion::Memory>(device, bytes)),
      capture(active_capture() != nullptr ? active_capture()->id : 0),
      created_at(storage_clock++) {
  if (!fusion::is_on() || bytes == 0) memory->data();
}

uint64_t Storage::now() { return storage_clock; }

Tensor allocate(const Shape& shape, DType dtype, Device device) {
  // Zeros are left out, so that the strides of an empty tensor cannot overflow either.
  double bytes = element_size(dtype);
  for (const int64_t size : shape) {
    check(size >= 0, "a tensor's sizes cannot be negative: {}", shape);
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (bytes > 0x1p62) throw OutOfMemory(message("out of memory: no device can hold a {} tensor of {}", dtype, shape));

  auto impl = std::make_shared<TensorImpl>();
  impl->storage = std::make_shared<Storage>(device, shape.numel() * element_size(dtype));
  impl->shape = shape;
  impl->strides = contiguous_strides(shape);
  impl->dtype = dtype;
  return Tensor(std::move(impl));
}

Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  auto impl = std::make_shared<TensorImpl>();
  impl->storage = x.impl().storage;
  impl->shape = shape;
  impl->strides = strides;
  impl->offset = shape.numel() == 0 ? 0 : x.impl().offset + offset;
  impl->dtype = x.dtype();
  return Tensor(std::move(impl));
}

View view_of(const Tensor& x) {
  if (!x.defined()) return {};
  const TensorImpl& impl = note_use(x);
  char* data = fusion::settle(*impl.storage->memory);
  return {data + impl.offset * element_size(impl.dtype), impl.dtype, impl.shape, impl.strides};
}

View view_as(const Tensor& x, const Shape& shape) { return x.defined() ? reshaped(view_of(x), shape) : View{}; }

Shape broadcast_strides(const Tensor& x, const Shape& shape) {
  Shape strides = Shape::filled(shape.size(), 0);
  const int added = shape.size() - x.dim();
  for (int d = 0; d < x.dim(); ++d) {
    if (x.shape()[d] == shape[added + d]) strides[added + d] = x.strides()[d];
  }
  return strides;
}

View broadcast_view(const Tensor& x, const Shape& shape) {
  if (!x.defined()) return {};
  return {view_of(x).data, x.dtype(), shape, broadcast_strides(x, shape)};
}

void mark_changed(const Tensor& x) {
  now_and_on_replay([weak = std::weak_ptr(x.impl().storage)] {
    if (const auto storage = weak.lock()) {
      ++storage->version;
      storage->changed_at = storage_clock++;
    }
  });
}

bool is_sole_owner(const Tensor& x) { return x.shared_impl().use_count() == 1 && x.impl().storage.use_count() == 1; }

fusion::Access access_of(const Tensor& x, const Shape& shape) {
  if (!x.defined()) return {};
  const TensorImpl& impl = note_use(x);
  return {impl.storage->memory.get(), impl.offset, impl.dtype, broadcast_strides(x, shape)};
}

void map_values(Formula formula, DType compute, const Tensor& out, const std::array<const Tensor*, 3>& inputs,
                const std::array<Number, 3>& constants) {
  fusion::Op op = {.formula = formula, .compute = compute, .shape = out.shape(), .constants = constants};
  op.operands[0] = access_of(out, op.shape);
  for (int i = 0; i < 3; ++i) {
    if (inputs[i] != nullptr) op.operands[i + 1] = access_of(*inputs[i], op.shape);
  }
  fusion::submit(op);
}

void fill_values(const Tensor& to, Number value) {
  map_values(Formula::copy, wide(is_floating(to.dtype()) ? to.dtype() : value.dtype()), to, {}, {value});
}

void fill_around(const Tensor& to, int dim, int64_t start, int64_t length, Number value) {
  // With short rows, filling each side separately would touch every cache line twice.
  if (to.shape().sub(dim, to.dim()).numel() < 16) return fill_values(to, value);
  for (const auto& [first, end] : {std::pair(int64_t{0}, start), std::pair(start + length, to.shape()[dim])}) {
    Shape shape = to.shape();
    shape[dim] = end - first;
    fill_values(alias(to, shape, to.strides(), first * to.strides()[dim]), value);
  }
}

void copy_values(const Tensor& to, const Tensor& from) {
  if (to.device() == from.device()) return map_values(Formula::copy, wide(from.dtype()), to, {&from});
  check_not_capturing("a copy between the CPU and the GPU");
  const bool direct = to.is_contiguous() && to.shape() == from.shape() && to.dtype() == from.dtype();
  const Tensor arrived = direct ? to : allocate(from.shape(), from.dtype(), to.device());
  const Tensor sent = dense(from);
  const View source = view_of(sent);
  if (source.numel() > 0 && to.device() == Device::cuda) {
    runtime(Device::cuda).upload(view_of(arrived).data, source.data, source.bytes());
  } else if (source.numel() > 0) {
    runtime(Device::cuda).download(view_of(arrived).data, source.data, source.bytes());
  }
  if (!direct) copy_values(to, arrived);
}

Tensor copy_of(const Tensor& x, DType dtype, Device device) {
  Tensor copy = allocate(x.shape(), dtype, device);
  copy_values(copy, x);
  return copy;
}

Tensor dense(const Tensor& x, DType dtype) {
  if (!x.defined() || (x.dtype() == dtype && x.is_contiguous())) return x;
  return copy_of(x, dtype, x.device());
}

int wrap_dim(const char* op, int64_t dim, int rank) {
  const int count = std::max(rank, 1);
  check(dim >= -count && dim < count, "{}: dimension {} is out of range for {} dimensions", op, dim, rank);
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

void check_same_device(const char* op, std::initializer_list<Tensor> tensors) {
  const Tensor* first = nullptr;
  for (const Tensor& x : tensors) {
    if (!x.defined()) continue;
    if (first == nullptr) first = &x;
    check(x.device() == first->device(), "{}: the tensors are on different devices: {} on {} and {} on {}", op,
          first->shape(), first->device(), x.shape(), x.device());
  }
}

void check_floating(const char* op, const Tensor& x) {
  check(x.defined(), "{}: the tensor is undefined", op);
  check(is_floating(x.dtype()), "{}: needs a floating dtype, not {}", op, x.dtype());
}

}  // namespace flashgrad::detail
