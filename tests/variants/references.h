// Each variant beside its reference, which is composed of plain ops on the whole score matrix.
#pragma once

#include "target.h"

namespace flashgrad::test {

/// The positions of [batch, heads, queries, keys], as int64 CPU tensors that broadcast to it.
struct Grid {
  explicit Grid(const Shape& sizes);
  Tensor batch, head, query, key;
};

/// Minus infinity where `kept` is false.
Tensor masked(const Tensor& scores, const Tensor& kept);
/// Scaled dot products [batch, heads, queries, keys], with key heads repeated.
Tensor scaled_scores(const Tensor& q, const Tensor& k);
/// The softmax, with zeros for a row that is all masked.
Tensor weights_of(const Tensor& scores);
Tensor mix(const Tensor& weights, const Tensor& v);

struct Reference {
  std::string name;
  /// CPU tensors to capture, for [batch, heads, queries, keys]. The float64 ones are to get gradients.
  std::function<Tensors(const Shape&)> tensors;
  std::function<Variant(const Tensors&)> variant;
  std::function<Tensor(const Tensor& scores, const Grid&, const Tensors&)> scores;
  /// False for a second form of a variant, which is not worth the emulator's time to compile.
  bool emulate = true;
};
const std::vector<Reference>& references();
const Reference& reference_named(std::string_view name);

const std::vector<Target>& variant_targets();
inline std::ostream& operator<<(std::ostream& out, const Reference& reference) { return out << reference.name; }

/// q, k and v for [batch, heads, queries, keys], with one key head for every two query heads, and then `others`.
Tensors attention_inputs(const Shape& sizes, int64_t size, const Tensors& others = {});

using Function = std::function<Tensor(const Tensors&)>;
/// `fused` on the kernel agrees with `composed` in float64 on the CPU, in its result and in every gradient.
void expect_agreement(const Target& kernel, const Tensors& inputs, const Function& fused, const Function& composed);

}  // namespace flashgrad::test
