// Evidence that values are still those which a forward pass saw.
#pragma once

#include <map>
#include <optional>

#include "impl.h"

namespace flashgrad::detail {

/// A hash of a CPU tensor's values.
uint64_t digest_of(const Tensor& x);

/// A tensor's state at one moment. Writes through a span raise no version, so there it keeps a digest too.
class Witness {
 public:
  Witness() = default;
  explicit Witness(const Tensor& x);
  bool operator==(const Witness&) const = default;

 private:
  uint64_t version_ = 0;
  std::optional<uint64_t> digest_;
};

/// What a function took from outside itself. It stands in for digests on a GPU, where they would wait for the device.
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
  bool predates(const Storage& storage) const { return storage.birth < begin_; }

 private:
  struct Read {
    std::weak_ptr<Storage> storage;
    std::optional<uint64_t> version;  ///< empty for what the function itself writes, such as running statistics
  };

  uint64_t begin_ = Storage::births();
  uint64_t end_ = 0;
  std::map<uint64_t, Read> reads_;  ///< by birth
  uint64_t numbers_ = 0;
};

/// Watches a backward function for what it reads besides its saved tensors, such as those that its closure holds.
class BackwardWatch {
 public:
  /// The one that this thread reports to, or null.
  static BackwardWatch*& active();

  /// The op's forward ran between these two values of `Storage::births()`. `given` are its saved tensors and the
  /// gradients of its outputs, which are in order.
  BackwardWatch(uint64_t forward_begin, uint64_t forward_end, std::array<const std::vector<Tensor>*, 2> given)
      : forward_begin_(forward_begin), forward_end_(forward_end), given_(given) {}

  void note(const Tensor& x);
  /// Values leave the graph on this thread.
  static void note_cut() {
    if (active() != nullptr) active()->left_the_graph_ = true;
  }

  /// A tensor that was read, and that something else has changed since the forward. Undefined if there is none.
  Tensor changed_tensor() const;
  /// Whether it may have used values that depend on the inputs outside the graph, so that it cannot be differentiated.
  bool left_the_graph() const { return left_the_graph_; }

 private:
  uint64_t forward_begin_;
  uint64_t forward_end_;
  uint64_t backward_begin_ = Storage::births();
  std::array<const std::vector<Tensor>*, 2> given_;
  std::vector<Tensor> changed_;
  bool left_the_graph_ = false;
};

inline void note_number(double number) {
  if (ReadLog* log = ReadLog::active()) log->note(number);
}

}  // namespace flashgrad::detail
