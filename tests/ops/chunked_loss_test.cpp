// linear_cross_entropy against the two ops that it joins. The op table has its values in PyTorch.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(ChunkedLoss);

TEST_P(ChunkedLoss, MatchesItsTwinInEveryDtype) {
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
      const Tensor x = randn({2, 11, 8}, on(dtype == float64 ? float64 : float32, true));
      const Tensor weight = randn({24, 8}, on(x.dtype(), true));
      const Tensor targets = randint(0, 20, {2, 11}, {.device = device()});
      const CrossEntropyOptions options{.ignore_index = 3, .reduction = reduction, .classes = 20};
      const Autocast autocast(dtype);
      const Tensor whole = cross_entropy(linear(x, weight), targets, options);
      const Tensor chunked = linear_cross_entropy(x, weight, targets, options, 5);
      const double tolerance = dtype == float64 ? 1e-12 : dtype == float32 ? 1e-5 : 0x1p-8;
      EXPECT_LE(relative_error(chunked, whole), tolerance) << name(dtype);
      const Tensor incoming = full(whole.shape(), 0.5, like(whole));
      const Tensors expected = grad({whole}, {x, weight}, {.grad_outputs = {incoming}});
      const Tensors actual = grad({chunked}, {x, weight}, {.grad_outputs = {incoming}});
      for (int i = 0; i < 2; ++i) EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << name(dtype);
    }
  }
}

TEST(ChunkedLossMemory, IsASmallShareOfTheLogits) {
  const Tensor x = randn({4096, 8}, {.requires_grad = true});
  const Tensor weight = randn({512, 8}, {.requires_grad = true});
  const Tensor targets = randint(0, 512, {4096});
  const int64_t before = memory_stats(cpu).used_bytes;
  reset_peak_memory(cpu);
  backward(linear_cross_entropy(x, weight, targets));
  EXPECT_LT(memory_stats(cpu).peak_bytes - before, 4096 * 512 * 4 / 8);
}

}  // namespace
}  // namespace flashgrad::test
