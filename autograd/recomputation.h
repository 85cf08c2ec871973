#pragma once

#include "../tensor/change_detection.h"
#include "../tensor/generator.h"
#include "function.h"

namespace flashgrad::detail {

/// One call of `checkpoint`. The first run builds the graph but keeps none of the saved tensors. When backward first
/// needs one, a second run recomputes them in the same order, and throws if they differ from the first run's.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(std::function<Tensors(const Tensors&)> function, Tensors inputs);

  /// The one whose function is running on this thread, or null.
  static std::shared_ptr<Recomputation>& active();

  Tensors run();
  bool is_first_run() const { return first_run_; }
  /// Registers a tensor that an op saves, and returns its position. For a tensor that was created outside the function
  /// it returns nothing, and the op saves it as usual.
  std::optional<int> take(const Tensor& x);
  Tensor give(int position, const std::string& op);
  Live<RandomKey> key(const std::function<Live<RandomKey>()>& draw);

 private:
  struct Entry {
    Shape shape;
    bool from_outside = false;
    std::optional<uint64_t> digest;  ///< of the first run's values, on the CPU
    Tensor tensor;                   ///< from the latest run, until backward takes it
    VersionStamp stamp;
  };

  std::function<Tensors(const Tensors&)> function_;
  Tensors inputs_;
  std::vector<VersionStamp> input_stamps_;
  DType autocast_ = modes().autocast;
  bool fuses_ = fusion::is_on();

  bool first_run_ = true;
  ReadLog first_reads_;
  bool saves_on_gpu_ = false;
  std::vector<Entry> entries_;
  size_t next_entry_ = 0;
  std::vector<Live<RandomKey>> keys_;
  size_t next_key_ = 0;
};

}  // namespace flashgrad::detail
