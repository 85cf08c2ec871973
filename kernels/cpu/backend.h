#pragma once

#include "../backend.h"

namespace flashgrad::detail::cpu {

/// Each family of kernels is defined in a file of its own.
class CpuBackend final : public Backend {
 public:
  void map(const MapArgs& args) override;
  void reduce(const ReduceArgs& args) override;
  void scan(const ScanArgs& args) override;
  void sort(const SortArgs& args) override;
  void matmul(const MatmulArgs& args) override;
  void generate(const GenerateArgs& args) override;
  void gather(const IndexArgs& args) override;
  void scatter_add(const IndexArgs& args) override;
  void gather_rows(const RowsArgs& args) override;
  void scatter_add_rows(const RowsArgs& args) override;
  void dropout(const View& out, const View& in, const Dropout& dropout) override;
  void norm(const NormArgs& args) override;
  void norm_backward(const NormBackwardArgs& args) override;
  void cross_entropy(const CrossEntropyArgs& args) override;
  void rescale(const View& values, const View& factor) override;
  void rotary(const RotaryArgs& args) override;
  void sum_of_squares(const View& out, const std::vector<View>& tensors) override;
  void adamw(const AdamWArgs& args) override;
  AttentionKernel attention_kernel(const AttentionArgs& args) override;
  void attention(const AttentionArgs& args) override;
  void attention_backward(const AttentionBackwardArgs& args) override;
  void fused(const FusedArgs& args) override;
};

}  // namespace flashgrad::detail::cpu
