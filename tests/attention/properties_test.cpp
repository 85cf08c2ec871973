// What each attention kernel promises beyond matching the reference.
#include <cmath>

#include "targets.h"

namespace flashgrad::test {
namespace {

using Attention = TargetTest;
INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(targets()), testing::PrintToStringParamName());

/// The output, then the gradients of q, k, v and whatever else `inputs` holds.
Tensors both_ways(const Tensors& inputs, const Tensor& dout, const AttentionOptions& options) {
  const Tensor out = attention(inputs[0], inputs[1], inputs[2], options);
  Tensors results = grad({out}, inputs, {.grad_outputs = {detach(dout)}});
  results.insert(results.begin(), detach(out));
  return results;
}

bool finite(const Tensor& x) { return all(isfinite(x)).item<bool>(); }

TEST_P(Attention, GivesZerosForRowsWithNoKey) {
  const Tensors qkv = {random({1, 2, 200, 64}), random({1, 2, 30, 64}), random({1, 2, 30, 64})};
  const AttentionOptions options = {.causal = true, .kernel = target().kernel};
  const Tensor dout = detach(random({1, 2, 200, 64}));
  const Tensors whole = both_ways(qkv, dout, options);
  EXPECT_TRUE(same(narrow(whole[0], 2, 0, 170), zeros({1, 2, 170, 64})));
  EXPECT_TRUE(same(narrow(whole[1], 2, 0, 170), zeros({1, 2, 170, 64})));

  zero_(narrow(dout, 2, 170, 30));
  const Tensors from_empty_rows = both_ways(qkv, dout, options);
  for (int i = 1; i < 4; ++i) EXPECT_TRUE(same(from_empty_rows[i], zeros_like(qkv[i - 1]))) << i;
}

TEST_P(Attention, StaysFiniteWhenAllScoresAreVeryLow) {
  Tensors qkv = {exact_randn({1, 2, 70, 64}), exact_randn({1, 2, 70, 64}), exact_randn({1, 2, 70, 64})};
  fill_(select(qkv[0], 3, 0), 288);
  fill_(select(qkv[1], 3, 0), -288);  // 288 * 288 / 8 is about 10,000
  const Tensor expected = composed_attention(qkv[0], qkv[1], qkv[2], {.causal = true}).output;
  for (Tensor& x : qkv) x = target().leaf(x);
  const Tensors results = both_ways(qkv, random({1, 2, 70, 64}), {.causal = true, .kernel = target().kernel});
  EXPECT_LT(relative_error(results[0], expected), 1e-2);
  for (const Tensor& result : results) EXPECT_TRUE(finite(result));
}

// Every query's scores are raised by a step that changes with each 128 keys.
Tensors with_steps(const std::vector<double>& steps) {
  const int64_t keys = 128 * std::ssize(steps);
  Tensors qkv = {exact_randn({1, 1, 64, 64}), exact_randn({1, 1, keys, 64}), exact_randn({1, 1, keys, 64})};
  fill_(select(qkv[0], 3, 0), 8);
  copy_(select(qkv[1], 3, 0), repeat_interleave(tensor(steps), 128, 0));
  return qkv;
}

TEST_P(Attention, FollowsScoresThatRiseAlongTheKeys) {
  for (const std::vector<double>& steps : {std::vector<double>{0, 3, 5}, {0, 12, 11, 13}, {-100, 0, 1}}) {
    Tensors qkv = with_steps(steps);
    const AttentionResult expected = composed_attention(qkv[0], qkv[1], qkv[2], {});
    for (Tensor& x : qkv) x = target().leaf(x);
    const AttentionResult actual = attention_with_lse(qkv[0], qkv[1], qkv[2], {.kernel = target().kernel});
    EXPECT_LT(relative_error(actual.output, expected.output), tolerance()) << steps[1];
    EXPECT_LT(relative_error(actual.lse, expected.lse), 1e-5) << steps[1];
  }
}

TEST_P(Attention, KeepsARowsBitsWhateverTheOtherQueriesAre) {
  Tensors qkv = with_steps({0, 3, 2});
  for (Tensor& x : qkv) x = detach(target().leaf(x));
  const auto first_rows = [&] {
    return narrow(attention(qkv[0], qkv[1], qkv[2], {.kernel = target().kernel}), 2, 0, 5);
  };
  const Tensor before = first_rows();
  fill_(select(narrow(qkv[0], 2, 5, 59), 3, 0), 64);
  EXPECT_TRUE(same(first_rows(), before));
}

TEST_P(Attention, AlignsCausalMasksAtTheBottomRight) {
  // With equal scores and the identity for values, the output is the weights.
  const auto weights = [](int64_t queries, int64_t keys) {
    const Tensor v = reshape(narrow(eye(64, on_target()), 0, 0, keys), {1, 1, keys, 64});
    const Tensor q = zeros({1, 1, queries, 64}, on_target());
    return flatten(narrow(attention(q, v, v, {.causal = true, .kernel = target().kernel}), 3, 0, keys));
  };
  EXPECT_TRUE(close(weights(2, 5), tensor({.25, .25, .25, .25, 0., .2, .2, .2, .2, .2}), 1e-3));
  EXPECT_TRUE(close(weights(5, 2), tensor({0., 0., 0., 0., 0., 0., 1., 0., .5, .5}), 1e-3));
}

TEST_P(Attention, DropsItsShareWithTheMaskOfTheCpu) {
  const Shape shape = {2, 3, 150, 64};
  const Tensor kept = dropout_factors(target(), shape, 0.2, 5) != 0;
  EXPECT_TRUE(same(kept, dropout_factors(targets()[0], shape, 0.2, 5) != 0));
  const double deviation = std::sqrt(0.2 * 0.8 / static_cast<double>(shape.numel()));
  EXPECT_NEAR(mean(to(kept, float64)).item(), 0.8, 4 * deviation);
  EXPECT_FALSE(same(select(kept, 0, 0), select(kept, 0, 1)));
  EXPECT_FALSE(same(select(kept, 1, 0), select(kept, 1, 1)));
  EXPECT_FALSE(same(kept, dropout_factors(target(), shape, 0.2, 6) != 0));
}

TEST_P(Attention, TakesPackedInputsAndABroadcastGradient) {
  set_deterministic(true);
  const Tensor qkv = random({2, 70, 8, 64});
  const AttentionOptions options = {.causal = true, .kernel = target().kernel};
  const Tensor packed = attention(qkv, 4, options);
  const Tensors parts = split(transpose(qkv, 1, 2), {4, 2, 2}, 1);
  const Tensor apart = attention(contiguous(parts[0]), contiguous(parts[1]), contiguous(parts[2]), options);
  EXPECT_TRUE(same(packed, transpose(apart, 1, 2)));
  EXPECT_TRUE(same(grad({sum(packed)}, {qkv})[0], grad({apart}, {qkv}, {.grad_outputs = {ones_like(apart)}})[0]));
}

TEST_P(Attention, RepeatsItsBitsInDeterministicMode) {
  set_deterministic(true);
  const Tensors qkv = {random({1, 2, 140, 64}), random({1, 1, 900, 64}), random({1, 1, 900, 64})};
  const Tensor dout = random({1, 2, 140, 64});
  const auto run = [&] {
    return both_ways(qkv, dout, {.dropout = 0.1, .kernel = target().kernel, .generator = Generator(3)});
  };
  const Tensors first = run();
  const Tensors second = run();
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(same(second[i], first[i])) << i;
}

TEST_P(Attention, TakesMemoryLinearInLength) {
  const auto peak = [](int64_t length) {
    const int64_t before = memory_stats(target().device).used_bytes;
    reset_peak_memory(target().device);
    const Shape shape = {1, 1, length, 64};
    both_ways({random(shape), random(shape), random(shape)}, random(shape),
              {.causal = true, .kernel = target().kernel});
    return static_cast<double>(memory_stats(target().device).peak_bytes - before);
  };
  const bool gpu = target().device == cuda && !emulated();
  const int64_t length = gpu ? 4096 : 384;  // on Hopper, lengths up to 256 need no dq_sum
  const int growth = gpu ? 16 : 3;
  const double small = peak(length);
  EXPECT_GE(small, static_cast<double>(8 * length * 64 * element_size(target().dtype)));
  EXPECT_LE(peak(growth * length), 1.02 * growth * small);
}

// ---- Huge sizes. Each body also runs small, on every target, so that it is known to be right where no GPU is. ----

class AtScale : public TargetTest {
 protected:
  /// Compares the last of the batch, in the target's results, with composed attention.
  static void expect_last_is_right(const Tensors& qkv, const Tensor& dout) {
    const auto last = [](const Tensor& x) { return detach(to(to(slice(detach(x), 0, -1), cpu), float64)); };
    const Tensors results = both_ways(qkv, dout, {.causal = true, .kernel = target().kernel});
    Tensors exact;
    for (const Tensor& x : qkv) exact.push_back(last(x).set_requires_grad());
    const Tensor out = composed_attention(exact[0], exact[1], exact[2], {.causal = true}).output;
    const Tensors grads = grad({out}, exact, {.grad_outputs = {last(dout)}});
    EXPECT_LT(relative_error(last(results[0]), out), tolerance());
    for (int i = 0; i < 3; ++i) EXPECT_LT(relative_error(last(results[i + 1]), grads[i]), tolerance()) << i;
  }

  static void many_short_sequences(int64_t batch) {
    const Shape shape = {batch, 1, 4, 64};
    expect_last_is_right({random(shape), random(shape), random(shape)}, random(shape));
  }

  /// The second of the batch starts `offset` elements into its memory.
  static void far_offsets(int64_t offset) {
    constexpr int64_t elements = int64_t{4} * 70 * 64;
    const Tensor memory = empty({offset + elements}, on_target());
    const Tensor parts = unflatten(unfold(memory, 0, elements, offset), 1, {4, 70, 64});
    copy_(parts, randn(parts.shape(), on_target()));
    const auto part = [&](int i) { return detach(narrow(parts, 1, i, 1)).set_requires_grad(); };
    expect_last_is_right({part(0), part(1), part(2)}, part(3));
  }

  /// With equal scores, and ones for v and dout, both `out` and dv count the weights that were kept.
  static void dropout_over_many_scores(int64_t length) {
    const Shape shape = {1, 65, length, 64};
    const Tensors qkv = {zeros(shape, on_target()).set_requires_grad(), zeros(shape, on_target()).set_requires_grad(),
                         ones(shape, on_target()).set_requires_grad()};
    const Tensors results = both_ways(qkv, qkv[2], {.dropout = 0.25, .kernel = target().kernel});
    const Tensor by_row = to(select(results[0], 3, 0), float64);
    const Tensor by_key = to(select(results[3], 3, 0), float64);
    EXPECT_NEAR(mean(by_row).item(), 1, 1e-2);
    EXPECT_TRUE(close(mean(by_key, 2), mean(by_row, 2), tolerance() / 4));
    EXPECT_FALSE(same(select(by_row, 1, 0), select(by_row, 1, 64)));
  }
};

TEST_P(AtScale, TakesManyShortSequences) { many_short_sequences(20); }
TEST_P(AtScale, TakesDistantRows) { far_offsets(1 << 16); }
TEST_P(AtScale, DropsOverManyHeads) { dropout_over_many_scores(32); }
INSTANTIATE_TEST_SUITE_P(, AtScale, testing::ValuesIn(targets()), testing::PrintToStringParamName());

using Huge_gpu_only = AtScale;
TEST_P(Huge_gpu_only, TakesABatchOf65536) { many_short_sequences(65536); }
TEST_P(Huge_gpu_only, TakesOffsetsPast31Bits) { far_offsets((int64_t{1} << 31) + 64); }
TEST_P(Huge_gpu_only, DropsPast32BitsOfScores) { dropout_over_many_scores(8192); }  // head 64 starts at score 2^32

std::vector<Target> half_gpu_targets() {
  std::vector<Target> chosen = targets();
  std::erase_if(chosen, [](const Target& target) { return target.device == cpu || !detail::is_half(target.dtype); });
  return chosen;
}
INSTANTIATE_TEST_SUITE_P(, Huge_gpu_only, testing::ValuesIn(half_gpu_targets()), testing::PrintToStringParamName());

// ---- The choice of a kernel ----

FG_DEVICE_SUITE(KernelChoice);

TEST_P(KernelChoice, TakesTheFastestThatTheGpuRuns) {
  const int capability = device_info(device()).compute_capability;
  const AttentionKernel general = device() == cpu ? AttentionKernel::cpu : AttentionKernel::simple;
  const AttentionKernel for_wide_heads = capability >= 80 ? AttentionKernel::tensor_core : general;
  for (const int64_t size : {64, 128, 256}) {
    const AttentionKernel fast = capability == 90 && size <= 128 ? AttentionKernel::hopper : for_wide_heads;
    const AttentionKernel in_float16 = capability == 75 && size <= 128 ? AttentionKernel::turing : fast;
    for (const auto& [dtype, expected] :
         {std::pair(bfloat16, fast), {float16, in_float16}, {float32, general}, {float64, general}}) {
      const Tensor x = zeros({1, 1, 256, size}, on(dtype));
      EXPECT_STREQ(name(attention_kernel(x, x, x)), name(expected)) << name(dtype);
    }
  }
}

TEST_P(KernelChoice, RefusesAKernelThatCannotServe) {
  const auto force = [](AttentionKernel kernel, DType dtype) {
    return [=] {
      const Tensor x = zeros({1, 1, 4, 64}, on(dtype));
      attention(x, x, x, {.kernel = kernel});
    };
  };
  const AttentionKernel foreign = device() == cpu ? AttentionKernel::simple : AttentionKernel::cpu;
  EXPECT_TRUE(throws(force(foreign, float32), {"attention", name(foreign)}));
  if (device() == cpu) return;
  EXPECT_TRUE(throws(force(AttentionKernel::turing, bfloat16), {"turing", "takes float16", "bfloat16"}));
  if (device_info(cuda).compute_capability >= 80) {
    EXPECT_TRUE(throws(force(AttentionKernel::tensor_core, float32), {"tensor-core", "bfloat16", "float32"}));
  } else {
    EXPECT_TRUE(throws(force(AttentionKernel::tensor_core, bfloat16), {"tensor-core", "compute capability 8.0"}));
  }
  if (device_info(cuda).compute_capability != 90) {
    EXPECT_TRUE(throws(force(AttentionKernel::hopper, bfloat16), {"hopper", "compute capability 9.0"}));
  } else {
    const Tensor wide = zeros({1, 1, 4, 136}, on(bfloat16));
    EXPECT_TRUE(throws([&] { attention(wide, wide, wide, {.kernel = AttentionKernel::hopper}); }, {"128", "136"}));
  }
}

}  // namespace
}  // namespace flashgrad::test
