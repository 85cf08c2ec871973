#pragma once

#include <functional>

#include "../checkpoint.h"
#include "../metrics.h"

namespace flashgrad::gpt::detail {

/// The folder that a run writes to. While this object lives, no other can be made for the same folder. Whenever the
/// process dies, the files there can be brought back to one history.
class RunFolder {
 public:
  using Writer = std::function<void(const std::filesystem::path& file)>;

  /// Creates the folder if need be.
  explicit RunFolder(std::filesystem::path path);
  /// Also removes the folder, if it created it and nothing was written.
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// Follows the folder if it is renamed, and makes it again if it is removed.
  const std::filesystem::path& path();

  bool holds_run();
  /// Removes the run's files and no others.
  void remove_run();
  /// Starts a history with this last checkpoint. The run that was there stays whole until that is written.
  void start_run(const Writer& write_last);
  /// Writes such a checkpoint and drops it, to learn whether that can be done.
  void rehearse(const Writer& write_last);

  /// The best checkpoint may run ahead of the last, so the one that it replaces is kept until the last catches up.
  void save(Which which, const Writer& write);
  /// Takes the best checkpoint back to what it was when the last was saved.
  void rewind_best();

  void replace_metrics(const std::vector<Metric>& metrics);
  void append(const Metric& metric);

 private:
  void take_lock();
  void release_lock();
  void close_metrics();

  std::filesystem::path path_;
  bool created_ = false;
  bool best_is_ahead_ = false;
  int folder_ = -1;
  int lock_ = -1;
  int metrics_ = -1;
};

}  // namespace flashgrad::gpt::detail
