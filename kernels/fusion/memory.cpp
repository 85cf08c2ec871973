#include "memory.h"

#include "op.h"

namespace flashgrad::detail::fusion {
namespace {
std::atomic<uint64_t> allocation_count = 0;
}

Memory::Memory(Device device, size_t bytes) : device(device), bytes(bytes) {}
Memory::~Memory() = default;

char* Memory::data() {
  if (failure) std::rethrow_exception(failure);
  if (donor != nullptr) return donor->data();
  if (!buffer_) {
    buffer_.emplace(device, bytes);
    allocation_ = allocation_count++;
  }
  return buffer_->data<char>();
}

uint64_t Memory::allocations() { return allocation_count; }

}  // namespace flashgrad::detail::fusion
