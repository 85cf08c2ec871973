// Values at which a formula that is right on paper goes wrong.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(EdgeValues);

TEST_P(EdgeValues, AConstantRowNormalisesToZero) {
  for (const int64_t width : {7, 768, 5000}) {
    EXPECT_TRUE(same(layer_norm(full({2, width}, 1234.567, on())), zeros({2, width})));
  }
}

TEST_P(EdgeValues, SubnormalsHaveTheirLogarithm) {
  EXPECT_TRUE(close(log(tensor({1e-39, 1e-44}, {2}, on())), tensor({std::log(1e-39F), std::log(1e-44F)}), 1e-6));
}

TEST_P(EdgeValues, DivisionByInfinityRoundsDown) {
  const Tensor quotient = floor_divide(tensor({-1.0, 1.0, 0.0}, {3}, on()), full({}, INFINITY, on()));
  EXPECT_TRUE(same(quotient, tensor({-1, 0, 0})));
}

TEST_P(EdgeValues, FusedGradientsAtKinksAreThePlainOps) {
  const Tensor x = tensor({-1.0, 0.0, 4.0}, {3}, on(float32, true));
  EXPECT_TRUE(
      close(grad({sum(fuse([](const Expr& a) { return sqrt(relu(a)); })(x))}, {x})[0], tensor({0.0, 0.0, 0.25}), 1e-6));
  EXPECT_TRUE(same(grad({sum(fuse([](const Expr& a) { return maximum(a, 0); })(x))}, {x})[0], tensor({0.0, 0.5, 1.0})));
}

TEST_P(EdgeValues, AdamWForgetsALargeGradientAndSurvivesAHugeOne) {
  const auto after = [](const std::vector<double>& gradients, const nn::AdamWOptions& options) {
    const Tensor weight = zeros({1}, on(float32, true));
    nn::AdamW optimizer(Tensors{weight}, options);
    for (const double gradient : gradients) {
      weight.set_grad(full({1}, gradient, on()));
      optimizer.step();
    }
    return weight.item();
  };
  EXPECT_NEAR(after({10, 1e-3}, {.beta1 = 0, .beta2 = 0}), -0.002, 1e-7);
  EXPECT_NEAR(after({1e20, 1e20}, {}), -0.002, 1e-7);
}

TEST(VectorMaths, IsWithinAFewUnitsOfTheLastPlaceAtEveryScale) {
  const auto worst = [](const Tensor& ours, const Tensor& exact) { return amax(abs(ours / exact - 1)).item(); };
  const Generator generator(1);
  for (const double scale : {1e-20, 1e-3, 1.0, 100.0, 1500.0, 1e4, 1e30}) {
    SCOPED_TRACE(scale);
    const Tensor x = randn({20000}, {}, generator) * scale, exact = to(x, float64);
    EXPECT_LT(worst(sin(x), sin(exact)), 4e-7);
    EXPECT_LT(worst(cos(x), cos(exact)), 4e-7);
    const Tensor power = rand({20000}, {}, generator) * 2 - 1;
    EXPECT_LT(worst(pow(abs(x), power), pow(abs(exact), to(power, float64))), 2e-7);
  }
  EXPECT_TRUE(same(pow(ones({1}), NAN), ones({1})));
}

TEST(EdgeScores, ManySmallWeightsAreNotLostBesideALargeOne) {
  const Tensor keys = zeros({1, 1, 131'072, 1});
  fill_(select(keys, 2, 0), 17);
  EXPECT_NEAR(attention(ones({1, 1, 1, 1}), keys, ones_like(keys)).item(), 1, 1e-5);
}

TEST(EdgeScores, ABooleanBiasIsAMask) {
  const Tensor x = randn({1, 2, 5, 4});
  EXPECT_TRUE(close(attention(x, x, x, {.variant = variants::dense_bias(tril(ones({5, 5}, {boolean})))}),
                    attention(x, x, x, {.causal = true}), 1e-6));
}

TEST(EdgeScores, PaddingInAnotherFormIsRefused) {
  EXPECT_TRUE(throws([] { variants::key_padding(tensor({0.0, 0.0, -HUGE_VAL, -HUGE_VAL}, {1, 4})); }, {"mask == 0"}));
  EXPECT_TRUE(throws([] { variants::key_padding(ones({4}, {boolean})); }, {"[batch, keys]"}));
}

TEST(EdgeScores, ANegativePowerOfIntegersIsRefusedWithWhatToWrite) {
  const auto weights = [](auto power) {
    const Tensor x = zeros({1, 1, 2, 1});
    return attention_weights(
        x, x, {.score = [=](const Expr&, const Position& p) { return pow(abs(p.query - p.key) + 1, power); }});
  };
  EXPECT_TRUE(throws([&] { weights(-1); }, {"negative integer", "-1.0"}));
  EXPECT_TRUE(close(weights(-1.0), softmax(tensor({1.0, 0.5, 0.5, 1.0}, {1, 1, 2, 2})), 1e-6));
}

TEST(EdgeMemory, AnExtremeOfBytesCopiesNothing) {
  const Tensor bytes = ones({4'000'000}, {uint8});
  reset_peak_memory(cpu);
  EXPECT_EQ(max(bytes).item(), 1);
  EXPECT_LT(memory_stats(cpu).peak_bytes - memory_stats(cpu).used_bytes, 100'000);
}

TEST(Closeness, TakesNanForAMatchOnlyWhenAsked) {
  const Tensor nan = full({1}, NAN);
  EXPECT_FALSE(same(nan, nan));
  EXPECT_TRUE(same(nan, nan, nan_matches));
}

TEST(EdgeValuesOfGelu, AGradientThatIsRecordedIsAsExactAsAPlainOne) {
  const Tensor x = to(tensor({-600.0, -1.3, 0.7, 600.0}), float16).set_requires_grad();
  EXPECT_TRUE(close(grad({sum(gelu(x))}, {x}, {.create_graph = true})[0], grad({sum(gelu(x))}, {x})[0], 1e-4));
}

}  // namespace
}  // namespace flashgrad::test
