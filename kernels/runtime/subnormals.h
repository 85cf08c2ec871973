#pragma once

#include <cstdint>

namespace flashgrad::detail {

/// Makes this thread compute with subnormal numbers while it lives. A program that is linked with -ffast-math starts
/// with the processor set to flush them to zero.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    if ((before_ & flushing) != 0) write(before_ & ~flushing);
  }
  ~KeepSubnormals() {
    if ((before_ & flushing) != 0) write(before_);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t flushing = 0x8040;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t flushing = 1 << 24;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t flushing = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/) {}
#endif
  uint64_t before_ = read();
};

}  // namespace flashgrad::detail
