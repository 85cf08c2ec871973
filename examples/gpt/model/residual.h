#pragma once

#include <flashgrad/nn/layers.h>

namespace flashgrad::gpt::detail {

/// The residual stream. An addition waits for the norm that must follow it, so that dropout, the sum and the norm are
/// one fused kernel, also between blocks.
class Residual {
 public:
  /// From the stream alone, or from what `tensors` gave.
  Residual(const Tensors& tensors, double dropout)
      : sum_(tensors.at(0)), branch_(tensors.size() > 1 ? tensors[1] : Tensor()), dropout_(dropout) {}

  void operator+=(Tensor branch) { branch_ = std::move(branch); }

  Tensor normalized(const nn::Norm& norm) {
    if (!branch_.defined()) return norm(sum_);
    const AddNormResult result = norm.add_and_normalize(sum_, std::exchange(branch_, {}), dropout_);
    sum_ = result.sum;
    return result.normalized;
  }

  Tensors tensors() const { return branch_.defined() ? Tensors{sum_, branch_} : Tensors{sum_}; }

 private:
  Tensor sum_;
  Tensor branch_;
  double dropout_;
};

}  // namespace flashgrad::gpt::detail
