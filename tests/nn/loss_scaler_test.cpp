#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Scaler);

TEST_P(Scaler, SavesGradientsThatFloat16WouldLose) {
  const Tensor weight = zeros({4, 8}, on(float32, true));
  const auto loss = [&] {
    const Autocast autocast(float16);
    return sum(to(linear(ones({2, 8}, on()), weight), float32)) * 0x1p-30;
  };
  EXPECT_TRUE(same(grad({loss()}, {weight})[0], zeros({4, 8})));
  nn::LossScaler scaler(device());
  backward(scaler(loss()));
  EXPECT_FALSE(scaler.unscale({weight}).item<bool>());
  EXPECT_TRUE(same(weight.grad(), full({4, 8}, 0x1p-29)));
}

// The mean's factor must meet the scale before anything is rounded to 16 bits.
TEST_P(Scaler, ReachesTheLogitsOfAMeanOverManyRows) {
  const Tensor logits = to(to(randn({4096, 8}, on()) * 3, float16), float32).set_requires_grad();
  const Tensor targets = randint(0, 8, {4096}, on(int64));
  const Tensor exact = grad({cross_entropy(logits, targets)}, {logits})[0];
  nn::LossScaler scaler(device());
  backward(scaler(cross_entropy(to(logits, float16), targets)));
  scaler.unscale({logits});
  EXPECT_LT(max(where(abs(exact) > 2e-8, abs(logits.grad() / exact - 1), 0)).item(), 2e-3);
}

TEST_P(Scaler, HalvesOnOverflowDoublesAfterCalmStepsAndResumes) {
  const Tensor weight = ones({2}, on(float32, true));
  const auto scale_after = [&](nn::LossScaler& scaler, double gradient) {
    weight.set_grad(full({2}, gradient, on()));
    EXPECT_EQ(scaler.unscale({weight}).item<bool>(), !std::isfinite(gradient));
    return scaler.scale().item();
  };
  nn::LossScaler first(device(), {.initial_scale = 8, .growth_interval = 2});
  for (const auto& [gradient, scale] : {std::pair(1.0, 8), {HUGE_VAL, 4}, {NAN, 2}, {1e30, 2}, {1, 4}, {1, 4}}) {
    EXPECT_EQ(scale_after(first, gradient), scale);
  }
  nn::LossScaler second(device(), {.growth_interval = 2});
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(scale_after(second, 1), 8);
  EXPECT_EQ(first.scale().item(), 4);
}

TEST_P(Scaler, DividesEachGradientOnceOrSaysWhyNot) {
  const Tensor tied = ones({4}, on(float32, true)), other = ones({4}, on(float32, true));
  nn::LossScaler scaler(device());
  backward(scaler(sum(3 * tied)));
  scaler.unscale({tied, tied});
  EXPECT_TRUE(same(tied.grad(), full({4}, 3.0)));
  EXPECT_EQ(nn::clip_grad_norm({tied, tied}, 3).item(), 6);
  EXPECT_TRUE(close(tied.grad(), full({4}, 1.5), 1e-6));

  backward(scaler(sum(tied * 1e36) + sum(other)));
  EXPECT_TRUE(scaler.unscale({tied}).item<bool>());
  EXPECT_TRUE(throws([&] { scaler.unscale({other}); }, {"twice in one step", "all optimizers"}));

  // Two optimizers with separate losses, as in a GAN, count as two steps.
  other.set_grad({});
  backward(scaler(sum(2 * other)));
  EXPECT_FALSE(scaler.unscale({other}).item<bool>());
  EXPECT_TRUE(same(other.grad(), full({4}, 2.0)));
}

TEST_P(Scaler, TakesTheGradientsOfARecordedBackwardPass) {
  const Tensor weight = ones({4}, on(float32, true));
  nn::LossScaler scaler(device());
  CapturedStep step(
      [&](const Tensor& x) {
        weight.set_grad({});
        backward(scaler(sum(x * weight)));
        return x;
      },
      {device()});
  for (const double value : {1, 2, 3, 4, 5}) {
    step(full({4}, value, on()));
    scaler.unscale({weight});
    EXPECT_TRUE(same(weight.grad(), full({4}, value)));
  }
}

struct Halving : nn::Optimizer {
  explicit Halving(const Tensors& parameters) : Optimizer("Halving", {"sum"}) { add_group(parameters, 1); }
  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    for (const Slot* slot : groups[0]) {
      add_(slot->moments[0], slot->parameter.grad());
      mul_(slot->parameter, 0.5);
    }
  }
};

template <class Optimizer, class... Options>
void expect_skips(Device device, const Options&... options) {
  nn::Linear model(8, 8, {.bias = false});
  model.to(device);
  Optimizer optimizer(model.parameters(), options...);
  nn::LossScaler scaler(device, {.initial_scale = 64});
  CapturedStep step(
      [&](const Tensor& factor) {
        const Autocast autocast(float16);
        optimizer.zero_grad();
        Tensor output = model(eye(8, {.device = device}));
        backward(scaler(sum(square(to(output, float32))) * factor));
        optimizer.step_unless(scaler.unscale(model.parameters()));
        return output;
      },
      {device});
  for (const bool overflows : {true, false, true, false, true, false}) {
    const Tensor before = clone(detach(model.weight));
    StateDict moments = optimizer.state_dict();
    std::erase_if(moments, [](const auto& entry) { return entry.second.dim() != 2; });
    for (auto& entry : moments) entry.second = clone(entry.second);
    EXPECT_TRUE(same(step(full({}, overflows ? 1e9 : 1)), transpose(to(before, float16)))) << "the 16-bit copy";
    EXPECT_TRUE(all(isfinite(model.weight)).item<bool>());
    EXPECT_EQ(all(model.weight == before).item<bool>(), overflows);
    for (const auto& [key, moment] : moments) {
      EXPECT_EQ(static_cast<bool>(same(optimizer.state_dict().at(key), moment)), overflows) << key;
    }
  }
  EXPECT_EQ(optimizer.steps_taken(), 6);
  EXPECT_EQ(scaler.scale().item(), 8);
}

TEST_P(Scaler, AnOverflowingStepCountsAndChangesNothing) {
  expect_skips<nn::AdamW>(device(), nn::AdamWOptions{.lr = 0.01, .max_grad_norm = 1});
  expect_skips<nn::Muon>(device(), nn::MuonOptions{.weight_decay = 0.1, .dtype = float16});
  expect_skips<nn::SGD>(device(), nn::SGDOptions{.lr = 0.01, .momentum = 0.9});
  expect_skips<Halving>(device());
}

TEST(ScalerErrors, NameTheirCause) {
  EXPECT_TRUE(throws([] { nn::LossScaler(cpu, {.initial_scale = 0}); }, {"LossScaler", "scale", "0"}));
  EXPECT_TRUE(throws([] { nn::LossScaler(cpu, {.growth_interval = 0}); }, {"growth_interval"}));
  nn::LossScaler scaler(cpu);
  const Tensors weights = {ones({2}).set_requires_grad()};
  EXPECT_TRUE(throws([&] { scaler.unscale(weights); }, {"LossScaler", "gradient"}));
  EXPECT_TRUE(throws([&] { scaler.load_state_dict({}); }, {"LossScaler", "scale"}));
  EXPECT_TRUE(throws([&] { nn::AdamW(weights).step_unless(ones({})); }, {"step_unless", "boolean"}));
}

}  // namespace
}  // namespace flashgrad::test
