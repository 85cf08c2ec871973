// What the op table leaves open about cumprod.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Cumprod);

TEST_P(Cumprod, MatchesPlainProductsOnLinesLongerThanAWarp) {
  manual_seed(0);
  const Tensor place = arange(70, on(int64));
  const Tensor is_zero = stack({place < 0, place == 40, place == 3 || place == 64});
  const Tensor x = masked_fill(rand({3, 70}, on(float64)) + 0.55, is_zero, 0).set_requires_grad();
  const Tensor weights = randn({3, 70}, on(float64));
  const auto orders = [&](const Tensor& products) {
    const Tensor first = grad({sum(products * weights)}, {x}, {.create_graph = true})[0];
    return stack({products, first, grad({sum(first * weights)}, {x})[0]});
  };
  Tensors columns = unbind(x, 1);
  for (size_t i = 1; i < columns.size(); ++i) columns[i] = columns[i - 1] * columns[i];
  EXPECT_TRUE(close(orders(cumprod(x, 1)), orders(stack(columns, 1)), 1e-12));
}

TEST_P(Cumprod, GivesNoGradientAfterAZeroThoughTheRestOverflows) {
  const Tensor x = tensor({0.0, 0.0, 1e30, 1e30, 1e30}, {5}, on(float32, true));
  EXPECT_EQ(grad({sum(cumprod(x, 0))}, {x})[0].to_vector(), std::vector({1.0F, 0.0F, 0.0F, 0.0F, 0.0F}));
}

TEST(CumprodOrders, HasAThirdDerivativeAtZeros) {
  const Tensor x = tensor({0.0, 1.5, 0.0, 0.0, -2.0}, {5}, {float64, cpu, true});
  const auto second_order = [](const Tensors& in) {
    const GradMode recording(true);
    Tensor result = cumprod(in[0], 0);
    for (int order = 0; order < 2; ++order) result = grad({sum(result * arange(1, 6))}, in, {.create_graph = true})[0];
    return result;
  };
  EXPECT_TRUE(gradcheck(second_order, {x}));
  EXPECT_TRUE(throws([&] { cumprod(x, 1); }, {"cumprod:", "dimension 1"}));
}

}  // namespace
}  // namespace flashgrad::test
