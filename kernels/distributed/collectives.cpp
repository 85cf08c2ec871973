// MPI lives in a module of its own, so that only a process which a launcher started loads it, or needs it installed.
#include "collectives.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "../check.h"

namespace flashgrad::detail {
namespace {

// Open MPI's launcher, MPICH's and Slurm's.
const char* launcher_variable() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"}) {
    if (std::getenv(variable) != nullptr) return variable;
  }
  return nullptr;
}

// The module lies beside this library, or else where the build left it.
void* open_module() {
  const std::filesystem::path built = FLASHGRAD_MPI_MODULE;
  if (built.empty()) return nullptr;
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&open_module), &library);
  const auto beside = std::filesystem::path(library.dli_fname).replace_filename(built.filename());
  // MPI's own plug-ins look for its symbols in the global scope.
  void* module = dlopen((exists(beside) ? beside : built).c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (module == nullptr) fail("distributed: cannot load MPI: {}", dlerror());
  return module;
}

World join() {
  World joined;
  const char* variable = launcher_variable();
  if (variable == nullptr) {
    // Only a step that srun started has this variable; a batch script has not.
    const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
    check(tasks == nullptr || std::atoi(tasks) <= 1,
          "distributed: srun started {} tasks with no way to find each other. Give it --mpi=pmix to make them one job, "
          "or unset SLURM_STEP_NUM_TASKS to let each work alone",
          tasks == nullptr ? "" : tasks);
    return joined;
  }
  if (void* module = open_module()) {
    reinterpret_cast<decltype(&flashgrad_join_mpi)>(dlsym(module, "flashgrad_join_mpi"))(joined);
  }
  // Otherwise each process would act as the only rank, and all would write the same files.
  const int launched = std::string_view(variable).ends_with("SIZE") ? std::atoi(std::getenv(variable)) : 1;
  check(joined.size >= launched, "distributed: {} processes were started, but flashgrad was built {}", launched,
        joined.host == nullptr ? "without MPI; install it (libopenmpi-dev) and build again"
                               : "for another MPI than the launcher's");
  return joined;
}

}  // namespace

const World& world() {
  static const World joined = join();
  return joined;
}

}  // namespace flashgrad::detail
