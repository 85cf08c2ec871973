// What PyTorch users write from memory either works or is an error: it never silently stops a model from learning.
#include "testing.h"

namespace flashgrad::test {
namespace {

void take_a_step(nn::Module& model, const Tensor& output) {
  output.sum().backward();
  nn::SGD(model.parameters(), {}).step();
}

struct PlainMember : nn::Module {
  nn::Linear a{2, 2};
};

struct InAVector : nn::Module {
  InAVector() { layers.emplace_back(2, 3); }
  nn::Linear& declared = add("declared", nn::Linear(2, 2));
  std::vector<nn::Linear> layers;
};

TEST(ModuleTraps, ALayerThatWasNeverAddedIsAnError) {
  PlainMember plain;
  EXPECT_TRUE(throws([&] { take_a_step(plain, plain.a(ones({2}))); }, {"never added", "add(", "freeze()"}));
  nn::ModuleList<InAVector> parent(1, [](int64_t) { return InAVector(); });
  const auto train = [&] { take_a_step(parent, parent[0].layers[0](parent[0].declared(ones({2})))); };
  EXPECT_TRUE(throws(train, {"never added"}));
  parent[0].layers[0].freeze();
  train();
}

struct PlainDropout : nn::Module {
  nn::Dropout drop{0.5};
};

TEST(ModuleTraps, ADropoutThatEvalMissesIsAnError) {
  const NoGrad no_grad;
  const nn::Dropout earlier;
  PlainDropout model;
  EXPECT_NO_THROW(model.drop(ones({4})));
  model.eval();
  EXPECT_TRUE(throws([&] { model.drop(ones({4})); }, {"Dropout", "never added", "train() or eval()"}));
  EXPECT_NO_THROW(nn::Sequential{nn::Dropout()}(earlier(ones({4}))));
  model.drop.eval();
  EXPECT_TRUE(same(model.drop(ones({4})), ones({4})));
}

struct Abstract : nn::Module {
  Abstract() { eval(); }
  nn::Linear& body = add("body", nn::Linear(2, 2));
  nn::Linear& head = add("head", nn::Linear(2, 2));
  virtual Tensor operator()(const Tensor& x) const = 0;
};

struct Student : Abstract {
  Tensor operator()(const Tensor& x) const override { return head(body(x)); }
};

TEST(ModuleTraps, OtherModulesNeedNoOptimizer) {
  const nn::Linear earlier(2, 2);
  Student student;
  nn::Linear in_eval_mode(2, 2), by_hand(2, 2), of_our_class(2, 2), later(2, 2);
  in_eval_mode.eval();
  const nn::SGD other({by_hand.bias}, {});
  EXPECT_NO_THROW(take_a_step(student, student(earlier(in_eval_mode(by_hand(ones({2})))))));
  EXPECT_NO_THROW(take_a_step(student.head, student(ones({2}))));
  EXPECT_NO_THROW(take_a_step(of_our_class, of_our_class(later(ones({2})))));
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
  const auto named = [] {
    return nn::Sequential([name = std::string("a")](const Tensor& x) { return x * name.size(); });
  };
  EXPECT_EQ(nn::Sequential(nn::Sequential(named(), nn::ReLU()), nn::ReLU())(ones({})).item(), 1);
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

struct TiedHead : nn::Module {
  nn::Embedding& tokens = add("tokens", nn::Embedding(3, 2));
  nn::Linear& head = add("head", nn::Linear(tokens.weight, {}));
  nn::Linear* absent = nullptr;
  Tensor& mean = buffer("mean", zeros({2}));
};

TEST(ModuleTraps, OnlyWhatHoldsAReplacedTensorRefuses) {
  const nn::Linear other(2, 3);
  const std::vector<std::function<void(TiedHead&)>> changes = {
      [&](TiedHead& model) { model.head.weight = other.weight; },
      [&](TiedHead& model) {
        model.head.weight = zeros({3, 2});
      },
      [&](TiedHead& model) { model.replace(model.head, nn::Linear(2, 5)); },
      [&](TiedHead& model) { model.replace(model.tokens, nn::Embedding(4, 2)); }};
  for (const auto& change : changes) {
    TiedHead model;
    nn::SGD early(model.parameters(), {});
    nn::MovingAverage average(model);
    change(model);
    EXPECT_TRUE(throws([&] { early.step(); }, {"replaced"}));
    EXPECT_TRUE(throws([&] { average.update(); }, {"tokens.weight", "replaced"}));
    nn::SGD(model.parameters(), {}).step();
    nn::MovingAverage(model).update();
  }

  TiedHead model;
  nn::SGD optimizer(model.parameters(), {});
  nn::MovingAverage average(model);
  model.mean = model.mean + 1;
  EXPECT_TRUE(throws([&] { average.update(); }, {"mean", "copy_"}));
  model.head.weight = other.weight.clone();
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"replaced"}));
  EXPECT_TRUE(throws([&] { model.replace(model.absent, nn::Linear(1, 1)); }, {"null"}));
}

TEST(ModuleTraps, AListKeepsASubclass) {
  const auto lora = [](int64_t) { return nn::LoraLinear(nn::Linear(1, 1), 1); };
  nn::ModuleList<nn::Linear> list(1, lora);
  list.push_back(lora(1));
  list.push_back({1, 1});
  EXPECT_TRUE(dynamic_cast<nn::LoraLinear*>(&list[0]) && dynamic_cast<nn::LoraLinear*>(&list[-2]));
  nn::Linear* last = &list[2];
  list.replace(last, nn::Linear(1, 4));
  EXPECT_EQ(list[2].weight.size(0), 4);
  EXPECT_TRUE(throws([&] { list[3]; }, {"ModuleList", "no layer 3 among 3"}));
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
  EXPECT_TRUE(throws([&] { model.replace(stranger, nn::Linear(1, 1)); }, {"not part of this Classifier"}));
  EXPECT_TRUE(throws([&] { model.replace(*model.middle, nn::Linear(4, 4)); }, {"LoraLinear", "pointer"}));
  EXPECT_TRUE(throws([&] { model.body.replace(-1, nn::ReLU()); }, {"plain function"}));
  EXPECT_TRUE(throws([&] { model.body.replace(3, nn::ReLU()); }, {"no layer 3"}));
}

}  // namespace
}  // namespace flashgrad::test
