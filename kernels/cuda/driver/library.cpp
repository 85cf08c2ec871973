#include "library.h"

#include <dlfcn.h>

#include <filesystem>

#include "../../check.h"

namespace flashgrad::detail::cuda {

Library::Library(std::string file, const char* purpose)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_LAZY)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  handle_ = dlopen((FLASHGRAD_CUDA_LIBRARY_DIR "/" + file_).c_str(), RTLD_LAZY);
  check(handle_ != nullptr, "cuda: {} needs {}; install it, or add its folder to LD_LIBRARY_PATH ({})", purpose, file_,
        reason);
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  check(address != nullptr, "cuda: {} is too old: it has no {}", file_, symbol);
  return address;
}

void Library::open_neighbour(const std::string& file, const char* own_symbol) const {
  Dl_info info{};
  if (dladdr(find(own_symbol), &info) == 0) return;
  dlopen(std::filesystem::path(info.dli_fname).replace_filename(file).c_str(), RTLD_LAZY);
}

}  // namespace flashgrad::detail::cuda
