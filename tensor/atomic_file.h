#pragma once

#include <filesystem>
#include <string_view>

namespace flashgrad {

/// Writes beside `path`, and takes its place only on `commit`. Until then, and after any failure, `path` is untouched.
/// A path has one writer at a time: a second one throws.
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
