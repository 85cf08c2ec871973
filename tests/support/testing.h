// What every test file starts from.
#pragma once

#include <flashgrad/flashgrad.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>

namespace fg = flashgrad;

namespace flashgrad::test {

/// Whether `cuda` is the emulator, where only small sizes finish.
bool emulated();
/// Whether this is a sanitizer's build, where long runs would take minutes and show nothing more.
#ifdef __SANITIZE_ADDRESS__
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

/// A test whose body runs once on each device. The `cuda` instance runs on a GPU or in the emulator, and otherwise
/// skips. Any test with "cuda" in its full name is run that way, and any other as a CPU test.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override;
  static Device device() { return GetParam(); }
  static TensorOptions on(DType dtype = float32, bool requires_grad = false) {
    return {dtype, device(), requires_grad};
  }
};

/// Declares a suite for TEST_P.
#define FG_DEVICE_SUITE(Suite)                                          \
  using Suite = ::flashgrad::test::DeviceTest;                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(fg::cpu, fg::cuda), \
                           [](const auto& instance) { return std::string(name(instance.param)); })

#define FG_SKIP_WITHOUT_CUDA() \
  if (!fg::cuda_available()) GTEST_SKIP() << "no GPU: " << fg::cuda_status().reason

/// A NaN on both sides may be one fault met twice, so a test has to ask for it to count as a match.
enum NanRule : unsigned char { nan_fails, nan_matches };

/// Equal shapes, and |actual - expected| <= tolerance * (1 + |expected|) everywhere. The tensors may differ in device
/// and dtype.
testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance,
                               NanRule nans = nan_fails);
inline testing::AssertionResult same(const Tensor& actual, const Tensor& expected, NanRule nans = nan_fails) {
  return close(actual, expected, 0, nans);
}
/// Equal in dtype, shape and every bit, except that all NaNs count as one.
testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);
/// ||actual - expected|| / ||expected||, or infinity if that is NaN.
double relative_error(const Tensor& actual, const Tensor& expected);

/// `action` throws an Error whose message contains every part.
testing::AssertionResult throws(const std::function<void()>& action, const std::vector<std::string>& parts);

/// A file under tests/fixtures/.
std::filesystem::path fixture(const std::string& name);

/// An empty folder that is removed afterwards.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// While it lives, this process and its children have an empty kernel cache on disk.
class CompiledKernels {
 public:
  CompiledKernels();
  ~CompiledKernels();
  CompiledKernels(const CompiledKernels&) = delete;
  CompiledKernels& operator=(const CompiledKernels&) = delete;

  /// Of the fused kernels that have been compiled since.
  std::vector<std::string> sources() const;

 private:
  ScratchFolder folder_;
  std::string before_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& bytes);

}  // namespace flashgrad::test
