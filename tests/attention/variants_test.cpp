// What the GPU kernels add to a variant: skipping tiles, and summing the gradients of captured tensors.
#include <cmath>

#include "targets.h"

namespace flashgrad::test {
namespace {

using GpuVariant = TargetTest;

std::vector<Target> one_target_for_each_gpu_kernel() {
  std::vector<Target> chosen = targets();
  std::erase_if(chosen, [](const Target& target) {
    return target.device == cpu || (target.kernel == AttentionKernel::simple && target.dtype != float64);
  });
  return chosen;
}
INSTANTIATE_TEST_SUITE_P(, GpuVariant, testing::ValuesIn(one_target_for_each_gpu_kernel()),
                         testing::PrintToStringParamName());

// A masked weight is 0, but 0 times NaN is NaN. So only a kernel that skips a tile can ignore the NaN in it.
TEST_P(GpuVariant, SkipsTheTilesThatAMaskEmpties) {
  constexpr int64_t keys = 4400;  // more than 32 tiles, which a warp looks over at once
  const Tensors exact = {exact_randn({2, 1, 20, 64}), exact_randn({2, 1, keys, 64}), exact_randn({2, 1, keys, 64})};
  // Ids that interleave, so that interval arithmetic cannot decide a tile.
  const Tensor ids = arange(keys) % 2 * 2 + zeros({2, 1}, {int64});
  fill_(slice(select(ids, 0, 0), 0, 4300, 4400), 1);
  fill_(slice(select(ids, 0, 1), 0, 0, 128), 1);
  const Tensor device_ids = to(ids, target().device);

  Tensors qkv;
  for (const Tensor& x : exact) qkv.push_back(target().leaf(clone(x)));
  for (int i = 1; i < 3; ++i) fill_(slice(detach(qkv[i]), 2, 128, 4224), NAN);
  const Tensor out = attention(
      qkv[0], qkv[1], qkv[2],
      {.mask = [&](const Position& p) { return at(device_ids, p.batch, p.key) == 1; }, .kernel = target().kernel});
  const Tensors grads = grad({sum(out)}, qkv);

  for (const Tensor& x : exact) x.set_requires_grad();
  const Tensor bias = masked_fill(zeros({2, 1, 1, keys}, {float64}), reshape(ids != 1, {2, 1, 1, keys}), -INFINITY);
  const Tensor expected = composed_attention(exact[0], exact[1], exact[2], {.bias = bias}).output;
  const Tensors expected_grads = grad({sum(expected)}, exact);
  EXPECT_LT(relative_error(out, expected), tolerance());
  for (int i = 0; i < 3; ++i) EXPECT_LT(relative_error(grads[i], expected_grads[i]), tolerance()) << i;
}

// Hopper reads such a mask as bits. There are full, empty and ragged cells, and the causal rule cuts a full one.
TEST(MaskBits, HoldTheMaskAndTheCausalRule_cuda) {
  const Target hopper = {"", cuda, AttentionKernel::hopper, bfloat16};
  if (const std::string obstacle = hopper.obstacle(); !obstacle.empty()) GTEST_SKIP() << obstacle;
  constexpr int64_t length = 270;
  const Tensor ids = to(unsqueeze(arange(length), 0) >= reshape(tensor({200, 30}), {2, 1}), int64);
  const Tensors exact = {exact_randn({2, 2, length, 64}), exact_randn({2, 2, length, 64}),
                         exact_randn({2, 2, length, 64})};
  const Tensors qkv = hopper.place(exact);
  const Tensor out = attention(
      qkv[0], qkv[1], qkv[2], {.variant = variants::documents(to(ids, cuda)), .causal = true, .kernel = hopper.kernel});
  const Tensors grads = grad({sum(square(out))}, qkv);

  for (const Tensor& x : exact) x.set_requires_grad();
  const Tensor apart = unsqueeze(unsqueeze(ids, 2) != unsqueeze(ids, 1), 1);
  const Tensor bias = masked_fill(zeros(apart.shape(), {float64}), apart, -INFINITY);
  const Tensor expected = composed_attention(exact[0], exact[1], exact[2], {.causal = true, .bias = bias}).output;
  const Tensors expected_grads = grad({sum(square(expected))}, exact);
  EXPECT_LT(relative_error(out, expected), 1e-2);
  for (int i = 0; i < 3; ++i) EXPECT_LT(relative_error(grads[i], expected_grads[i]), 1e-2) << i;
}

// One read for each way of summing: over a head, a row, a column and a diagonal, and not at all.
TEST_P(GpuVariant, SumsCapturedGradientsInBothModes) {
  constexpr int64_t length = 150;
  const Shape shape = {2, 2, length, 64};
  const Tensors exact = {
      exact_randn(shape),           exact_randn(shape),    exact_randn(shape),           exact_randn({2}),
      exact_randn({2, length}) / 4, exact_randn({length}), exact_randn({length, length})};
  const Tensor dout = exact_randn(shape);
  Tensors x;
  for (const Tensor& values : exact) {
    const DType dtype = values.dim() == 4 || target().dtype == float64 ? target().dtype : float32;
    x.push_back(detach(to(to(values, dtype), target().device)).set_requires_grad());
    values.set_requires_grad();
  }
  const auto score = [&](const Expr& s, const Position& p) {
    return s + at(x[3], p.head) * (p.query - p.key) / 64 + at(x[4], p.head, p.query) * at(x[4], p.head, p.key) +
           at(x[5], p.query - p.key) + at(x[6], p.query, p.key);
  };
  const auto run = [&] {
    const Tensor out = attention(x[0], x[1], x[2], {.score = score, .causal = true, .kernel = target().kernel});
    return grad({out}, x, {.grad_outputs = {detach(target().leaf(dout))}});
  };

  const Tensor distance = clamp(unsqueeze(arange(length), 1) - arange(length), 0);
  const Tensor bias = reshape(exact[3], {2, 1, 1}) * distance / 64 + unsqueeze(exact[4], 2) * unsqueeze(exact[4], 1) +
                      reshape(index_select(exact[5], 0, flatten(distance)), {length, length}) + exact[6];
  const Tensor composed = composed_attention(exact[0], exact[1], exact[2], {.causal = true, .bias = bias}).output;
  const Tensors expected = grad({composed}, exact, {.grad_outputs = {dout}});

  const Tensors unordered = run();
  set_deterministic(true);
  const Tensors first = run();
  const Tensors second = run();
  for (size_t i = 0; i < x.size(); ++i) {
    EXPECT_LT(relative_error(unordered[i], expected[i]), tolerance()) << i;
    EXPECT_LT(relative_error(first[i], expected[i]), tolerance()) << i;
    EXPECT_TRUE(same(second[i], first[i])) << i;
  }
}

}  // namespace
}  // namespace flashgrad::test
