#pragma once

#include "metrics.h"

namespace flashgrad::gpt::detail {

/// The folder that a run writes to. While this object lives, no other can be made for the same folder.
class RunFolder {
 public:
  /// Creates the folder if need be.
  explicit RunFolder(std::filesystem::path path);
  /// Also removes the folder, if it created it and nothing was written.
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  bool holds_run() const;
  /// Removes the run's files and no others.
  void remove_run();
  /// The same but for the last checkpoint, which stays whole until a new one takes its place.
  void make_way();

  /// Drops the lines of the steps after `step`, which are about to be taken again, and returns the rest.
  std::vector<Metric> rewind_metrics(int64_t step);
  void append(const Metric& metric);
  /// Call it before a checkpoint is written, so that after a power cut the metrics reach as far as the checkpoint.
  void flush_metrics();

 private:
  void close_metrics();

  std::filesystem::path path_;
  bool created_ = false;
  int lock_ = -1;
  int metrics_ = -1;
};

}  // namespace flashgrad::gpt::detail
