#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

struct Tied : nn::Module {
  nn::Embedding& tokens = add("tokens", nn::Embedding(5, 4));
  nn::Dropout& drop = add("drop", nn::Dropout(0.5));
  nn::Linear& head = add("head", nn::Linear(4, 5));
  Tensor& count = buffer("count", zeros({}, {int64}));

  Tied() { head.weight = tokens.weight; }
  Tensor operator()(const Tensor& ids) const { return head(drop(tokens(ids))); }
};

std::vector<std::string> keys(const StateDict& state) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : state) names.push_back(name);
  return names;
}

FG_DEVICE_SUITE(Modules);

TEST_P(Modules, UpdateATiedParameterOnceStoreItOnceAndTieItAgain) {
  Tied model;
  model.to(device());
  const Tensor ids = tensor({1, 3}, {2}, on(int64));
  backward(cross_entropy(model(ids), ids));
  const Tensor expected = detach(model.tokens.weight - model.tokens.weight.grad());
  nn::SGD(model.parameters(), {.lr = 1}).step();
  EXPECT_TRUE(close(model.head.weight, expected, 1e-6));

  const ScratchFolder folder;
  save_safetensors(folder / "model", {model.state_dict()});
  const StateDict stored = load_safetensors(folder / "model").tensors;
  EXPECT_EQ(keys(stored), (std::vector<std::string>{"count", "head.bias", "tokens.weight"}));
  Tied loaded;
  loaded.load_state_dict(stored);
  EXPECT_TRUE(loaded.head.weight.is(loaded.tokens.weight));
  EXPECT_TRUE(same(loaded.head.weight, model.head.weight));
}

TEST_P(Modules, KeepFloat32ParametersUnderAutocastAndFollowTheirChanges) {
  nn::Linear layer(8, 8);
  layer.to(device());
  nn::AdamW optimizer(layer.parameters(), {.lr = 0.1});
  const Tensor x = randn({4, 8}, on());
  const auto expect_current = [&] {
    const Tensor expected = linear(to(x, bfloat16), to(layer.weight, bfloat16), to(layer.bias, bfloat16));
    const Autocast mixed(bfloat16);
    Tensor y = layer(x);
    EXPECT_EQ(y.dtype(), bfloat16);
    EXPECT_TRUE(same(y, expected));
    return y;
  };
  backward(sum(expect_current()));
  EXPECT_EQ(layer.weight.grad().dtype(), float32);
  optimizer.step();
  expect_current();
  nn::init::normal_(layer.weight);
  expect_current();
}

TEST_P(Modules, ResumeExactlyFromTheirAndTheOptimizersState) {
  const Tensor ids = tensor({1, 3, 0}, {3}, on(int64));
  const auto train = [&](Tied& model, nn::Optimizer& optimizer) {
    optimizer.set_schedule(nn::cosine_schedule({.steps = 6, .warmup = 2}));
    for (int i = 0; i < 3; ++i) {
      optimizer.zero_grad();
      backward(cross_entropy(model(ids), ids));
      optimizer.step();
    }
  };
  Tied model;
  Tied resumed;
  model.to(device());
  resumed.to(device());
  nn::AdamW optimizer(model.parameters());
  nn::AdamW resumed_optimizer(resumed.parameters());
  train(model, optimizer);

  const ScratchFolder folder;
  save_safetensors(folder / "optimizer", {optimizer.state_dict()});
  resumed.load_state_dict(model.state_dict());
  resumed_optimizer.load_state_dict(load_safetensors(folder / "optimizer").tensors);
  const Generator::State random = default_generator().state();
  train(model, optimizer);
  default_generator().set_state(random);
  train(resumed, resumed_optimizer);
  EXPECT_TRUE(same(resumed.head.weight, model.head.weight));
  EXPECT_EQ(resumed_optimizer.steps_taken(), 6);
}

TEST(Module, NamesEveryFaultOfAStateAndChangesNothing) {
  Tied model;
  const Tensor before = clone(model.count);
  const StateDict state = {{"count", ones({})}, {"head.bias", zeros({7})}, {"extra", zeros({1})}};
  EXPECT_TRUE(throws([&] { model.load_state_dict(state); }, {"missing: tokens.weight", "unexpected: extra",
                                                             "misshapen: head.bias is [7] in the state, not [5]"}));
  EXPECT_TRUE(same(model.count, before));

  const nn::LoadReport report = model.load_state_dict({{"head.weight", ones({5, 4})}}, false);
  EXPECT_EQ(report.missing, (std::vector<std::string>{"head.bias", "count"}));
  EXPECT_TRUE(same(model.tokens.weight, ones({5, 4})));
}

TEST(Module, SwitchesModesFreezesAndSurvivesAMove) {
  Tied original;
  Tied model = std::move(original);
  const Tensor ids = arange(5);
  EXPECT_FALSE(same(model(ids), model(ids)));
  model.eval();
  EXPECT_TRUE(same(model(ids), model(ids)));

  model.tokens.freeze();
  backward(sum(model(ids)));
  EXPECT_FALSE(model.tokens.weight.grad().defined());
  EXPECT_TRUE(same(model.head.bias.grad(), full({5}, 5)));
}

TEST(Module, ConvertsInPlaceAndLeavesIntegerBuffers) {
  Tied model;
  const Tensor handle = model.head.bias;
  model.to(float64);
  EXPECT_EQ(handle.dtype(), float64);
  EXPECT_EQ(model.count.dtype(), int64);
}

TEST(Module, PrintsItsTree) {
  nn::Sequential model(nn::Linear(2, 3), nn::ReLU(), nn::LayerNorm(3, {.bias = false}));
  model.push_back([](const Tensor& x) { return sum(x); });
  EXPECT_EQ(model(ones({4, 2})).dim(), 0);
  EXPECT_EQ(model.summary(),
            "Sequential\n  0: Linear  weight [3, 2]  bias [3]\n  1: ReLU\n  2: LayerNorm  weight [3]\n"
            "12 parameters, 12 trainable\n");

  const nn::ModuleList<nn::Linear> list(2, [](int64_t i) { return nn::Linear(1, i + 1, {.bias = false}); });
  EXPECT_EQ(keys(list.state_dict()), (std::vector<std::string>{"0.weight", "1.weight"}));
}

TEST(Module, NamesAnUnnamedChildsMembersAsItsOwn) {
  struct Wrapper : nn::Module {
    explicit Wrapper(const std::string& name) {
      add_unnamed(std::make_unique<nn::Linear>(2, 3));
      parameter(name, ones({1}));
    }
  };
  EXPECT_EQ(keys(Wrapper("gain").state_dict()), (std::vector<std::string>{"bias", "gain", "weight"}));
  EXPECT_TRUE(throws([] { Wrapper("bias"); }, {"\"bias\"", "taken"}));
}

TEST(Module, NamesItsMisuse) {
  struct Twice : nn::Module {
    Tensor& a = parameter("w", ones({1}));
    Tensor& b = buffer("w", ones({1}));
  };
  const Tensor x = ones({2}, {.requires_grad = true});
  EXPECT_TRUE(throws([] { Twice(); }, {"\"w\"", "taken"}));
  EXPECT_TRUE(throws([] { nn::Linear(0, 3); }, {"Linear", "positive"}));
  EXPECT_TRUE(throws([] { nn::Conv2d(3, 4, 3, {.groups = 2}); }, {"Conv2d", "2 groups"}));
  EXPECT_TRUE(throws([&] { nn::AdamW(Tensors{x, x}); }, {"AdamW", "twice"}));
  EXPECT_TRUE(throws([&] { nn::AdamW(Tensors{x}, {.beta2 = 1}); }, {"beta2", "not 1"}));
  EXPECT_TRUE(throws([&] { nn::Muon(Tensors{x}); }, {"Muon", "[2]"}));
  EXPECT_TRUE(throws([&] { nn::SGD(Tensors{x}).load_state_dict({}); }, {"SGD", "steps"}));
}

TEST(Init, DrawsWithTheStatedDeviation) {
  const Tensor weight = empty({300, 100}, {.requires_grad = true});
  const auto deviation = [](const Tensor& x) { return stddev(x).item(); };
  EXPECT_NEAR(deviation(nn::init::normal_(weight, 1, 0.1)), 0.1, 0.002);
  EXPECT_NEAR(mean(weight).item(), 1, 0.002);
  EXPECT_NEAR(deviation(nn::init::xavier_uniform_(weight)), std::sqrt(2.0 / 400), 0.002);
  EXPECT_NEAR(deviation(nn::init::xavier_normal_(weight, 2)), 2 * std::sqrt(2.0 / 400), 0.002);
  EXPECT_NEAR(deviation(nn::init::kaiming_uniform_(weight)), std::sqrt(2.0 / 100), 0.002);
  EXPECT_NEAR(deviation(nn::init::kaiming_normal_(weight, 1)), 0.1, 0.002);
}

TEST(Schedule, WarmsUpHoldsAndDecays) {
  const nn::Schedule cosine = nn::cosine_schedule({.steps = 103, .warmup = 3, .final_factor = 0.1});
  for (const auto& [step, factor] : {std::pair(0, 0.25), {3, 1.0}, {53, 0.55}, {103, 0.1}, {500, 0.1}}) {
    EXPECT_NEAR(cosine(step), factor, 1e-12) << step;
  }
  const nn::Schedule linear = nn::linear_schedule({.steps = 100, .decay_share = 0.4});
  for (const auto& [step, factor] : {std::pair(0, 1.0), {60, 1.0}, {90, 0.25}, {100, 0.0}}) {
    EXPECT_NEAR(linear(step), factor, 1e-12) << step;
  }
}

}  // namespace
}  // namespace flashgrad::test
