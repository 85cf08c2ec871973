// Hopper's TMA. A load poisons its destination at once and fills it only when it is waited for. A store reads shared
// memory only when that is waited for, and writes global memory later still, in any order.
#include <algorithm>
#include <cstring>
#include <map>

#include "barriers.h"
#include "block.h"
#include "check.h"
#include "cuda/platform.h"
#include "memory.h"

namespace flashgrad::detail::emulator {
namespace {

constexpr int chunk_bytes = 16;
constexpr int item_bytes = sizeof(BFloat16);

/// What a TensorMap holds here.
struct Layout {
  static constexpr uint64_t filled = 0x7E4503A9;
  uint64_t mark;
  unsigned char* data;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> stride_bytes;
  int box_rows, row_bytes;
};
static_assert(sizeof(Layout) <= sizeof(cuda::TensorMap));

class Box {
 public:
  Box(const void* shared, const cuda::TensorMap& map, std::array<int64_t, 4> corner)
      : address_(shared_address(shared)), corner_(corner) {
    require_hopper("a tensor copy");
    std::memcpy(&layout_, &map, sizeof layout_);
    if (layout_.mark != Layout::filled) fault("a tensor copy: the map was not made by tensor_map");
    if (corner[3] * item_bytes % chunk_bytes != 0) fault("a tensor copy: the first column is not aligned to 16 bytes");
    require_shared(shared, bytes(), 128, "a tensor copy");
  }

  int bytes() const { return layout_.box_rows * layout_.row_bytes; }
  unsigned char* shared() const { return shared_pointer(address_); }

  /// Calls visit(offset in the box, global address, bytes) for what the tensor has of each chunk.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (int row = 0; row < layout_.box_rows; ++row) {
      const std::array<int64_t, 3> at = {corner_[0], corner_[1], corner_[2] + row};
      int64_t row_offset = 0;
      bool inside = true;
      for (int dim = 0; dim < 3; ++dim) {
        inside = inside && at[dim] >= 0 && at[dim] < layout_.sizes[dim];
        row_offset += at[dim] * layout_.stride_bytes[dim];
      }
      for (int byte = 0; inside && byte < layout_.row_bytes; byte += chunk_bytes) {
        const int64_t first = corner_[3] * item_bytes + byte;
        const int64_t count = std::min<int64_t>(chunk_bytes, layout_.sizes[3] * item_bytes - first);
        if (first < 0 || count <= 0) continue;
        const uint32_t address = swizzled(address_ + row * layout_.row_bytes + byte, layout_.row_bytes);
        visit(address - address_, layout_.data + row_offset + first, count);
      }
    }
  }

 private:
  Layout layout_{};
  uint32_t address_;
  std::array<int64_t, 4> corner_;
};

struct Store {
  const unsigned char* source;
  int bytes;
  std::function<void(const unsigned char*)> write;
};

/// One thread's stores.
class Outbox {
 public:
  void add(Store store) {
    unread_.add([this, store = std::move(store)] {
      unwritten_.emplace_back(
          [write = store.write, data = std::vector(store.source, store.source + store.bytes)] { write(data.data()); });
    });
  }
  void commit() { unread_.commit(); }
  void read(int pending) { unread_.finish(pending); }
  bool all_read() const { return unread_.empty(); }

  void write() {
    for (; !unwritten_.empty(); unwritten_.pop_back()) {
      std::swap(unwritten_[random_below(static_cast<int>(unwritten_.size()))], unwritten_.back());
      unwritten_.back()();
    }
  }

 private:
  Groups<std::function<void()>> unread_;
  std::vector<std::function<void()>> unwritten_;
};

using Outboxes = std::map<int, Outbox>;

void drain_outboxes() {
  for (auto& [thread, outbox] : block_state<Outboxes>()) {
    if (!outbox.all_read()) fault("the block ends before a store has read its shared memory");
    outbox.write();
  }
}

Outbox& outbox() {
  require_hopper("a bulk copy");
  if (block_state<Outboxes>().empty()) at_block_exit(drain_outboxes);
  return block_state<Outboxes>()[running.thread];
}

void check_bulk_copy(const void* shared, const void* global, int bytes) {
  if (bytes % chunk_bytes != 0) fault("a bulk copy: the size is not a multiple of 16 bytes");
  require_shared(shared, bytes, chunk_bytes, "a bulk copy");
  require_global(global, bytes, chunk_bytes, "a bulk copy");
}

}  // namespace

void tensor_load(void* to, const cuda::TensorMap& map, int column, int row, int head, int batch, cuda::Barrier& done) {
  const Box box(to, map, {batch, head, row, column});
  std::memset(to, poison, box.bytes());
  land_when_waited_for(done, box.bytes(), [box] {
    std::memset(box.shared(), 0, box.bytes());
    box.for_each_chunk(
        [&](uint32_t offset, const void* global, size_t bytes) { std::memcpy(box.shared() + offset, global, bytes); });
  });
}

void tensor_store(const void* from, const cuda::TensorMap& map, int column, int row, int head, int batch) {
  const Box box(from, map, {batch, head, row, column});
  outbox().add({box.shared(), box.bytes(), [box](const unsigned char* data) {
                  box.for_each_chunk(
                      [&](uint32_t offset, void* global, size_t bytes) { std::memcpy(global, data + offset, bytes); });
                }});
}

void bulk_load(void* to, const void* from, int bytes, cuda::Barrier& done) {
  check_bulk_copy(to, from, bytes);
  std::memset(to, poison, bytes);
  land_when_waited_for(done, bytes, [=] { std::memcpy(to, from, bytes); });
}

void bulk_commit() { outbox().commit(); }
void bulk_wait_read(int pending) { outbox().read(pending); }

}  // namespace flashgrad::detail::emulator

namespace flashgrad::detail::cuda {

// The rules are those of cuTensorMapEncodeTiled, and a stride of 0, on which its manual is silent, is refused too.
void driver::tensor_map(TensorMap& map, const View& tensor, int box_rows, int box_columns) {
  using emulator::item_bytes;
  const auto require = [&](bool holds, const char* rule) {
    check(holds, "emulator: tensor_map needs {}: sizes {}, strides {}", rule, tensor.shape, tensor.strides);
  };
  require(is_half(tensor.dtype) && tensor.shape.size() == 4, "16-bit values in four dimensions");
  require(tensor.shape[3] == 1 || tensor.strides[3] == 1, "a last stride of 1");
  require(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0, "an address aligned to 16 bytes");
  require(box_rows >= 1 && box_rows <= 256 && (box_columns == 32 || box_columns == 64), "a box that it can swizzle");

  emulator::Layout layout = {.mark = emulator::Layout::filled,
                             .data = tensor.as<unsigned char>(),
                             .box_rows = box_rows,
                             .row_bytes = box_columns * item_bytes};
  std::copy(tensor.shape.begin(), tensor.shape.end(), layout.sizes.begin());
  int64_t extent = tensor.shape[3] * item_bytes;
  for (int dim = 0; dim < 3; ++dim) {
    const int64_t stride = layout.stride_bytes[dim] = tensor.strides[dim] * item_bytes;
    require(tensor.shape[dim] == 1 || (stride > 0 && stride % 16 == 0), "strides that are multiples of 16 bytes");
    extent += (tensor.shape[dim] - 1) * stride;
  }
  require(emulator::is_device_memory(tensor.data, extent), "a tensor inside one allocation");
  std::memcpy(&map, &layout, sizeof layout);
}

}  // namespace flashgrad::detail::cuda
