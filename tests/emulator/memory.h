// The emulated GPU's memory. Fresh and released bytes are poison, and each allocation has fences at both ends.
#pragma once

#include <cstddef>

namespace flashgrad::detail::emulator {

/// Repeated, this byte is NaN in every floating type and -1 in every signed one.
inline constexpr int poison = 0xFF;

/// Whole pages between two that fault on any access.
class Pages {
 public:
  explicit Pages(size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  static size_t round_up(size_t bytes);
  unsigned char* begin() const { return begin_; }
  unsigned char* end() const { return begin_ + size_; }
  size_t size() const { return size_; }

 private:
  size_t size_;
  unsigned char* begin_;
};

/// Guard bytes that nothing may write. They read as NaN, and differ from one allocation to the next, so that copying
/// one fence over another shows too.
class Fence {
 public:
  Fence(unsigned char* begin, unsigned char* end);
  bool intact() const;

 private:
  unsigned char* begin_;
  size_t size_;
  const unsigned char* pattern_;
};

/// Null if that would hold more than `capacity` bytes in all.
void* allocate(size_t bytes, size_t capacity);
void release(void* memory) noexcept;
/// Whether the range lies inside one live allocation.
bool is_device_memory(const void* begin, size_t bytes);
/// Throws, naming `culprit`, if an allocation's fence has been written.
void check_fences(const char* culprit);

}  // namespace flashgrad::detail::emulator
