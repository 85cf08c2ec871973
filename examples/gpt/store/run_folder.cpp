#include "run_folder.h"

#include <fcntl.h>
#include <flashgrad/kernels/error.h>
#include <flashgrad/tensor/atomic_file.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* last_name = "last.safetensors";
constexpr const char* best_name = "best.safetensors";
constexpr const char* earlier_best_name = ".best-at-last-save.safetensors";
constexpr const char* next_last_name = ".first.safetensors";
constexpr const char* lock_name = ".lock";
constexpr std::array other_names = {"report.html", earlier_best_name, best_name, metrics_name};

[[noreturn]] void fail(const std::string& action, const fs::path& path, int code = errno) {
  throw Error("cannot " + action + " " + path.string() + ": " + std::generic_category().message(code));
}

void remove_file(const fs::path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail("remove", path);
}

void rename_file(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail("write", to);
}

bool is_open_as(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino &&
         opened.st_dev == named.st_dev;
}

/// The system drops a lock however the process ends. A file system that has no locks is used without one.
bool is_taken(int descriptor) { return flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; }

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) { take_lock(); }

RunFolder::~RunFolder() {
  close_metrics();
  unlinkat(folder_, lock_name, 0);
  if (created_) rmdir(path_.c_str());
  release_lock();
}

void RunFolder::take_lock() {
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (error) fail("create the folder", path_, error.value());
  folder_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder_ < 0) fail("open the folder", path_);
  // Other machines on NFS see only the lock of a file that is open for writing. A read-only folder needs none.
  const bool taken_here = is_taken(folder_);
  if (!taken_here) lock_ = openat(folder_, lock_name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (taken_here || (lock_ >= 0 && (is_taken(lock_) || !is_open_as(lock_, path_ / lock_name)))) {
    release_lock();
    throw Error(path_.string() + " is in use: another process is training into it");
  }
}

void RunFolder::release_lock() {
  for (int* descriptor : {&lock_, &folder_}) {
    if (*descriptor >= 0) close(std::exchange(*descriptor, -1));
  }
}

const fs::path& RunFolder::path() {
  if (is_open_as(folder_, path_)) return path_;
  std::error_code removed;
  const fs::path now = fs::read_symlink("/proc/self/fd/" + std::to_string(folder_), removed);
  if (is_open_as(folder_, now)) return path_ = now;
  release_lock();
  take_lock();
  return path_;
}

bool RunFolder::holds_run() {
  const auto holds = [&](const char* name) { return fs::exists(path() / name); };
  return holds(last_name) || std::any_of(other_names.begin(), other_names.end(), holds);
}

void RunFolder::remove_run() {
  close_metrics();
  for (const char* name : other_names) remove_file(path() / name);
  remove_file(path() / last_name);
}

void RunFolder::start_run(const Writer& write_last) {
  write_last(path() / next_last_name);
  for (const char* name : other_names) remove_file(path() / name);
  rename_file(path() / next_last_name, path() / last_name);
  replace_metrics({});
}

void RunFolder::rehearse(const Writer& write_last) {
  write_last(path() / next_last_name);
  remove_file(path() / next_last_name);
}

void RunFolder::save(Which which, const Writer& write) {
  // After a power cut, the metrics then reach as far as the checkpoint.
  if (metrics_ >= 0 && fsync(metrics_) != 0 && errno != EINVAL) fail("write", path() / metrics_name);
  if (which == Which::best && !best_is_ahead_ && fs::exists(path() / best_name)) {
    remove_file(path() / earlier_best_name);
    std::error_code no_links;
    fs::create_hard_link(path() / best_name, path() / earlier_best_name, no_links);
    if (no_links) fs::copy_file(path() / best_name, path() / earlier_best_name);
  }
  const fs::path before = path();
  try {
    write(checkpoint_path(before, which));
  } catch (const Error&) {
    if (path() == before) throw;
    write(checkpoint_path(path(), which));
  }
  best_is_ahead_ = which == Which::best;
  if (!best_is_ahead_) remove_file(path() / earlier_best_name);
}

void RunFolder::rewind_best() {
  if (!fs::exists(path() / earlier_best_name)) return remove_file(path() / best_name);
  rename_file(path() / earlier_best_name, path() / best_name);
}

void RunFolder::replace_metrics(const std::vector<Metric>& metrics) {
  close_metrics();
  const fs::path file = path() / metrics_name;
  std::string lines;
  for (const Metric& metric : metrics) lines += to_json_line(metric);
  AtomicFile rewritten(file);
  rewritten.write(lines);
  rewritten.commit();
  metrics_ = open(file.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (metrics_ < 0) fail("write", file);
}

void RunFolder::append(const Metric& metric) {
  const std::string line = to_json_line(metric);
  for (std::string_view left = line; !left.empty();) {
    const ssize_t written = write(metrics_, left.data(), left.size());
    if (written < 0 && errno != EINTR) fail("write", path_ / metrics_name);
    if (written > 0) left.remove_prefix(written);
  }
}

void RunFolder::close_metrics() {
  if (metrics_ >= 0) close(metrics_);
  metrics_ = -1;
}

}  // namespace flashgrad::gpt::detail
