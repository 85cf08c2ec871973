// The emulator is only as good as the mistakes it catches, so most of these tests make one on purpose.
#pragma once

#include <gtest/gtest.h>

#include "../settings.h"
#include "cuda/launch.h"
#include "error.h"

namespace flashgrad::detail::cuda {

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(size_t size) : data_(static_cast<T*>(driver::allocate(size * sizeof(T)))) {}
  ~DeviceArray() { driver::release(data_); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  T* data() const { return data_; }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  T* data_;
};

template <int Threads, class Body>
struct LambdaKernel : KernelOf<Threads> {
  Body body;
  void operator()() const { body(); }
};

template <int Threads, class Body>
void run(Body body, size_t shared_bytes = 0, int64_t blocks = 1) {
  const LambdaKernel<Threads, Body> kernel{{}, body};
  driver::launch({reinterpret_cast<const void*>(&entry<decltype(kernel)>)}, {"probe", blocks, Threads, shared_bytes},
                 &kernel, sizeof kernel);
}

inline testing::AssertionResult reports(const char* part, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(part) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the report is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was reported";
}

template <int Threads, class Body>
testing::AssertionResult faults(const char* part, Body body, size_t shared_bytes = 0) {
  return reports(part, [&] { run<Threads>(body, shared_bytes); });
}

class Emulator : public testing::Test {
  void SetUp() override { emulator::gpu() = emulator::gpu_of("9.0"); }
};

}  // namespace flashgrad::detail::cuda
