// From the flags that `train` and `sweep` share to a run's options, with its folder.
#include <flashgrad/nn/distributed.h>
#include <unistd.h>

#include <thread>

#include "../util/strings.h"
#include "commands.h"
#include "suggestions.h"

namespace flashgrad::gpt::cli {
namespace {

constexpr const char* default_parent = "runs";
/// Open MPI takes up to two seconds to end the other ranks.
constexpr std::chrono::seconds head_start_of_rank_0{3};

std::filesystem::path numbered_folder(int64_t number) {
  return std::filesystem::path(default_parent) / std::to_string(number);
}

/// Creating a folder is atomic, so two programs that start together get different numbers.
int64_t create_numbered_folder() {
  for (int64_t number = 1;; ++number) {
    const std::filesystem::path folder = numbered_folder(number);
    std::error_code error;
    if (create_directories(folder, error)) return number;
    if (std::error_code missing; error && !exists(symlink_status(folder, missing)))
      fail("cannot create the folder {}: {}. Choose another with --out", folder.string(), error.message());
  }
}

int in_new_folder(RunOptions options, const std::function<int(const RunOptions&)>& work) {
  const bool is_rank_0 = distributed::rank() == 0;
  std::error_code missing;
  const bool had_parent = std::filesystem::exists(default_parent, missing);
  const double number = distributed::all_reduce(is_rank_0 ? static_cast<double>(create_numbered_folder()) : 0.0);
  options.folder = numbered_folder(static_cast<int64_t>(number));
  // rmdir leaves a folder that holds anything.
  const detail::AtScopeEnd tidy([&] {
    if (is_rank_0 && rmdir(options.folder.c_str()) == 0 && !had_parent) rmdir(default_parent);
  });
  return work(options);
}

RunOptions given_options(const TrainCommand& command) {
  RunOptions options = command.run;
  refuse_hub_name(options.init_from);
  if (command.resume.empty()) return options;
  std::error_code missing;
  const bool same = options.folder == command.resume || equivalent(options.folder, command.resume, missing);
  if (!options.folder.empty() && !same)
    fail("--resume {} continues in that folder, not in --out {}", command.resume, options.folder.string());
  options.folder = command.resume;
  options.resume = true;
  return options;
}

}  // namespace

int with_run_options(const TrainCommand& command, const std::function<int(const RunOptions&)>& work) {
  distributed::init();
  try {
    const RunOptions options = given_options(command);
    return options.folder.empty() ? in_new_folder(options, work) : work(options);
  } catch (...) {
    // The first rank to exit with an error ends all the others. Most errors come in every rank, and then rank 0 should
    // be the one, once it has tidied up and printed the message.
    if (distributed::rank() != 0) std::this_thread::sleep_for(head_start_of_rank_0);
    throw;
  }
}

}  // namespace flashgrad::gpt::cli
