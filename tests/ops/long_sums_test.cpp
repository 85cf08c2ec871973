// Results that fit in float32, although their intermediate values do not.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(LongSums);

TEST_P(LongSums, AWideWindowOfOnesHasAMeanOfOne) {
  const int64_t side = device() == cuda && emulated() ? 100 : 1000;
  EXPECT_EQ(avg_pool2d(ones({1, 1, side, side}, on()), side).item(), 1);
}

TEST_P(LongSums, SquaresNeitherOverflowNorVanish) {
  for (const float size : {1e20F, 1e-25F}) {
    const Tensor x = to(tensor({size, -size}), device()).set_requires_grad();
    for (const Tensor& length : {stddev(x), norm(x)}) {
      EXPECT_FLOAT_EQ(length.item(), size * std::sqrt(2));
      EXPECT_TRUE(close(grad({length}, {x})[0], tensor({1.0, -1.0}) * std::sqrt(0.5), 1e-6));
    }
  }
  const Tensor many = to(repeat(tensor({1e19F, -1e19F}), {50}), device());
  EXPECT_FLOAT_EQ(var(many, {}, {.correction = 0}).item(), 1e38F);
}

}  // namespace
}  // namespace flashgrad::test
