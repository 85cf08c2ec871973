#include "testing.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace flashgrad::test {

bool emulated() { return std::getenv("FLASHGRAD_EMULATED") != nullptr; }

void DeviceTest::SetUp() {
  if (device() == cuda) {
    FG_SKIP_WITHOUT_CUDA();
  }
}

testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance, NanRule nans) {
  if (!actual.defined() || !expected.defined()) return testing::AssertionFailure() << "a tensor is undefined";
  if (actual.shape() != expected.shape()) {
    return testing::AssertionFailure() << "the shape is " << actual.shape() << ", not " << expected.shape();
  }
  const auto got = actual.to_vector<double>();
  const auto want = expected.to_vector<double>();
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i] || (nans == nan_matches && std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::isfinite(want[i]) && std::abs(got[i] - want[i]) <= tolerance * (1 + std::abs(want[i]))) continue;
    return testing::AssertionFailure() << "element " << i << " of " << actual.shape() << " is " << got[i] << ", not "
                                       << want[i] << " (tolerance " << tolerance << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return testing::AssertionFailure() << actual << "\nis not like\n" << expected;
  }
  const std::vector<double> a = actual.to_vector<double>(), b = expected.to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] ? std::signbit(a[i]) == std::signbit(b[i]) : std::isnan(a[i]) && std::isnan(b[i])) continue;
    return testing::AssertionFailure() << "element " << i << " is " << a[i] << ", not " << b[i];
  }
  return testing::AssertionSuccess();
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return INFINITY;
  const auto got = actual.to_vector<double>();
  const auto want = expected.to_vector<double>();
  double off = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    off += (got[i] - want[i]) * (got[i] - want[i]);
    size += want[i] * want[i];
  }
  const double error = off == 0 ? 0 : std::sqrt(off / size);
  return std::isnan(error) ? INFINITY : error;
}

testing::AssertionResult throws(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return testing::AssertionFailure() << '"' << part << "\" is not in the message: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::filesystem::path fixture(const std::string& name) { return std::filesystem::path(FLASHGRAD_FIXTURES) / name; }

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "flashgrad-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot create " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

CompiledKernels::CompiledKernels() {
  if (const char* folder = std::getenv("FLASHGRAD_CACHE_DIR")) before_ = folder;
  setenv("FLASHGRAD_CACHE_DIR", folder_.path().c_str(), 1);
}

CompiledKernels::~CompiledKernels() { setenv("FLASHGRAD_CACHE_DIR", before_.c_str(), 1); }

// An entry's key ends in the source.
std::vector<std::string> CompiledKernels::sources() const {
  const std::string first_line = "// --fmad=false", last_lines = "FG_EXPORT_KERNEL(fused_kernel, Fused)\n}\n";
  std::vector<std::string> found;
  for (const auto& file : std::filesystem::directory_iterator(folder_.path())) {
    const std::string entry = read_file(file.path());
    const size_t begin = entry.find(first_line);
    if (begin != std::string::npos) found.push_back(entry.substr(begin, entry.find(last_lines) - begin) + last_lines);
  }
  return found;
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot read " + path.string());
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw Error("cannot write " + path.string());
}

}  // namespace flashgrad::test
