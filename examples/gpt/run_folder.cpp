#include "run_folder.h"

#include <fcntl.h>
#include <flashgrad/kernels/error.h>
#include <flashgrad/tensor/atomic_file.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* last_name = "last.safetensors";
constexpr std::array other_names = {"report.html", "best.safetensors", metrics_name};

[[noreturn]] void fail(const std::string& action, const fs::path& path, int code = errno) {
  throw Error("cannot " + action + " " + path.string() + ": " + std::generic_category().message(code));
}

void remove_file(const fs::path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail("remove", path);
}

}  // namespace

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (error) fail("create the folder", path_, error.value());
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_ < 0) fail("open the folder", path_);
  // The system drops the lock however the process ends. A file system that has no locks is used without one.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    throw Error(path_.string() + " is in use: another process is training into it");
  }
}

RunFolder::~RunFolder() {
  close_metrics();
  if (created_) rmdir(path_.c_str());
  close(lock_);
}

bool RunFolder::holds_run() const {
  const auto holds = [&](const char* name) { return fs::exists(path_ / name); };
  return holds(last_name) || std::any_of(other_names.begin(), other_names.end(), holds);
}

void RunFolder::remove_run() {
  make_way();
  remove_file(path_ / last_name);
}

void RunFolder::make_way() {
  close_metrics();
  for (const char* name : other_names) remove_file(path_ / name);
}

std::vector<Metric> RunFolder::rewind_metrics(int64_t step) {
  close_metrics();
  const fs::path file = path_ / metrics_name;
  std::vector<Metric> kept;
  if (fs::exists(file)) {
    kept = read_metrics(path_);
    std::erase_if(kept, [&](const Metric& metric) { return metric.step > step; });
    std::string lines;
    for (const Metric& metric : kept) lines += to_json_line(metric);
    AtomicFile rewritten(file);
    rewritten.write(lines);
    rewritten.commit();
  }
  metrics_ = open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (metrics_ < 0) fail("write", file);
  return kept;
}

void RunFolder::append(const Metric& metric) {
  const std::string line = to_json_line(metric);
  for (std::string_view left = line; !left.empty();) {
    const ssize_t written = write(metrics_, left.data(), left.size());
    if (written < 0 && errno != EINTR) fail("write", path_ / metrics_name);
    if (written > 0) left.remove_prefix(written);
  }
}

void RunFolder::flush_metrics() {
  if (metrics_ >= 0 && fsync(metrics_) != 0 && errno != EINVAL) fail("write", path_ / metrics_name);
}

void RunFolder::close_metrics() {
  if (metrics_ >= 0) close(metrics_);
  metrics_ = -1;
}

}  // namespace flashgrad::gpt::detail
