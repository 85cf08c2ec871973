// What PyTorch users write from memory either works or is an error: it never silently stops a model from learning.
#include "testing.h"

namespace flashgrad::test {
namespace {

struct Undeclared : nn::Module {
  nn::Linear& declared = add("declared", nn::Linear(2, 2));
  std::array<double, 40> between{};
  nn::Dropout plain{0.5};
};

TEST(ModuleTraps, AMemberThatWasNeverAddedIsAnError) {
  Undeclared model;
  EXPECT_TRUE(throws([&] { model.parameters(); }, {"Undeclared", "Dropout", "add("}));
  EXPECT_TRUE(throws([&] { model.eval(); }, {"Undeclared"}));
  const nn::ModuleList<Undeclared> parent(1, [](int64_t) { return Undeclared(); });
  EXPECT_TRUE(throws([&] { parent.state_dict(); }, {"Undeclared"}));
}

struct alignas(128) Aligned : nn::Module {
  Tensor& gain = parameter("gain", ones({1}));
};

TEST(ModuleTraps, NeighboursInMemoryAreNoMembers) {
  const std::array<nn::Linear, 2> side_by_side = {nn::Linear(1, 1), nn::Linear(1, 1)};
  EXPECT_EQ(side_by_side[0].parameter_count(), 2);
  const std::unique_ptr<nn::Module> aligned = std::make_unique<Aligned>();
  EXPECT_EQ(aligned->parameter_count(), 1);
}

struct CapturesThis : nn::Module {
  double k = 3;
  nn::Sequential& layers = add("layers", nn::Sequential(nn::Sequential([this](const Tensor& x) { return x * k; })));
  Tensor operator()(const Tensor& x) const { return layers(x); }
};

struct CapturesValues : nn::Module {
  double k = 3;
  Tensor& gain = parameter("gain", ones({}));
  nn::Sequential& layers = add("layers", nn::Sequential([k = k, &g = gain](const Tensor& x) { return x * k * g; }));
  Tensor operator()(const Tensor& x) const { return layers(x); }
};

struct KeepsInPlace : nn::Module {
  CapturesThis& child = add("child", std::make_unique<CapturesThis>());
  nn::ModuleList<CapturesThis>& list =
      add("list", nn::ModuleList<CapturesThis>(1, [](int64_t) { return CapturesThis(); }));
};

TEST(ModuleTraps, ALambdaNeverHoldsAMovedModule) {
  EXPECT_TRUE(throws([] { nn::Sequential{CapturesThis()}; }, {"CapturesThis", "`this`", "make_unique"}));
  EXPECT_EQ(CapturesThis()(ones({})).item(), 3);
  EXPECT_EQ(nn::Sequential(CapturesValues())(ones({})).item(), 3);
  KeepsInPlace first;
  const KeepsInPlace moved = std::move(first);
  EXPECT_EQ(moved.list[0](moved.child(ones({}))).item(), 9);
}

TEST(ModuleTraps, WhatIsAssignedToAParameterLearns) {
  nn::Linear fc(2, 10, {.bias = false});
  fc.weight = 0.01 * randn({2, 10}).transpose();
  fc.bias = zeros({10});
  const Tensor before = fc.weight.detach().clone();
  nn::SGD optimizer(fc.parameters(), {.lr = 1});
  fc(ones({2})).sum().backward();
  optimizer.step();
  EXPECT_TRUE(close(fc.weight, before - 1, 1e-6) && same(fc.bias, -ones({10})));

  // Other weights may stand in for a while. A copy of the handle is no parameter.
  const Tensor own = fc.weight;
  Tensor handle = fc.weight;
  handle = zeros({1});
  EXPECT_FALSE(handle.requires_grad());
  fc.weight = 2 * own;
  EXPECT_TRUE(same(grad({fc(ones({2})).sum()}, {own})[0], full_like(own, 2)));
  fc.weight = own;
  fc.weight = ones({10, 2});
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"replaced", "[10, 2]", "copy_"}));
  fc.weight = own;
  optimizer.step();

  fc.freeze();
  fc.weight = ones({10, 2});
  EXPECT_FALSE(fc.weight.requires_grad());
  EXPECT_TRUE(throws([&] { fc.weight = arange(3); }, {"int64", "floating"}));
}

TEST(ModuleTraps, LoadingNothingIsAnError) {
  nn::Linear fc(2, 2);
  EXPECT_TRUE(throws(
      [&] {
        fc.load_state_dict({{"fc.weight", ones({2, 2})}}, false);
      },
      {"no name matches", "fc.weight"}));
  EXPECT_TRUE(throws([&] { fc.assign_state_dict({}, false); }, {"is empty"}));
  EXPECT_EQ(fc.load_state_dict({{"bias", ones({2})}}, false).missing.size(), 1);
}

struct Classifier : nn::Module {
  nn::Sequential& body = add("body", nn::Sequential(nn::Linear(2, 4), nn::ReLU(), [](const Tensor& x) { return x; }));
  nn::Linear* middle = &add("middle", nn::Linear(4, 4));
  nn::Linear& head = add("head", nn::Linear(4, 1000));
  Tensor operator()(const Tensor& x) const { return head((*middle)(body(x))); }
};

TEST(Replace, KeepsTheNameThePlaceAndTheMode) {
  Classifier model;
  nn::SGD early(model.parameters(), {});
  model.eval();
  model.replace(model.head, nn::Linear(4, 3));
  model.replace(model.middle, nn::LoraLinear(std::move(*model.middle), 1));
  model.body.replace(1, nn::Dropout(0.5));
  std::string names;
  for (const auto& [name, parameter] : model.named_parameters()) names.append(name).append(" ");
  EXPECT_EQ(names,
            "body.0.weight body.0.bias middle.weight middle.bias middle.lora_a middle.lora_b head.weight head.bias ");
  const Tensor x = randn({50, 2});
  EXPECT_EQ(model(x).shape(), Shape({50, 3}));
  EXPECT_TRUE(same(model(x), model(x)));
  EXPECT_TRUE(throws([&] { early.step(); }, {"replaced"}));

  nn::Linear stranger(1, 1);
  EXPECT_TRUE(throws([&] { model.replace(stranger, nn::Linear(1, 1)); }, {"no part of this Classifier"}));
  EXPECT_TRUE(throws([&] { model.replace(*model.middle, nn::Linear(4, 4)); }, {"LoraLinear", "pointer"}));
  EXPECT_TRUE(throws([&] { model.body.replace(-1, nn::ReLU()); }, {"plain function"}));
  EXPECT_TRUE(throws([&] { model.body.replace(3, nn::ReLU()); }, {"no layer 3"}));
}

}  // namespace
}  // namespace flashgrad::test
