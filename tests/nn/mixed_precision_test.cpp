// Modules and ops whose values leave the range, or need more than the digits, of 16 bits.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(MixedPrecision);

TEST_P(MixedPrecision, ASumOfSquaresPassesTheEndOfFloat16) {
  manual_seed(0);
  nn::Linear layer(256, 256);
  layer.to(device());
  const Tensor x = randn({1024, 256}, on());
  const Autocast autocast(float16);
  const Tensor y = layer(x), total = sum(y * y);
  EXPECT_EQ(std::pair(y.dtype(), total.dtype()), std::pair(float16, float32));
  EXPECT_NEAR(total.item(), 87627, 2);
  EXPECT_LT(relative_error(grad({total}, {layer.bias})[0], 2 * sum(y, 0)), 1e-3);
}

TEST_P(MixedPrecision, SumsAreWideUnderAutocastAlone) {
  for (const DType dtype : {bfloat16, float16}) {
    const Tensor x = full({301}, 256, on(dtype)), spread = to(tensor({-49152.0, 49152.0}), dtype);
    EXPECT_EQ(sum(x).dtype(), dtype);
    const Autocast autocast(dtype);
    EXPECT_EQ(sum(x).item(), 77056);
    EXPECT_TRUE(same(cumsum(x, 0), 256.0 * arange(1, 302)));
    EXPECT_EQ(var(spread).item(), 2.0 * 49152 * 49152);
    EXPECT_FLOAT_EQ(stddev(spread).item(), 49152 * std::sqrt(2));
    EXPECT_FLOAT_EQ(norm(spread).item(), 49152 * std::sqrt(2));
  }
}

TEST_P(MixedPrecision, PowersHaveTheRangeOfFloat32UnderAutocast) {
  const std::function<Tensor(const Tensor&)> ops[] = {
      [](const Tensor& x) { return exp(x); },         [](const Tensor& x) { return expm1(x); },
      [](const Tensor& x) { return square(16 * x); }, [](const Tensor& x) { return pow(x, 5); },
      [](const Tensor& x) { return pow(2, x); },      [](const Tensor& x) { return reciprocal(x * 0x1p-22); },
      [](const Tensor& x) { return log(softmax(x)); }};
  const Tensor x = to(tensor({1.0F, 32.0F}), device());
  for (const auto& op : ops) {
    const Tensor exact = op(x);
    const Autocast autocast(float16);
    EXPECT_TRUE(same(op(to(x, float16)), exact));
  }
}

TEST_P(MixedPrecision, BatchNormPassesOverAChannelThatHasOverflowed) {
  nn::BatchNorm layer(2);
  layer.to(device());
  layer(to(to(tensor({1e5F, 1.0F, 0.0F, 3.0F}, {2, 2}), float16), device()));
  EXPECT_TRUE(close(layer.running_mean, tensor({0.0, 0.2}), 1e-6));
  EXPECT_TRUE(close(layer.running_var, tensor({1.0, 1.1}), 1e-6));
  layer.eval();
  EXPECT_TRUE(all(isfinite(layer(ones({2, 2}, on(float16))))).item<bool>());
}

TEST_P(MixedPrecision, LoraGivesTheDtypeOfItsBase) {
  for (const DType dtype : {bfloat16, float16}) {
    nn::Linear base(8, 8);
    base.to(device());
    base.to(dtype);
    const nn::LoraLinear layer(std::move(base), 2);
    fill_(detach(layer.lora_b), 0.5);
    const Tensor x = randn({3, 8}, on(dtype)), y = layer(x);
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_LT(relative_error(y, linear(to(x, float32), layer.merged_weight(), to(layer.bias, float32))), 1e-2);
    backward(sum(y));
    EXPECT_EQ(layer.lora_a.grad().dtype(), float32);
  }
}

}  // namespace
}  // namespace flashgrad::test
