// A tensor's internals, and the low-level operations on them, which record no gradients.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "../kernels/backend/backend.h"
#include "../kernels/check.h"
#include "../kernels/fusion/queue.h"
#include "../kernels/runtime/op_scope.h"
#include "tensor.h"

namespace flashgrad::detail {

struct Node;
struct Hooks;
struct ModuleRecord;
class CachedBuffer;

struct Storage {
  Storage(Device device, size_t bytes);
  ~Storage() { memory->has_tensors = false; }
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  Device device;
  /// Queued ops share it, and so may keep it after the last tensor has gone.
  std::shared_ptr<fusion::Memory> memory;
  /// Counts changes in place, through any view.
  std::atomic<uint64_t> version = 0;
  /// The id of the Capture during which it was allocated, or 0.
  uint64_t capture;
  /// When it was created, on a logical clock that ticks at each allocation and each in-place change. `now()` reads that
  /// clock.
  uint64_t created_at;
  static uint64_t now();
  /// When it was last changed in place, on the same clock.
  std::atomic<uint64_t> changed_at = 0;
  /// Whether a writable span was handed out, through which it may change at any time.
  std::atomic<bool> exposed = false;
  /// Whether it holds only values that the library can recompute, such as a parameter's 16-bit copy.
  bool is_cache = false;
  /// The tile map of the latest attention mask that read it.
  std::shared_ptr<CachedBuffer> mask_map;
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  Shape shape;
  Shape strides;
  int64_t offset = 0;  ///< in elements
  DType dtype = float32;

  bool requires_grad = false;
  Tensor grad;
  std::shared_ptr<Node> node;  ///< the op that made it; null for a leaf
  int output_index = 0;
  std::shared_ptr<Hooks> hooks;  ///< a leaf's; other tensors keep theirs in the node

  bool is_parameter = false;  ///< a module holds it, or once did
  std::shared_ptr<ModuleRecord> module;
  /// How many times a module has replaced it with another tensor, minus how many times it was put back.
  int times_replaced = 0;

  /// Whether it is a copy made by indexing, as x[ids] is. Users mistake those for views, so writes to them are checked.
  bool is_selection = false;
  /// For x[ids] and x[mask]: writes values to where those elements came from.
  std::unique_ptr<std::function<void(const Tensor&)>> write_back;

  std::mutex mutex;      ///< for threads that share a leaf: it guards additions to `grad`, and the copy below
  Tensor low_precision;  ///< `values_as`' copy of a parameter, current while the two versions agree
  uint64_t low_precision_version = 0;
};

/// Contiguous and uninitialised. While ops are being fused, it gets its memory when a kernel first needs that.
Tensor allocate(const Shape& shape, DType dtype, Device device);
inline Tensor allocate_like(const Tensor& x) { return allocate(x.shape(), x.dtype(), x.device()); }
/// A leaf on the same storage, starting `offset` elements after `x` does.
Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);
inline Tensor alias(const Tensor& x) { return alias(x, x.shape(), x.strides()); }

/// The View of `x` to pass to a kernel. It first runs any queued ops that read or write x's memory. An undefined tensor
/// gives an empty View, which stands for an omitted argument.
View view_of(const Tensor& x);
/// The view of contiguous `x` under another shape.
View view_as(const Tensor& x, const Shape& shape);
/// The view of `x` broadcast to `shape`, which it must fit.
View broadcast_view(const Tensor& x, const Shape& shape);
Shape broadcast_strides(const Tensor& x, const Shape& shape);

/// Call after changing a tensor in place.
void mark_changed(const Tensor& x);
/// Whether nothing else can reach this tensor's memory, so that it may be reused in place.
bool is_sole_owner(const Tensor& x);

/// `x`, broadcast to `shape`, as an operand of an op that may be queued. An undefined tensor gives none.
fusion::Access access_of(const Tensor& x, const Shape& shape);
/// out = formula(inputs), computed in `compute`. Where an input is null or undefined, the constant at that index is
/// used. While fusion is on, this and the fills and copies below are queued.
void map_values(Formula formula, DType compute, const Tensor& out, const std::array<const Tensor*, 3>& inputs,
                const std::array<Number, 3>& constants = {});
/// total = a + b
inline void add_values(const Tensor& total, const Tensor& a, const Tensor& b) {
  map_values(Formula::add, wide(total.dtype()), total, {&a, &b});
}
void fill_values(const Tensor& to, Number value);
/// Fills contiguous `to`, but may skip `length` entries of dimension `dim` from `start` on, which the caller is about
/// to overwrite.
void fill_around(const Tensor& to, int dim, int64_t start, int64_t length, Number value);
/// Broadcasts, converts and crosses devices as needed.
void copy_values(const Tensor& to, const Tensor& from);
/// A new contiguous leaf with `x`'s values. The one-argument form passes an undefined tensor through.
Tensor copy_of(const Tensor& x, DType dtype, Device device);
inline Tensor copy_of(const Tensor& x) { return x.defined() ? copy_of(x, x.dtype(), x.device()) : x; }
/// `x` itself if it is contiguous and of this dtype, or is undefined; otherwise a copy.
Tensor dense(const Tensor& x, DType dtype);
inline Tensor dense(const Tensor& x) { return x.defined() ? dense(x, x.dtype()) : x; }

/// `x`'s values in `dtype`, outside the graph. A float32 parameter caches its 16-bit copy until it changes, and a 1-D
/// 16-bit parameter caches its float32 copy.
Tensor values_as(const Tensor& x, DType dtype);
/// For an optimizer that has written both the parameter and its `low_precision`.
void mark_changed_with_low_precision(const Tensor& parameter);

/// `dim` in [0, rank), where a tensor of rank 0 counts as having one dimension.
int wrap_dim(const char* op, int64_t dim, int rank);
/// Throws unless the defined tensors are all on one device.
void check_same_device(const char* op, std::initializer_list<Tensor> tensors);
void check_floating(const char* op, const Tensor& x);

}  // namespace flashgrad::detail

template <>
struct fmt::formatter<flashgrad::Dim> : fmt::formatter<int> {};
