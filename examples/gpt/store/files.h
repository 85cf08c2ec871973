// Writing, locking and flushing files.
#pragma once

#include <flashgrad/kernels/error.h>
#include <flashgrad/tensor/atomic_file.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace flashgrad::gpt::detail {

/// Throws, as in "cannot write runs/book: No space left on device".
[[noreturn]] inline void fail_to(const char* action, const std::filesystem::path& path, int code = errno) {
  throw Error(std::string("cannot ") + action + " " + path.string() + ": " + std::generic_category().message(code));
}

/// Atomically.
inline void replace_file(const std::filesystem::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

/// Owns an open file or folder, or else is -1.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (number_ >= 0) close(number_);
  }
  operator int() const { return number_; }

  /// False if another process holds the lock, until it closes the file or dies. True on a file system without locks.
  bool try_lock() const { return flock(number_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }
  /// An error names `path`. Some network file systems cannot flush, and say so with EINVAL.
  void flush(const std::filesystem::path& path) const {
    if (fsync(number_) != 0 && errno != EINVAL) fail_to("write", path);
  }

 private:
  int number_;
};

}  // namespace flashgrad::gpt::detail
