#include "run_folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "private_file.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* last_name = "last.safetensors";
constexpr const char* best_name = "best.safetensors";
constexpr const char* damaged_name = "damaged.safetensors";
constexpr const char* partial_last_name = ".last.safetensors.partial";
constexpr const char* lock_name = ".lock";
/// A new run's first files are written into the first of these folders, which is renamed once they are whole.
constexpr const char* unfinished_name = ".new-run.partial";
constexpr const char* incoming_name = ".new-run";
/// A run's files, other than its last checkpoint.
constexpr std::array other_names = {"report.html", best_name, metrics_name, private_file_name, damaged_name};
/// What a killed writer may have left, in this version or in one that wrote format 2.
constexpr std::array leftover_names = {unfinished_name,
                                       partial_last_name,
                                       ".best.safetensors.partial",
                                       ".report.html.partial",
                                       ".metrics.jsonl.partial",
                                       ".private.safetensors.partial",
                                       ".best-at-last-save.safetensors",
                                       ".first.safetensors"};

void remove_file(const fs::path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("remove", path);
}

void rename_file(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("write", to);
}

fs::path path_of(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

bool is_open_as(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino &&
         opened.st_dev == named.st_dev;
}

void write_metrics(const fs::path& folder, const std::vector<Metric>& metrics) {
  std::string lines;
  for (const Metric& metric : metrics) lines += to_json_line(metric);
  replace_file(folder / metrics_name, lines);
}

/// Empty if the checkpoint is missing or damaged. One that may not be read is an error.
std::optional<Progress> progress_if_whole(const fs::path& file) {
  if (!exists(file)) return {};
  if (access(file.c_str(), R_OK) != 0) fail_to("read", file);
  try {
    return read_whole_checkpoint(file).progress;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    return {};
  }
}

/// The checkpoints that exist, in order of precedence.
std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::vector<fs::path> files = {folder / incoming_name / last_name, folder / last_name, folder / best_name};
  std::error_code ignored;
  std::erase_if(files, [&](const fs::path& file) { return !exists(file, ignored); });
  return files;
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (error) fail_to("create the folder", path_, error.value());
  folder_ = FileDescriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder_ < 0) fail_to("open the folder", path_);

  const std::string in_use = path_.string() + " is in use: another process is training into it";
  if (!folder_.try_lock()) throw Error(in_use);
  // Other machines on NFS see only the lock of a file that is open for writing. A read-only folder needs none.
  lock_ = FileDescriptor(openat(folder_, lock_name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (lock_ >= 0 && !(lock_.try_lock() && is_open_as(lock_, path_ / lock_name))) throw Error(in_use);

  std::error_code read_only;
  for (const char* name : leftover_names) fs::remove_all(path_of(folder_) / name, read_only);
  move_in_new_run();
}

RunFolder::~RunFolder() {
  unlinkat(folder_, lock_name, 0);
  if (created_ && is_open_as(folder_, path_)) rmdir(path_.c_str());
}

const fs::path& RunFolder::path() {
  if (is_open_as(folder_, path_)) return path_;
  std::error_code removed;
  const fs::path now = fs::read_symlink(path_of(folder_), removed);
  if (is_open_as(folder_, now)) return path_ = now;
  throw Error(path_.string() + " was removed while this process was training into it, so it stops");
}

void RunFolder::write(const Writer& writer) {
  const std::string held = path_of(folder_);
  try {
    writer(held);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::runtime_error& error) {
    std::string message = error.what();
    const std::string name = path();
    for (size_t at = 0; (at = message.find(held, at)) != std::string::npos; at += name.size())
      message.replace(at, held.size(), name);
    throw Error(message);
  }
}

bool RunFolder::holds_run() {
  const auto holds = [&](const char* name) { return fs::exists(path() / name); };
  return holds(last_name) || std::ranges::any_of(other_names, holds);
}

void RunFolder::remove_run() {
  metrics_ = FileDescriptor();
  write([](const fs::path& folder) {
    for (const char* name : other_names) remove_file(folder / name);
    remove_file(folder / last_name);
  });
}

void RunFolder::start_run(const Writer& writer, const std::vector<Metric>& metrics) {
  write([&](const fs::path& folder) {
    const fs::path unfinished = folder / unfinished_name;
    if (mkdir(unfinished.c_str(), 0777) != 0) fail_to("write into", folder);
    try {
      writer(unfinished);
      write_metrics(unfinished, metrics);
      rename_file(unfinished, folder / incoming_name);
    } catch (...) {
      std::error_code ignored;
      fs::remove_all(unfinished, ignored);
      throw;
    }
  });
  move_in_new_run();
  open_metrics();
}

// The old run's other files are removed, then the new last checkpoint replaces the old, and then the rest move in. So
// the folder always has a checkpoint, and never mixes two runs.
void RunFolder::move_in_new_run() {
  write([&](const fs::path& folder) {
    const fs::path incoming = folder / incoming_name;
    if (!is_directory(symlink_status(incoming))) return;
    if (exists(incoming / last_name)) {
      folder_.flush(folder);
      for (const char* name : other_names) remove_file(folder / name);
      rename_file(incoming / last_name, folder / last_name);
    }
    for (const char* name : other_names) {
      if (exists(incoming / name)) rename_file(incoming / name, folder / name);
    }
    fs::remove_all(incoming);
  });
}

void RunFolder::prepare_resumption(const std::function<void(const std::string&)>& tell) {
  if (!exists(path() / best_name)) return;
  const std::optional<Progress> best = progress_if_whole(path() / best_name);
  const std::optional<Progress> last = progress_if_whole(path() / last_name);
  if (!best && !last) return;
  const bool best_is_newest = !last || (best && best->step > last->step && best->run_id == last->run_id);
  const char* damaged = best ? last_name : best_name;
  const bool has_damaged = !(best && last) && exists(path() / damaged);
  write([&](const fs::path& folder) {
    const fs::path copy = folder / partial_last_name;
    if (std::error_code error; best_is_newest && !fs::copy_file(folder / best_name, copy, error)) {
      remove_file(copy);
      fail_to("write", folder / last_name, error.value());
    }
    if (has_damaged) rename_file(folder / damaged, folder / damaged_name);
    if (best_is_newest) rename_file(copy, folder / last_name);
  });
  if (has_damaged) tell(fmt::format("{} is damaged, and is now {}", (path() / damaged).string(), damaged_name));
  if (best_is_newest) tell(fmt::format("the run goes on from its best checkpoint, of step {}, its newest", best->step));
}

void RunFolder::append(const Metric& metric) {
  const fs::path file = path() / metrics_name;
  const std::string line = to_json_line(metric);
  metrics_bytes_ += std::ssize(line);
  for (std::string_view left = line; !left.empty();) {
    const ssize_t written = ::write(metrics_, left.data(), left.size());
    if (written < 0 && errno != EINTR) fail_to("write", file);
    if (written > 0) left.remove_prefix(written);
  }
}

void RunFolder::flush_metrics(const std::vector<Metric>& metrics) {
  write([&](const fs::path& folder) {
    // An editor saves a new file under the old name, or writes what it read earlier over the old one.
    if (is_open_as(metrics_, folder / metrics_name) && lseek(metrics_, 0, SEEK_END) == metrics_bytes_) {
      metrics_.flush(folder / metrics_name);
      return;
    }
    write_metrics(folder, metrics);
    open_metrics();
  });
}

void RunFolder::open_metrics() {
  metrics_ = FileDescriptor(openat(folder_, metrics_name, O_WRONLY | O_APPEND | O_CLOEXEC));
  if (metrics_ < 0) fail_to("write", path_ / metrics_name);
  metrics_bytes_ = lseek(metrics_, 0, SEEK_END);
}

std::optional<fs::path> any_checkpoint(const fs::path& folder) {
  const std::vector<fs::path> files = checkpoints_in(folder);
  return files.empty() ? std::nullopt : std::optional(files[0]);
}

std::optional<CheckpointInfo> read_run_info(const fs::path& folder) {
  for (const fs::path& file : checkpoints_in(folder)) {
    try {
      return read_checkpoint_info(file);
    } catch (const Error&) {
      continue;  // Resuming says what is wrong with it.
    }
  }
  return {};
}

}  // namespace flashgrad::gpt::detail
