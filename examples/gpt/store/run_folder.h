#pragma once

#include <functional>

#include "../checkpoint.h"
#include "files.h"
#include "metrics.h"

namespace flashgrad::gpt::detail {

/// The folder that a run writes to. While this object lives, no other can be made for the same folder. Whenever the
/// process dies, the files there are of one run.
class RunFolder {
 public:
  using Writer = std::function<void(const std::filesystem::path& folder)>;

  /// Creates the folder if need be, and completes a `start_run` that was killed.
  explicit RunFolder(std::filesystem::path path);
  /// Also removes the folder, if it created it and nothing was written.
  ~RunFolder();

  /// Follows the folder if it is renamed, and throws if it has been removed.
  const std::filesystem::path& path();
  /// Gives `writer` a path under /proc that leads to this very folder, whatever takes its name meanwhile. What `writer`
  /// throws becomes an Error with the folder's usual name.
  void write(const Writer& writer);

  bool holds_run();
  /// Removes the run's files and no others.
  void remove_run();
  /// `writer` gets an empty folder for the first files of a run. The earlier run stays until all of them are whole.
  void start_run(const Writer& writer, const std::vector<Metric>& metrics);
  /// Makes the newest whole checkpoint the last one, sets aside the other if it is damaged, and tells of what it does.
  void prepare_resumption(const std::function<void(const std::string&)>& tell);

  void append(const Metric& metric);
  /// Sees to it that the disk holds just these, even if another program has changed the file.
  void flush_metrics(const std::vector<Metric>& metrics);

 private:
  void move_in_new_run();
  void open_metrics();

  std::filesystem::path path_;
  bool created_ = false;
  FileDescriptor folder_;
  FileDescriptor lock_;
  FileDescriptor metrics_;
  int64_t metrics_bytes_ = 0;  ///< that the open file should have
};

/// The last checkpoint, or else the best, of the run that a `RunFolder` would find there.
std::optional<std::filesystem::path> any_checkpoint(const std::filesystem::path& folder);
/// That of the first of those that can be read.
std::optional<CheckpointInfo> read_run_info(const std::filesystem::path& folder);

}  // namespace flashgrad::gpt::detail
