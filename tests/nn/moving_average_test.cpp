#include <flashgrad/nn/moving_average.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(MovingAverages);

TEST_P(MovingAverages, CopyAtFirstAndThenDecayAlsoInACapturedStep) {
  const Fusion fusion(!emulated());
  // A step that begins to update at its second call records the first update.
  for (const int calls_before : {0, 1}) {
    nn::BatchNorm model(2);
    model.to(device());
    nn::MovingAverage average(model, 0.75);
    int call = 0;
    CapturedStep step([&](const Tensor& value) {
      const NoGrad no_grad;
      copy_(model.weight, value);
      copy_(model.running_mean, value);
      add_(model.num_batches_tracked, 1);
      if (call >= calls_before) average.update();
    });
    double expected = 1;
    for (; call < 6; ++call) {
      const double value = 10 * call + 3;
      step(full({}, value, on()));
      if (call < calls_before) continue;
      expected = call == calls_before ? value : 0.75 * expected + 0.25 * value;
      const StateDict state = average.state_dict();
      EXPECT_TRUE(same(state.at("weight"), full({2}, expected)));
      EXPECT_TRUE(same(state.at("running_mean"), model.running_mean));
      EXPECT_TRUE(same_bits(state.at("num_batches_tracked"), model.num_batches_tracked));
    }
    const auto averaged = average.apply();
    EXPECT_TRUE(throws([&] { step(zeros({}, on())); }, {"MovingAverage", "update()", "apply()"}));
  }
}

TEST_P(MovingAverages, StandInForTheWeightsWithinAScope) {
  nn::Linear model(2, 2, {.bias = false});
  model.to(device());
  nn::init::constant_(model.weight, 1);
  const nn::MovingAverage average(model);
  nn::init::constant_(model.weight, 3);
  CapturedStep evaluate([&](const Tensor& x) {
    const Autocast autocast(bfloat16);
    return model(x);
  });
  const Tensor x = ones({1, 2}, on());
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(same(evaluate(x), 6 * x));
    const auto averaged = average.apply();
    EXPECT_TRUE(same(evaluate(x), 2 * x));
  }
  EXPECT_TRUE(same(model.weight, full({2, 2}, 3)));
}

TEST_P(MovingAverages, FollowTheModelAndStayWide) {
  nn::LayerNorm model(2);
  nn::MovingAverage average(model, 0.999);
  average.update();
  model.to(bfloat16);
  model.to(device());
  nn::init::constant_(model.weight, 2);
  average.update();
  const Tensor weight = average.state_dict().at("weight");
  EXPECT_EQ(weight.device(), device());
  EXPECT_TRUE(close(weight, full({2}, 1.001), 1e-7));
}

TEST(MovingAverage, ResumesFromItsStateWhichTheModelLoadsToo) {
  nn::Linear model(2, 3), other(2, 3);
  nn::MovingAverage average(model, 0.5), resumed(model, 0.5);
  average.update();
  nn::init::normal_(model.weight);
  average.update();
  resumed.load_state_dict(average.state_dict());
  average.update();
  resumed.update();
  other.load_state_dict(resumed.state_dict());
  EXPECT_TRUE(same(other.weight, average.state_dict().at("weight")));
  EXPECT_FALSE(same(other.weight, model.weight));

  const auto refuses = [&](const StateDict& state, const std::string& cause) {
    return throws([&] { resumed.load_state_dict(state); }, {"MovingAverage", cause});
  };
  const Tensor weight = zeros({3, 2}), bias = zeros({3});
  EXPECT_TRUE(refuses({{"bias", bias}}, "state has no weight"));
  EXPECT_TRUE(refuses({{"bias", bias}, {"weight", bias}}, "weight is [3], not [3, 2]"));
  EXPECT_TRUE(refuses({{"bias", bias}, {"weight", weight}, {"gain", bias}}, "model has no gain"));
  EXPECT_TRUE(same(resumed.state_dict().at("bias"), other.bias));
  EXPECT_TRUE(throws([&] { nn::MovingAverage(model, 1.5); }, {"MovingAverage", "decay", "1.5"}));
}

}  // namespace
}  // namespace flashgrad::test
