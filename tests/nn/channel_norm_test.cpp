#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(ChannelNorms);

StateDict under(const std::string& prefix, const StateDict& all) {
  StateDict part;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = tensor;
  }
  return part;
}

TEST_P(ChannelNorms, TrainAndEvaluateAsInPyTorch) {
  const StateDict theirs = load_safetensors(fixture("convnet.safetensors")).tensors;
  for (const auto& [dtype, tolerance] : {std::pair{float64, 1e-10}, std::pair{float32, 2e-5}}) {
    SCOPED_TRACE(name(dtype));
    nn::Sequential model(nn::Conv2d(2, 4, 3, {.padding = 1}), nn::BatchNorm(4, {.momentum = 0.2}), nn::Tanh(),
                         nn::Conv2d(4, 6, 3), nn::GroupNorm(2, 6), nn::Flatten(), nn::Linear(72, 3),
                         nn::BatchNorm(3, {.affine = false}));
    model.to(dtype);
    model.to(device());
    model.load_state_dict(under("before.", theirs));
    const Tensor images = to(to(theirs.at("images"), dtype), device()), targets = to(theirs.at("targets"), device());
    nn::SGD optimizer(model.parameters(), {.lr = 0.1});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      backward(cross_entropy(model(select(images, 0, step)), select(targets, 0, step)));
      optimizer.step();
    }
    model.eval();
    EXPECT_TRUE(close(model(select(images, 0, 0)), theirs.at("evaluated"), tolerance));
    const StateDict ours = model.state_dict();
    for (const auto& [key, value] : under("after.", theirs)) EXPECT_TRUE(close(ours.at(key), value, tolerance)) << key;
  }
}

TEST_P(ChannelNorms, CountABatchOnceUnderCheckpointAndOnceForEachReplay) {
  const Tensor x = randn({4, 3, 9}, on(float32, true)), incoming = randn({4, 3, 9}, on());
  nn::BatchNorm plain(3), recomputed(3), captured(3);
  for (nn::BatchNorm* layer : {&plain, &recomputed, &captured}) layer->to(device());
  CapturedStep step([&] { return captured(detach(x)); }, {device()});
  for (int i = 0; i < 4; ++i) {
    const Tensor again = checkpoint([&](const Tensors& in) { return Tensors{recomputed(in[0])}; }, {x})[0];
    EXPECT_TRUE(same(grad({sum(again * incoming)}, {x})[0], grad({sum(plain(x) * incoming)}, {x})[0]));
    const NoGrad no_grad;
    step();
  }
  for (const nn::BatchNorm* layer : {&recomputed, &captured}) {
    EXPECT_EQ(layer->num_batches_tracked.item<int64_t>(), 4);
    EXPECT_TRUE(same(layer->running_mean, plain.running_mean));
    EXPECT_TRUE(same(layer->running_var, plain.running_var));
  }
}

TEST_P(ChannelNorms, KeepASmallVarianceBesideALargeMean) {
  const Tensor x = randn({8, 2, 500}, on()) + 1000;
  EXPECT_TRUE(close(batch_norm(x), batch_norm(to(x, float64)), 1e-3));
  EXPECT_TRUE(close(group_norm(x, 1), group_norm(to(x, float64), 1), 1e-3));
}

TEST(BatchNormStatistics, SurviveGradcheckEvenIfItThrows) {
  nn::BatchNorm norm(3);
  norm.to(float64);
  norm(randn({4, 3}, {float64}));
  StateDict before;
  for (const auto& [name, value] : norm.state_dict()) before[name] = clone(value);

  const Tensor x = randn({4, 3}, {float64}) + 5;
  EXPECT_TRUE(gradcheck(norm, {x}));
  const auto in_float32 = [&](const Tensors& in) { return to(norm(in[0]), float32); };
  EXPECT_TRUE(throws([&] { return gradcheck(norm, in_float32, {x}).passed; }, {"the output is float32"}));
  for (const auto& [name, value] : norm.state_dict()) EXPECT_TRUE(all(value == before.at(name)).item<bool>()) << name;
}

TEST(ChannelNormErrors, NameTheCause) {
  EXPECT_TRUE(throws([] { nn::BatchNorm(3)(ones({2, 4, 5})); }, {"batch_norm", "[3]", "4 channels"}));
  EXPECT_TRUE(throws([] { nn::BatchNorm(3)(ones({1, 3})); }, {"more than one value", "[1, 3]"}));
  EXPECT_TRUE(throws([] { batch_norm(ones({2, 3}), {.training = false}); }, {"running statistics"}));
  EXPECT_TRUE(throws([] { nn::GroupNorm(4, 6); }, {"6 channels", "4 groups"}));
  EXPECT_TRUE(throws([] { group_norm(ones({6}), 2); }, {"group_norm", "[batch, channels, ...]"}));
}

}  // namespace
}  // namespace flashgrad::test
