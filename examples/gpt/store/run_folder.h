#pragma once

#include <functional>

#include "../checkpoint.h"
#include "files.h"
#include "metrics.h"

namespace flashgrad::gpt::detail {

/// The folder that a run writes to, locked while this object lives. Writes go through its open descriptor and never its
/// name, so they cannot land in another folder that takes that name. However the process dies, the files there all
/// belong to one run.
class RunFolder {
 public:
  using Writer = std::function<void(const std::filesystem::path& folder)>;

  /// Creates the folder if need be, and completes a `start_run` that was killed.
  explicit RunFolder(std::filesystem::path path);
  /// Also removes the folder, if it created it and nothing was written.
  ~RunFolder();

  /// Follows the folder if it is renamed, and throws if it has been removed.
  const std::filesystem::path& path();
  /// Gives `writer` a path under /proc that leads to the open folder, even if it is renamed. What `writer` throws
  /// becomes an Error with the folder's usual name.
  void write(const Writer& writer);

  bool holds_run();
  /// Removes the run's files and no others.
  void remove_run();
  /// `writer` gets an empty hidden folder for a new run's first files. One rename then commits them, and until then the
  /// earlier run is untouched.
  void start_run(const Writer& writer, const std::vector<Metric>& metrics);
  /// Makes the newest undamaged checkpoint the last one, renames the other if it is damaged, and reports both to
  /// `tell`.
  void prepare_resumption(const std::function<void(const std::string&)>& tell);

  void append(const Metric& metric);
  /// Makes the file on disk hold exactly these metrics, even if another program has changed it.
  void flush_metrics(const std::vector<Metric>& metrics);

 private:
  void move_in_new_run();
  void open_metrics();

  std::filesystem::path path_;
  bool created_ = false;
  FileDescriptor folder_;
  FileDescriptor lock_;
  FileDescriptor metrics_;
  int64_t metrics_bytes_ = 0;  ///< the size that the open file should have
};

/// The last checkpoint, or else the best, of the run in `folder`, including one whose commit was interrupted.
std::optional<std::filesystem::path> any_checkpoint(const std::filesystem::path& folder);
/// The metadata of the first readable checkpoint, in that order.
std::optional<CheckpointInfo> read_run_info(const std::filesystem::path& folder);

}  // namespace flashgrad::gpt::detail
