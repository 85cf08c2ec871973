// Which ops share a kernel, and what the profiler says of it.
#include <flashgrad/kernels/profiler.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

std::vector<ProfileEntry> kernels_of(const std::function<void()>& work) {
  const Profiler profiler;
  {
    const Fusion fusion;
    work();
  }
  return profiler.entries();
}

int64_t launches_of(const std::function<void()>& work) {
  int64_t launches = 0;
  for (const ProfileEntry& entry : kernels_of(work)) launches += entry.calls;
  return launches;
}

Tensor rms(const Tensor& x) { return x * rsqrt(mean(x * x, -1, true) + 1e-6); }

FG_DEVICE_SUITE(FusedKernels);

TEST_P(FusedKernels, AreShownWithTheirOpsAndTrueBytes) {
  const Tensor x = randn({8, 64}, on(bfloat16)), gain = randn({64}, on(bfloat16));
  Tensor y;
  const auto kernels = kernels_of([&] { y = dropout(silu(x) * gain, 0.5); });
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_EQ(kernels[0].name, "fused(silu, mul, dropout) bfloat16");
  EXPECT_EQ(kernels[0].bytes, 2 * (2 * 8 * 64 + 64));
}

TEST_P(FusedKernels, ALoneOpTakesItsBuiltInKernelAndADeadOneNone) {
  const Tensor x = randn({8, 64}, on());
  Tensor y;
  const auto kernels = kernels_of([&] {
    y = tanh(x);
    exp(x * 2);
  });
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_EQ(kernels[0].name, "tanh float32");
}

TEST_P(FusedKernels, AHandWrittenNormIsOneKernelEachWay) {
  // The second is wider than one warp covers, and ends in a partial pack.
  for (const int64_t width : {64, 1030}) {
    const Tensor x = randn({2, 3, width}, on(float32, true)), upstream = randn(x.shape(), on());
    Tensor y;
    EXPECT_EQ(launches_of([&] { y = rms(x); }), 1);
    EXPECT_EQ(launches_of([&] { backward(y, {.grad_outputs = {upstream}}); }), 1);
    EXPECT_TRUE(same_bits(y, rms(x)));
    EXPECT_TRUE(same_bits(x.grad(), grad({rms(x)}, {x}, {.grad_outputs = {upstream}})[0]));
  }
}

TEST_P(FusedKernels, ViewsAndCatPassThrough) {
  const Tensor x = randn({2, 6, 32}, on()), angles = randn({6, 32}, on());
  const auto expect_launches = [](int64_t most, const std::function<Tensor()>& function) {
    Tensor fused;
    manual_seed(1);
    EXPECT_LE(launches_of([&] { fused = function(); }), most);
    manual_seed(1);
    EXPECT_TRUE(same_bits(fused, function()));
  };
  expect_launches(1, [&] { return contiguous(transpose(dropout(x + 1, 0.5), 0, 1)) * 2; });
  expect_launches(1, [&] {
    const Tensors gates = chunk(x + angles, 4, -1);
    return sigmoid(gates[0]) * tanh(gates[1]) + gates[2] * gates[3];
  });
  expect_launches(1, [&] {
    const Tensors halves = chunk(x, 2, -1);
    return x * angles + cat({-halves[1], halves[0]}, -1) * angles;
  });
  // The cosines are written first, and not computed again for each of the batch.
  Tensor rotated;
  EXPECT_EQ(launches_of([&] { rotated = x * cos(angles); }), 2);
}

TEST_P(FusedKernels, ACheapSavedValueIsNeverWritten) {
  const Tensor gate = randn({8, 64}, on(float32, true)), up = randn({8, 64}, on(float32, true));
  double bytes = 0;
  for (const ProfileEntry& kernel : kernels_of([&] { backward(sum(rms_norm(silu(gate) * up))); })) {
    if (kernel.name.find("silu") != std::string::npos) bytes += kernel.bytes;
  }
  // Forward reads two and writes one; backward reads three and writes two.
  EXPECT_EQ(bytes, 8 * 4 * 8 * 64);
}

TEST(FusedKernelsOn_cuda, AreNotCompiledAgainForANewBatchSizeOrLength) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor gain = ones({32}, {float32, cuda, true});
  const auto step = [&](int64_t batch, int64_t length) {
    const Tensor x = randn({batch, length, 32}, {float32, cuda, true});
    const Fusion fusion;
    const Tensor scores = matmul(rms(x) * gain, transpose(x));
    backward(sum(matmul(softmax(scores * 0.2), stack(unbind(x, 1), 1))));
    gain.set_grad({});
  };
  step(2, 16);
  const CompiledKernels compiled;
  for (const auto& [batch, length] : {std::pair(3, 16), {2, 21}, {32, 32}, {5, 300}}) step(batch, length);
  EXPECT_EQ(compiled.sources(), std::vector<std::string>{});
}

}  // namespace
}  // namespace flashgrad::test
