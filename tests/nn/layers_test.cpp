// The layers that ports of other models need.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(PortedLayers);

TEST_P(PortedLayers, LoraStartsAsItsBaseLearnsAloneAndMerges) {
  nn::Linear base(5, 3);
  base.to(GetParam());
  base.to(float64);
  const Tensor x = randn({4, 5}, {float64, GetParam()});
  const Tensor before = detach(base(x));
  const nn::LoraLinear layer(std::move(base), 2, 6);
  EXPECT_TRUE(same(layer(x), before));
  nn::init::normal_(layer.lora_b);
  EXPECT_TRUE(close(layer(x), before + 3 * linear(linear(x, layer.lora_a), layer.lora_b), 1e-12));
  EXPECT_TRUE(close(layer(x), linear(x, layer.merged_weight(), layer.bias), 1e-12));
  EXPECT_TRUE(same(static_cast<const nn::Linear&>(layer)(x), layer(x)));
  backward(sum(layer(x)));
  for (const auto& [name, parameter] : layer.named_parameters())
    EXPECT_EQ(parameter.grad().defined(), name.starts_with("lora_")) << name;
}

TEST_P(PortedLayers, LoraHasTheGradientsOfItsMergedWeight) {
  nn::Linear base(5, 3);
  base.to(GetParam());
  base.to(float64);
  const nn::LoraLinear layer(std::move(base), 2, 6);
  nn::init::normal_(layer.lora_b);
  const Tensor x = randn({2, 4, 5}, {float64, GetParam()}).set_requires_grad();
  const Tensor merged = layer.weight + 3 * matmul(layer.lora_b, layer.lora_a);
  const Tensors inputs = {x, layer.lora_a, layer.lora_b};
  const Tensors expected = grad({sum(square(linear(x, merged, layer.bias)))}, inputs);
  const Tensors actual = grad({sum(square(layer(x)))}, inputs);
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-12)) << i;
}

TEST_P(PortedLayers, ThePaddingRowIsZeroAndGetsNoGradient) {
  nn::Embedding table(4, 2, {.padding_idx = -1});
  table.to(GetParam());
  const Tensor rows = table(to(tensor({3, 1, 3, 1, 0}), GetParam()));
  EXPECT_TRUE(same(select(rows, 0, 0), zeros({2})));
  backward(sum(rows));
  EXPECT_EQ(table.weight.grad().to_vector(), (std::vector<float>{1, 1, 2, 2, 0, 0, 0, 0}));
  EXPECT_TRUE(throws([] { nn::Embedding(4, 2, {.padding_idx = 4}); }, {"padding_idx 4"}));
}

TEST_P(PortedLayers, ACausalConvolutionSeesNothingLater) {
  nn::Conv1d layer(3, 3, 4, {.dilation = 2, .groups = 3, .causal = true});
  layer.to(GetParam());
  const Tensor x = randn({2, 3, 9}, {.device = GetParam()});
  EXPECT_TRUE(close(layer(slice(x, 2, 0, 5)), slice(layer(x), 2, 0, 5), 1e-6));
}

TEST(AssignStateDict, TakesTheMemoryAndTheDtype) {
  nn::Linear layer(empty({3, 2}), {});
  const Tensor handle = layer.weight;
  const Tensor given = ones({3, 2}, {bfloat16});
  layer.assign_state_dict({{"weight", given}});
  mul_(given, 2);
  EXPECT_EQ(handle.dtype(), bfloat16);
  EXPECT_TRUE(handle.requires_grad());
  EXPECT_EQ(sum(handle).item(), 12);
  EXPECT_TRUE(throws([&] { layer.assign_state_dict({{"weight", ones({2, 3})}}); }, {"misshapen"}));
}

}  // namespace
}  // namespace flashgrad::test
