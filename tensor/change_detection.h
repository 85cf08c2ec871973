// Detects changes to the values that a forward pass saw, so that backward throws instead of giving a wrong gradient.
#pragma once

#include <map>
#include <optional>

#include "impl.h"

namespace flashgrad::detail {

/// A hash of a CPU tensor's values.
uint64_t digest_of(const Tensor& x);

/// Two stamps of a tensor are equal if it has not changed in between. A write through a span does not bump the version
/// counter, so for a tensor that has handed out a writable span, the stamp holds a hash too.
class VersionStamp {
 public:
  VersionStamp() = default;
  explicit VersionStamp(const Tensor& x);
  bool operator==(const VersionStamp&) const = default;

 private:
  uint64_t version_ = 0;
  std::optional<uint64_t> digest_;
};

/// Logs the outside tensors and numbers that a checkpointed function reads. On a GPU it replaces comparing hashes,
/// which would synchronise.
class ReadLog {
 public:
  /// The one that this thread writes to, or null.
  static ReadLog*& active();

  void note(const std::shared_ptr<Storage>& storage);
  void note(double number);
  /// Ends the first run.
  void close();
  /// Whether a later run of the same function read the same tensors, unchanged, and the same numbers.
  bool repeated_by(const ReadLog& later) const;
  bool predates(const Storage& storage) const { return storage.created_at < begin_; }

 private:
  struct Read {
    std::weak_ptr<Storage> storage;
    std::optional<uint64_t> version;  ///< empty for what the function itself writes, such as running statistics
  };

  uint64_t begin_ = Storage::now();
  uint64_t end_ = 0;
  std::map<uint64_t, Read> reads_;  ///< by `created_at`
  uint64_t numbers_ = 0;
};

/// Tracks the tensors that a backward function reads besides its saved ones, such as those that its lambda captures.
class BackwardWatch {
 public:
  /// The one that this thread reports to, or null.
  static BackwardWatch*& active();

  /// The op's forward ran between these two values of `Storage::now()`. `given` holds its saved tensors and its
  /// outputs' gradients, which need no check here.
  BackwardWatch(uint64_t forward_begin, uint64_t forward_end, std::array<const std::vector<Tensor>*, 2> given)
      : forward_begin_(forward_begin), forward_end_(forward_end), given_(given) {}

  void note(const Tensor& x);
  /// Called when this thread takes values out of the autograd graph, as by `detach`, NoGrad or a read on the host.
  static void note_left_graph() {
    if (active() != nullptr) active()->left_the_graph_ = true;
  }

  /// A tensor that was read, and that something else has changed since the forward. Undefined if there is none.
  Tensor changed_tensor() const;
  /// Whether the function may have used input-dependent values outside the graph, so that it cannot be differentiated.
  bool left_the_graph() const { return left_the_graph_; }

 private:
  uint64_t forward_begin_;
  uint64_t forward_end_;
  uint64_t backward_begin_ = Storage::now();
  std::array<const std::vector<Tensor>*, 2> given_;
  std::vector<Tensor> changed_;
  bool left_the_graph_ = false;
};

inline void note_number(double number) {
  if (ReadLog* log = ReadLog::active()) log->note(number);
}

}  // namespace flashgrad::detail
