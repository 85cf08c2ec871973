#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>

#include "check.h"

namespace flashgrad::detail::emulator {
namespace {

constexpr size_t alignment = 256;
constexpr size_t fence_bytes = 256;
constexpr size_t longest_fence = 2048;
constexpr size_t largest_spare = size_t{1} << 18;

size_t page_size() {
  static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

const unsigned char* next_fence_pattern() {
  static const auto patterns = [] {
    std::array<std::array<unsigned char, longest_fence + 1>, 13> all{};
    for (size_t p = 0; p < all.size(); ++p) {
      for (size_t i = 0; i < all[p].size(); ++i) all[p][i] = i % 2 == 0 ? 0xF1 + p : poison;
    }
    return all;
  }();
  static size_t count = 0;
  return patterns[count++ % patterns.size()].data();
}

struct Allocation {
  std::unique_ptr<Pages> pages;
  size_t bytes;
  Fence before, after;
};

struct Heap {
  std::map<const unsigned char*, Allocation, std::greater<>> live;
  /// By size. Reusing the oldest leaves a dangling pointer on poison for as long as possible.
  std::map<size_t, std::deque<std::unique_ptr<Pages>>> spare;
  size_t held = 0;
};

// Never destroyed, because static tensors may outlive it.
Heap& heap() {
  static Heap& instance = *new Heap;
  return instance;
}

std::unique_ptr<Pages> take_pages(size_t bytes) {
  constexpr size_t quarantined = 4;
  auto& spare = heap().spare[Pages::round_up(bytes)];
  if (spare.size() <= quarantined) return std::make_unique<Pages>(bytes);
  auto pages = std::move(spare.front());
  spare.pop_front();
  return pages;
}

}  // namespace

size_t Pages::round_up(size_t bytes) { return (bytes + page_size() - 1) / page_size() * page_size(); }

Pages::Pages(size_t bytes) : size_(round_up(bytes)) {
  void* mapping = mmap(nullptr, size_ + 2 * page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(mapping != MAP_FAILED, "emulator: the host cannot map {} bytes", size_);
  begin_ = static_cast<unsigned char*>(mapping) + page_size();
  check(mprotect(begin_, size_, PROT_READ | PROT_WRITE) == 0, "emulator: the host cannot provide {} bytes", size_);
}

Pages::~Pages() { munmap(begin_ - page_size(), size_ + 2 * page_size()); }

Fence::Fence(unsigned char* begin, unsigned char* end)
    : begin_(begin), size_(end - begin), pattern_(next_fence_pattern() + reinterpret_cast<uintptr_t>(begin) % 2) {
  std::memcpy(begin_, pattern_, size_);
}

bool Fence::intact() const { return std::memcmp(begin_, pattern_, size_) == 0; }

void* allocate(size_t bytes, size_t capacity) {
  if (bytes > capacity - heap().held) return nullptr;
  const size_t padded = (bytes + alignment - 1) / alignment * alignment + fence_bytes;
  auto pages = take_pages(fence_bytes + padded);
  unsigned char* end = pages->end();
  unsigned char* data = end - padded;
  std::memset(data, poison, bytes);
  heap().live.emplace(data, Allocation{std::move(pages), bytes, {data - fence_bytes, data}, {data + bytes, end}});
  heap().held += bytes;
  return data;
}

void release(void* memory) noexcept {
  if (memory == nullptr) return;
  auto entry = heap().live.extract(static_cast<unsigned char*>(memory));
  if (!entry) {
    std::fputs("emulator: released memory that is not allocated\n", stderr);
    std::abort();
  }
  Allocation& allocation = entry.mapped();
  heap().held -= allocation.bytes;
  const size_t size = allocation.pages->size();
  if (size > largest_spare) return;
  std::memset(memory, poison, allocation.bytes);
  heap().spare[size].push_back(std::move(allocation.pages));
}

bool is_device_memory(const void* begin, size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(begin);
  const auto found = heap().live.lower_bound(first);
  return found != heap().live.end() && first + bytes <= found->first + found->second.bytes;
}

void check_fences(const char* culprit) {
  for (auto& [data, allocation] : heap().live) {
    const bool overrun = !allocation.after.intact();
    if (!overrun && allocation.before.intact()) continue;
    auto* begin = const_cast<unsigned char*>(data);
    allocation.before = {begin - fence_bytes, begin};
    allocation.after = {begin + allocation.bytes, allocation.pages->end()};
    fail("emulator: {} wrote {} of an allocation of {} bytes", culprit, overrun ? "past the end" : "before the start",
         allocation.bytes);
  }
}

}  // namespace flashgrad::detail::emulator
