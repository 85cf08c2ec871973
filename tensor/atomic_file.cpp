#include "atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "../kernels/check.h"

namespace flashgrad {

namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int error) {
  detail::fail("cannot write {}: {}", path.string(), std::generic_category().message(error));
}

/// Locks the open file, and checks that its last writer has not moved it away meanwhile. The kernel drops the lock of a
/// killed process. On a file system without locks, writing goes ahead.
bool claim(int descriptor, const std::filesystem::path& path) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

/// Makes a rename durable. Returns errno, or 0.
int flush_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return errno == EACCES ? 0 : errno;
  // Some network file systems cannot flush a folder, and say so with EINVAL.
  const int error = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
  close(descriptor);
  return error;
}

}  // namespace

// The partial file's name is fixed, so the next writer reuses what a killed one left behind.
AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)), partial_(path_.parent_path() / ("." + path_.filename().string() + ".partial")) {
  std::error_code ignored;
  const auto status = std::filesystem::status(path_, ignored);
  detail::check(path_.has_filename() && (!exists(status) || is_regular_file(status)),
                "cannot write {}: it is not a regular file", path_.string());

  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to_write(path_, errno);
  if (!claim(descriptor_, partial_)) {
    close(descriptor_);
    detail::fail("cannot write {}: another writer is replacing it", path_.string());
  }
  if (ftruncate(descriptor_, 0) != 0) abandon(errno);
  // A file that its owner has made private stays so.
  if (exists(status))
    std::filesystem::permissions(partial_, status.permissions() | std::filesystem::perms::owner_write, ignored);
}

AtomicFile::~AtomicFile() { discard(); }

void AtomicFile::write(std::string_view bytes) {
  if (descriptor_ < 0) fail_to_write(path_, EBADF);
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) abandon(errno);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) abandon(errno);
  close(descriptor_);
  descriptor_ = -1;
  if (const int error = flush_folder(path_.parent_path())) fail_to_write(path_, error);
}

void AtomicFile::discard() {
  if (descriptor_ < 0) return;
  unlink(partial_.c_str());
  close(descriptor_);
  descriptor_ = -1;
}

void AtomicFile::abandon(int error) {
  discard();
  fail_to_write(path_, error);
}

}  // namespace flashgrad
