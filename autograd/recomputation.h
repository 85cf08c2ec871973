#pragma once

#include "../tensor/generator.h"
#include "../tensor/impl.h"
#include "function.h"

namespace flashgrad::detail {

/// One call of `checkpoint`. Its first run builds the graph but keeps none of the saved tensors; a second run, when
/// backward first asks for one, supplies them in the same order.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(std::function<Tensors(const Tensors&)> function, Tensors inputs);

  /// The one whose function is running on this thread, or null.
  static std::shared_ptr<Recomputation>& active();

  Tensors run();
  /// Takes over a tensor that an op saves, and returns its position.
  int take(const Tensor& x);
  Tensor give(int position, const std::string& op);
  Live<RandomKey> key(const std::function<Live<RandomKey>()>& draw);

 private:
  std::function<Tensors(const Tensors&)> function_;
  Tensors inputs_;
  std::vector<uint64_t> input_versions_;
  DType autocast_ = modes().autocast;

  bool first_run_ = true;
  std::vector<Shape> shapes_;
  Tensors tensors_;
  std::vector<Live<RandomKey>> keys_;
  size_t next_key_ = 0;
};

}  // namespace flashgrad::detail
