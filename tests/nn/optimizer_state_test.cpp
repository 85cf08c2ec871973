#include "testing.h"

namespace flashgrad::test {
namespace {

Tensor weight_with_gradient(Device device = cpu) {
  Tensor weight = ones({3}, {float32, device, true});
  weight.set_grad(ones_like(weight));
  return weight;
}

TEST(OptimizerState, HoldsARateThatWasSet) {
  nn::AdamW first(Tensors{weight_with_gradient()}, {.lr = 0.1});
  nn::AdamW second(Tensors{weight_with_gradient()}, {.lr = 0.3});
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(second.lr(), 0.3);
  first.set_lr(0.001);
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(second.lr(), 0.001);
}

TEST(OptimizerState, IsNotChangedByThoseThatLoadIt) {
  nn::AdamW first(Tensors{weight_with_gradient()});
  first.step();
  const StateDict state = first.state_dict();
  Tensors weights;
  for (int i = 0; i < 3; ++i) {
    weights.push_back(weight_with_gradient());
    mul_(weights.back().grad(), 5);
    nn::AdamW next(Tensors{weights.back()});
    next.load_state_dict(state);
    next.step();
    EXPECT_TRUE(same(weights.back(), weights.front()));
  }
}

struct Descent : nn::Optimizer {
  explicit Descent(const Tensor& weight) : Optimizer("Descent", {}) { add_group({weight}, 1); }
  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    for (const Slot* slot : groups[0]) add_(slot->parameter, slot->parameter.grad(), -lr());
  }
};

FG_DEVICE_SUITE(OwnOptimizer);

TEST_P(OwnOptimizer, FollowsItsScheduleInACapturedStep) {
  const Tensor weight = weight_with_gradient(device());
  Descent optimizer(weight);
  optimizer.set_schedule([](int64_t step) { return static_cast<double>(step + 1); });
  CapturedStep step([&] { return optimizer.step(), Tensor(); }, {.device = device()});
  for (int i = 0; i < 5; ++i) step();
  EXPECT_TRUE(same(weight, full({3}, 1 - 15)));
}

enum class Reading : unsigned char { tensor, number, item };

/// Takes its rate as a tensor, and its count in any of three ways.
struct Counting : nn::Optimizer {
  explicit Counting(const Tensors& weights, Reading reading = Reading::tensor)
      : Optimizer("Counting", {}), reading(reading) {
    add_group(weights, 1);
  }
  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    for (const Slot* slot : groups[0]) {
      const Operand count = reading == Reading::tensor   ? Operand(updates_tensor(*slot))
                            : reading == Reading::number ? Operand(*slot->updates)
                                                         : Operand(updates_tensor(*slot).item());
      sub_(slot->parameter, slot->parameter.grad() * lr_tensor(*slot) * count);
    }
    ++calls;
  }
  Reading reading;
  int calls = 0;
};

TEST_P(OwnOptimizer, IsReplayedUnlessItReadsItsCountOnTheHost) {
  for (const Reading reading : {Reading::tensor, Reading::number, Reading::item}) {
    const Tensor weight = weight_with_gradient(device());
    Counting optimizer({weight}, reading);
    optimizer.set_schedule([](int64_t step) { return static_cast<double>(step + 1); });
    CapturedStep step([&] { optimizer.step(); }, {.device = device()});
    for (int i = 0; i < 5; ++i) step();
    EXPECT_TRUE(same(weight, full({3}, 1 - (1 + 4 + 9 + 16 + 25))));
    EXPECT_EQ(optimizer.calls, device() == cuda && reading == Reading::tensor ? 2 : 5);
  }
}

template <class Optimizer>
Tensor after_uneven_steps(Device device, bool captured) {
  const Tensor a = weight_with_gradient(device), b = weight_with_gradient(device), gradient = b.grad();
  Optimizer optimizer(Tensors{a, b});
  CapturedStep step([&] { optimizer.step(); }, {.device = device, .enabled = captured});
  for (int i = 0; i < 3; ++i) step();
  b.set_grad({});
  for (int i = 0; i < 4; ++i) optimizer.step();
  b.set_grad(gradient);
  step();
  return clone(detach(b));
}

TEST_P(OwnOptimizer, KeepsEachParametersCountInAReplayAsAdamWDoes) {
  EXPECT_TRUE(same(after_uneven_steps<Counting>(device(), true), full({3}, 1 - (1 + 2 + 3 + 4))));
  EXPECT_TRUE(same(after_uneven_steps<nn::AdamW>(device(), true), after_uneven_steps<nn::AdamW>(device(), false)));
}

TEST_P(OwnOptimizer, MayHoldParametersOnTwoDevicesAsSgdMay) {
  const Tensors weights = {weight_with_gradient(cpu), weight_with_gradient(device())};
  Counting(weights).step();
  nn::SGD(weights, {.lr = 2}).step();
  for (const Tensor& weight : weights) EXPECT_TRUE(same(weight, full({3}, -2)));
}

TEST(MovedFrom, ModulesAndReplicasThrow) {
  nn::Linear layer(2, 2);
  nn::DataParallel replicas(layer.parameters());
  const auto taken = std::pair(std::move(layer), std::move(replicas));
  // NOLINTBEGIN(bugprone-use-after-move)
  EXPECT_TRUE(throws([&] { layer.eval(); }, {"moved"}));
  EXPECT_TRUE(throws([&] { replicas.backward(sum(taken.first.parameters()[0])); }, {"moved"}));
  // NOLINTEND(bugprone-use-after-move)
}

}  // namespace
}  // namespace flashgrad::test
