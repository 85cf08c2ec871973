// Keys with payloads, which sort.cu sorts.
#pragma once

#include "../runtime/runtime.h"

namespace flashgrad::detail::cuda {

struct alignas(16) Entry {
  int64_t key;
  int64_t payload;
};

/// A double buffer of entries: each pass reads one half and fills the other.
class Entries {
 public:
  explicit Entries(int64_t count) : count_(count), buffer_(Device::cuda, 2 * count * sizeof(Entry)) {}

  int64_t count() const { return count_; }
  Entry* data() const { return buffer_.data<Entry>() + (flipped_ ? count_ : 0); }
  Entry* spare() const { return buffer_.data<Entry>() + (flipped_ ? 0 : count_); }
  void flip() { flipped_ = !flipped_; }

  /// Sorts each row of `n` entries by key, stably.
  void sort_rows(int64_t n);

 private:
  int64_t count_;
  Buffer buffer_;
  bool flipped_ = false;
};

}  // namespace flashgrad::detail::cuda
