#include "jit.h"

#include <map>
#include <mutex>

#include "../runtime/kernel_cache.h"

namespace flashgrad::detail::cuda {

const std::vector<driver::Function>& compiled(const std::string& source, const std::vector<std::string>& symbols) {
  struct Module {
    std::mutex mutex;
    std::vector<driver::Function> functions;
  };
  static std::mutex mutex;
  static std::map<std::string, std::map<std::vector<std::string>, Module>> modules;

  // Each module has a lock of its own, so that compiling one holds up no thread that wants another.
  std::unique_lock finding(mutex);
  Module& module = modules[source][symbols];
  finding.unlock();

  const std::lock_guard loading(module.mutex);
  if (module.functions.empty()) {
    const std::string key = driver::compiler_identity() + '\n' + source;
    const std::string binary = cached_on_disk(kernel_cache_folder(), key, [&] { return driver::compile(source); });
    module.functions = driver::load(binary, symbols);
  }
  return module.functions;
}

}  // namespace flashgrad::detail::cuda
