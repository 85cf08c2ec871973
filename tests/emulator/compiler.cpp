// Stands in for NVRTC: the host compiler makes a shared object of the source. Like NVRTC, it has no standard headers.
#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>

#include "block.h"
#include "check.h"
#include "cuda/driver.h"
#include "settings.h"

namespace flashgrad::detail::cuda::driver {
namespace {

namespace fs = std::filesystem;

constexpr const char* root = FLASHGRAD_SOURCE_DIR;

std::string command() {
  return message(
      "'{0}' {1} -std=c++20 -pipe -shared -fPIC -nostdinc -nostdlib -fvisibility=hidden -fno-exceptions "
      "-D__CUDACC_RTC__ -Dmemcpy=__builtin_memcpy '-DFLASHGRAD_PTX_HEADER=<emulated_ptx.h>' "
      "'-I{2}/kernels' '-I{2}/tests/emulator'",
      FLASHGRAD_HOST_COMPILER, FLASHGRAD_KERNEL_FLAGS, root);
}

std::string read(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

class Workspace {
 public:
  Workspace() { check(mkdtemp(folder_.data()) != nullptr, "emulator: cannot create {}", folder_); }
  ~Workspace() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  std::string path(const char* name) const { return fs::path(folder_) / name; }
  std::string write(const char* name, const std::string& content) const {
    std::ofstream file(path(name), std::ios::binary);
    check(static_cast<bool>(file << content << std::flush), "emulator: cannot write {}", path(name));
    return path(name);
  }

 private:
  std::string folder_ = fs::temp_directory_path() / "flashgrad-emulator-XXXXXX";
};

/// Headers are read from the source tree, so an edit to one must miss the kernel cache.
size_t hash_of_headers() {
  std::set<fs::path> paths = {fs::path(root) / "kernels/dtype.h"};
  for (const char* folder : {"kernels/cuda", "kernels/portable", "tests/emulator"}) {
    for (const auto& entry : fs::recursive_directory_iterator(fs::path(root) / folder)) {
      if (entry.path().extension() == ".h" || entry.path().extension() == ".cuh") paths.insert(entry.path());
    }
  }
  std::string text = command();
  for (const fs::path& path : paths) text += read(path);
  return std::hash<std::string>()(text);
}

}  // namespace

std::string compiler_identity() {
  static const std::string identity = message("emulator {} {:x}", __VERSION__, hash_of_headers());
  return identity;
}

bool has_compiler() { return emulator::has_compiler(); }

std::string compile(const std::string& source) {
  check(has_compiler(), "emulator: there is no run-time compiler");
  const Workspace workspace;
  const std::string line = message("{} '{}' -o '{}' 2> '{}'", command(), workspace.write("kernel.cpp", source),
                                   workspace.path("kernel.so"), workspace.path("log"));
  if (std::system(line.c_str()) != 0) fail("emulator: a kernel does not compile:\n{}", read(workspace.path("log")));
  return read(workspace.path("kernel.so"));
}

std::vector<Function> load(const std::string& binary, const std::vector<std::string>& symbols) {
  const Workspace workspace;
  void* library = dlopen(workspace.write("kernel.so", binary).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("emulator: cannot load a kernel: {}", dlerror());
  std::vector<Function> functions;
  for (const std::string& symbol : symbols) {
    functions.push_back({dlsym(library, symbol.c_str()), true});
    check(functions.back().handle != nullptr, "emulator: the compiled source has no kernel {}", symbol);
  }
  return functions;
}

}  // namespace flashgrad::detail::cuda::driver

std::span<unsigned char> flashgrad::detail::emulator::shared_variables(cuda::driver::Function function) {
  Dl_info owner;
  if (!function.loaded || dladdr(function.handle, &owner) == 0) return {};
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(owner.dli_fname, RTLD_NOW | RTLD_NOLOAD), dlclose);
  // Looking up one of them also allocates this thread's copy of all. See cuda_builtins.h.
  struct Search {
    const unsigned char* anchor;
    std::span<unsigned char> found;
  } search{static_cast<unsigned char*>(dlsym(library.get(), "flashgrad_shared_anchor")), {}};
  const auto visit = [](dl_phdr_info* module, size_t /*size*/, void* context) {
    auto& [anchor, found] = *static_cast<Search*>(context);
    auto* first = static_cast<unsigned char*>(module->dlpi_tls_data);
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (segment.p_type == PT_TLS && first != nullptr && anchor >= first && anchor < first + segment.p_memsz)
        found = {first, segment.p_memsz};
    }
    return 0;
  };
  if (search.anchor != nullptr) dl_iterate_phdr(visit, &search);
  return search.found;
}
