// Threading on the CPU. Every kernel splits its rows evenly, and each thread makes its own calls to OpenBLAS, so
// activations stay in one core's cache from op to op.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../device.h"

namespace flashgrad::detail::cpu {

/// Below this many elements, waking another thread costs more than it saves.
inline constexpr int64_t elements_per_task = 8192;

/// Calls `task(context, part)` for each part in [0, parts) in parallel, and rethrows what one throws.
void run_parts(int parts, void (*task)(const void*, int), const void* context);

template <class Task>
void call_part(const void* task, int part) {
  (*static_cast<const Task*>(task))(part);
}

template <class Task>
void parallel_parts(int parts, const Task& task) {
  parts == 1 ? task(0) : run_parts(parts, call_part<Task>, &task);
}

/// While it lives, a library that the calling thread calls starts at most so many OpenMP threads.
class LibraryThreads {
 public:
  explicit LibraryThreads(int count);
  ~LibraryThreads();
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;

  int count() const { return count_; }

 private:
  int count_;
  int before_ = 1;
};

/// How many threads to give `count` items that cost about `cost` elements' work each.
inline int part_count(int64_t count, int64_t cost) {
  const int64_t worth = std::min(count, count * std::max<int64_t>(cost, 1) / elements_per_task);
  return static_cast<int>(std::clamp<int64_t>(worth, 1, num_threads()));
}

/// Splits [0, count) evenly, and calls `body(begin, end)` for each share. The split depends on nothing but the
/// arguments and the thread count, which is what makes CPU results repeat.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  if (count == 0) return;
  const int parts = part_count(count, cost);
  parallel_parts(parts, [&](int part) { body(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace flashgrad::detail::cpu
