// linear_cross_entropy against the two ops that it joins. The op table has its values in PyTorch.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(ChunkedLoss);

TEST_P(ChunkedLoss, MatchesItsReferenceInEveryDtype) {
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

// The loss and both gradients, beside those of float64 on the CPU. bfloat16 holds the inputs exactly.
void expect_near_float64(Device device, const Tensor& x, const Tensor& weight, const Tensor& targets,
                         const CrossEntropyOptions& options, int64_t chunk) {
  const Tensor incoming = to(rand(options.reduction == Reduction::none ? targets.shape() : Shape{}) + 0.5, bfloat16);
  const auto results = [&](Device where, DType dtype, bool joined) {
    const Tensors inputs = {clone(to(to(x, dtype), where)).set_requires_grad(),
                            clone(to(to(weight, dtype), where)).set_requires_grad()};
    const Tensor loss = joined ? linear_cross_entropy(inputs[0], inputs[1], to(targets, where), options, chunk)
                               : cross_entropy(linear(inputs[0], inputs[1]), to(targets, where), options);
    Tensors all = grad({loss}, inputs, {.grad_outputs = {to(to(incoming, loss.dtype()), where)}});
    all.push_back(loss);
    return all;
  };
  const Tensors expected = results(cpu, float64, false);
  const Tensors composed = results(device, bfloat16, false);
  const Tensors actual = results(device, bfloat16, true);
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_LE(relative_error(actual[i], expected[i]), std::max(0x1p-8, 1.5 * relative_error(composed[i], expected[i])))
        << "result " << i;
  }
}

// Enough tiles for Hopper's own kernel, with the last ones ragged both ways.
struct ManyLogits {
  explicit ManyLogits(Device device)
      : rows(device == cuda && !emulated() ? 1100 : 140), width(device == cuda && !emulated() ? 8200 : 328) {}

  int64_t rows, width;
  Tensor x = randn({rows, 72}, {bfloat16});
  Tensor weight = randn({width, 72}, {bfloat16}) / 4;
  Tensor targets = where(rand({rows}) < 0.1, 3, randint(0, width - 5, {rows}));
  CrossEntropyOptions options{.ignore_index = 3, .classes = width - 5};
};

TEST_P(ChunkedLoss, IsAsExactAsItsReferenceOnManyLogits) {
  ManyLogits many(device());
  expect_near_float64(device(), many.x, many.weight, many.targets, many.options, many.rows);
  many.options.reduction = Reduction::none;
  expect_near_float64(device(), many.x, many.weight, many.targets, many.options, many.rows - 10);
}

TEST_P(ChunkedLoss, TakesRowsThatAreSureOfTheirTargets) {
  const ManyLogits many(device());
  const Tensor rows = embedding(many.targets, many.weight);
  // With the second, a target's probability is within a few of float32's last digits of 1.
  for (const double logit : {8.0, 22.0}) {
    const Tensor x = many.x / 8 + to(logit * rows / sum(square(rows), -1, true), bfloat16);
    expect_near_float64(device(), x, many.weight, many.targets, many.options, many.rows);
  }
}

TEST_P(ChunkedLoss, TakesALossWhoseExponentialOverflows) {
  const ManyLogits many(device());
  for (const double factor : {16.0, 0x1p20}) {
    const Tensor x = many.x * to(where(unsqueeze(arange(many.rows), 1) == many.rows - 2, factor, 1.0), bfloat16);
    expect_near_float64(device(), x, many.weight, many.targets, many.options, many.rows);
  }
}

TEST_P(ChunkedLoss, RefusesATargetBeyondTheClassesOfManyLogits) {
  const ManyLogits many(device());
  const Tensor targets = to(full({many.rows}, many.width - 2, {int64}), device());
  EXPECT_TRUE(throws(
      [&] {
        linear_cross_entropy(to(many.x, device()), to(many.weight, device()), targets, many.options, many.rows).item();
      },
      {"cross_entropy", "out of range"}));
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
