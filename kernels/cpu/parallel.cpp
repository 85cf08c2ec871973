#include "parallel.h"

#include <atomic>
#include <exception>
#include <vector>

#include "../check.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flashgrad {
namespace {

std::atomic<int>& thread_count() {
#ifdef _OPENMP
  static std::atomic<int> count = omp_get_max_threads();
#else
  static std::atomic<int> count = 1;
#endif
  return count;
}

}  // namespace

void set_num_threads(int count) {
  detail::check(count >= 1 && count <= 1024, "set_num_threads: the count must be from 1 to 1024, not {}", count);
  thread_count() = count;
}

int num_threads() { return thread_count(); }

void detail::cpu::run_parts(int parts, void (*task)(const void*, int), const void* context) {
  std::vector<std::exception_ptr> errors(parts);
  // The team keeps one size, because OpenMP ends and restarts threads whenever it changes.
#pragma omp parallel for num_threads(num_threads()) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      task(context, part);
    } catch (...) {
      errors[part] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace flashgrad
