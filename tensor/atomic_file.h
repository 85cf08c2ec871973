#pragma once

#include <filesystem>
#include <string_view>

namespace flashgrad {

/// Replaces a file atomically: it writes a temporary file beside `path`, and `commit` renames that to `path`. Until
/// then, and after any failure, `path` is untouched. A second writer to the same path throws.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Flushes the file and its folder to the disk.
  void commit();

 private:
  void discard();
  [[noreturn]] void abandon(int error);

  std::filesystem::path path_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
};

}  // namespace flashgrad
