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
  for (int turn = 0; turn < 3; ++turn) {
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
  for (int turn = 0; turn < 5; ++turn) step();
  EXPECT_TRUE(same(weight, full({3}, 1 - 15)));
}

/// Takes its rate as a tensor, and its count as one or on the host.
struct Averaging : nn::Optimizer {
  Averaging(const Tensor& weight, bool on_host) : Optimizer("Averaging", {}), on_host(on_host) {
    add_group({weight}, 1);
  }
  void update(const std::vector<std::vector<const Slot*>>& groups) override {
    const Slot& slot = *groups[0][0];
    const Operand count = on_host ? Operand(*slot.updates) : Operand(updates_tensor(slot));
    sub_(slot.parameter, slot.parameter.grad() * lr_tensor(slot) * count);
    ++calls;
  }
  bool on_host;
  int calls = 0;
};

TEST_P(OwnOptimizer, IsReplayedUnlessItReadsItsCountOnTheHost) {
  for (const bool on_host : {false, true}) {
    const Tensor weight = weight_with_gradient(device());
    Averaging optimizer(weight, on_host);
    optimizer.set_schedule([](int64_t step) { return static_cast<double>(step + 1); });
    CapturedStep step([&] { optimizer.step(); }, {.device = device()});
    for (int turn = 0; turn < 5; ++turn) step();
    EXPECT_TRUE(same(weight, full({3}, 1 - (1 + 4 + 9 + 16 + 25))));
    EXPECT_EQ(optimizer.calls, device() == cuda && !on_host ? 2 : 5);
  }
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
