#include "testing.h"

namespace flashgrad::test {
namespace {

Tensor variable(std::initializer_list<double> values) { return tensor(values, {-1}, {float64, cpu, true}); }

/// A sanitizer's larger frames would overflow the stack on a shorter chain.
constexpr int chain_length = sanitized ? 100'000 : 1'000'000;

Tensor long_chain(const Tensor& x) {
  Tensor total = x;
  for (int i = 0; i < chain_length; ++i) total = total + x;
  return total;
}

TEST(Engine, DifferentiatesAndDestroysAMillionAdditions) {
  const Tensor x = variable({1});
  backward(long_chain(x));
  EXPECT_EQ(x.grad().item(), chain_length + 1);
}

TEST(Engine, DestroysALongChainOfSavedTensorsThatWasNeverDifferentiated) {
  const int64_t before = memory_stats(cpu).used_bytes;
  {
    Tensor x = variable({1});
    for (int i = 0; i < 50'000; ++i) x = sin(tanh(x));
  }
  EXPECT_EQ(memory_stats(cpu).used_bytes, before);
}

TEST(Engine, SumsOverEveryPath) {
  const Tensor a = variable({1});
  const Tensor b = a + a;
  backward(b + b);
  EXPECT_EQ(a.grad().item(), 4);
}

TEST(Engine, GivesEachLeafAGradientOfItsOwn) {
  const Tensor a = variable({1, 2});
  const Tensor b = variable({3, 4});
  const Tensor seed = tensor({5.0, 6.0}, {2}, {float64});
  backward(a + b, {.grad_outputs = {seed}});
  backward(sum(a));
  EXPECT_TRUE(same(a.grad(), tensor({6, 7})));
  EXPECT_TRUE(same(b.grad(), tensor({5, 6})));
  EXPECT_TRUE(same(seed, tensor({5, 6})));
}

TEST(Engine, AddsWithinAGradientOnlyIfNobodyElseHoldsIt) {
  using Branch = std::function<Tensor(const Tensor&)>;
  const Branch frozen_layer = [](const Tensor& x) { return linear(x, tensor({0, 2, 3, 0}, {2, 2}, {float64})); };
  const Branch rows = [](const Tensor& x) { return embedding(tensor({1, 1}), x); };
  for (const auto& [branch, expected] :
       {std::pair(frozen_layer, tensor({7, 4, 15, 10}, {2, 2})), std::pair(rows, tensor({1, 2, 7, 10}, {2, 2}))}) {
    const Tensor x = ones({2, 2}, {float64, cpu, true});
    const Tensor seed = tensor({1, 2, 3, 4}, {2, 2}, {float64});
    const Tensor y = x + branch(x);
    for (const bool again : {true, false}) {
      EXPECT_TRUE(same(grad({y}, {x}, {.grad_outputs = {seed}, .retain_graph = again})[0], expected));
      EXPECT_TRUE(same(seed, tensor({1, 2, 3, 4}, {2, 2})));
    }
  }
}

TEST(Engine, NamesTheOpWhoseSavedTensorChangedThroughAView) {
  const Tensor factor = ones({2}, {float64});
  const Tensor loss = sum(variable({1, 2}) * factor);
  fill_(select(factor, 0, 1), 5);
  EXPECT_TRUE(throws([&] { backward(loss); }, {"mul", "changed in place"}));
}

TEST(Engine, RefusesASecondPassUnlessTheGraphIsRetained) {
  const Tensor x = variable({3});
  const Tensor loss = x * x;
  backward(loss, {.retain_graph = true});
  backward(loss);
  EXPECT_EQ(x.grad().item(), 12);
  EXPECT_TRUE(throws([&] { backward(loss); }, {"already freed", "retain_graph"}));
}

TEST(Engine, FreesSavedTensorsAsItGoes) {
  const Tensor x = ones({1024}, {.requires_grad = true});
  const int64_t before = memory_stats(cpu).used_bytes;
  const Tensor loss = sum(tanh(tanh(tanh(x))));
  backward(loss);
  EXPECT_LT(memory_stats(cpu).used_bytes - before, 2 * 4096);
}

TEST(Engine, RecordsNothingUnderNoGradOrAfterDetach) {
  const Tensor x = variable({2});
  {
    const NoGrad no_grad;
    EXPECT_FALSE((x * x).requires_grad());
  }
  backward(x * detach(x));
  EXPECT_EQ(x.grad().item(), 2);
}

TEST(Engine, NamesItsMisuse) {
  const Tensor x = variable({1, 2});
  EXPECT_TRUE(throws([&] { backward(x * 2); }, {"[2]", "grad_outputs"}));
  EXPECT_TRUE(throws([&] { backward(ones({})); }, {"requires a gradient"}));
  EXPECT_TRUE(throws([&] { backward(x * 2, {.grad_outputs = {ones({3})}}); }, {"[3]", "[2]"}));
  EXPECT_TRUE(throws([&] { add_(x, 1); }, {"add_", "NoGrad"}));
  EXPECT_TRUE(throws([&] { grad({sum(x)}, {variable({1})}); }, {"input 0", "allow_unused"}));
}

TEST(Grad, ReturnsGradientsOfLeavesAndInteriorTensorsAndStoresNone) {
  const Tensor x = variable({2});
  const Tensor other = variable({5});
  const Tensor y = x * x;
  const Tensors grads = grad({y * other}, {x, y, variable({1})}, {.allow_unused = true});
  EXPECT_EQ(grads[0].item(), 20);
  EXPECT_EQ(grads[1].item(), 5);
  EXPECT_FALSE(grads[2].defined());
  EXPECT_FALSE(x.grad().defined() || other.grad().defined());
}

TEST(Grad, GoesToHigherOrders) {
  const Tensor x = variable({2});
  Tensor y = x * x * x * x;
  for (const double expected : {32, 48, 48, 24}) {
    y = grad({y}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(y.item(), expected);
  }
}

TEST(Hooks, SeeAndReplaceTheWholeGradientUntilRemoved) {
  const Tensor x = variable({1});
  const HookHandle doubling = register_hook(x, [](const Tensor& grad) { return grad * 2; });
  std::vector<double> seen;
  register_post_accumulate_hook(x, [&](const Tensor& leaf) { seen.push_back(leaf.grad().item()); });
  const Tensor y = x * 3;
  register_hook(y, [&](const Tensor& grad) {
    seen.push_back(grad.item());
    return Tensor();
  });
  backward(y + y + x);
  doubling.remove();
  backward(x * 1);
  EXPECT_EQ(seen, (std::vector<double>{2, 14, 15}));
}

TEST(Anomaly, NamesTheFirstOpToMakeANan) {
  const DetectAnomaly detect;
  EXPECT_TRUE(throws([] { exp(log(variable({-1}))); }, {"anomaly", "log made"}));
  EXPECT_TRUE(throws([] { backward(sqrt(variable({0})) * 0); }, {"anomaly", "backward of sqrt"}));
}

Tensor cube(const Tensor& x, double slope_factor) {
  return custom_op(
      "cube", {x}, [&] { return x * x * x; },
      [=](const Backward& pass) { return Tensors{pass.grad() * slope_factor * square(pass.saved(0))}; });
}

TEST(Gradcheck, PassesARightGradientAndRestoresItsInputs) {
  const Tensor x = variable({0.5, -2});
  EXPECT_TRUE(gradcheck([](const Tensors& in) { return dropout(cube(in[0], 3), 0.1); }, {x}));
  EXPECT_TRUE(same(x, tensor({0.5, -2.0})));
}

TEST(Gradcheck, NamesTheInputTheElementAndBothValues) {
  const auto result =
      gradcheck([](const Tensors& in) { return in[0] + cube(in[1], 2); }, {variable({1, 1}), variable({0, 2})});
  EXPECT_FALSE(result);
  EXPECT_EQ(result.message,
            "gradcheck: input 1, element [1], for output element [1]: backward gives 8, finite differences give 12\n"
            "  input 1: 1 of 4 entries differ, and backward is off by a constant factor of 0.666667");
}

TEST(Gradcheck, NoticesACutGraphAndRefusesFloat32) {
  EXPECT_FALSE(gradcheck([](const Tensors& in) { return detach(in[0]); }, {variable({1})}));
  EXPECT_TRUE(throws(
      [] { std::ignore = gradcheck([](const Tensors& in) { return in[0]; }, {ones({1}, {.requires_grad = true})}); },
      {"input 0", "float32"}));
}

TEST(CustomOp, IsHeldToItsContract) {
  const Tensor x = variable({1, 2});
  const auto returning = [&](const Tensors& grads) {
    backward(custom_op(
        "mine", {x}, [&] { return sum(x); }, [&](const Backward&) { return grads; }));
  };
  EXPECT_TRUE(throws([&] { returning({}); }, {"mine", "0 gradients for 1 inputs"}));
  EXPECT_TRUE(throws([&] { returning({ones({3})}); }, {"mine", "[3]", "[2]"}));
  const Tensor by_hand =
      record(detach(x), {"by_hand", {x}, {}, [](const Backward& pass) { return Tensors{pass.grad()}; }});
  EXPECT_TRUE(throws([&] { grad({sum(by_hand)}, {x}, {.create_graph = true}); }, {"by_hand", "higher-order"}));
}

FG_DEVICE_SUITE(Checkpoint);

TEST_P(Checkpoint, GivesTheSameGradientsWithDropoutInLessMemory) {
  const Tensor x = randn({32, 32}, on());
  const Tensor weight = randn({32, 32}, on(float32, true));
  const auto block = [&](const Tensors& in) {
    Tensor y = in[0];
    for (int i = 0; i < 3; ++i) y = tanh(dropout(linear(layer_norm(y), weight, {}, Activation::gelu), 0.3));
    return Tensors{y};
  };
  const auto run = [&](bool checkpointed) {
    manual_seed(1);
    const int64_t before = memory_stats(device()).used_bytes;
    const Tensor loss = sum(checkpointed ? checkpoint(block, checkpoint(block, {x}))[0] : block(block({x}))[0]);
    const int64_t held = memory_stats(device()).used_bytes - before;
    const Tensor first = grad({loss}, {weight}, {.retain_graph = true})[0];
    EXPECT_TRUE(same(grad({loss}, {weight})[0], first));
    return std::tuple(first, held, default_generator().state().draws);
  };
  const auto [plain_grad, plain_bytes, plain_draws] = run(false);
  const auto [grad, bytes, draws] = run(true);
  EXPECT_TRUE(same(grad, plain_grad));
  EXPECT_EQ(draws, plain_draws);
  EXPECT_LT(4 * bytes, plain_bytes);
}

TEST_P(Checkpoint, NoticesAFunctionThatChanges) {
  int runs = 0;
  const auto fickle = [&](const Tensors& in) { return Tensors{runs++ == 0 ? exp(in[0]) : exp(exp(in[0]))}; };
  const Tensor y = checkpoint(fickle, {ones({}, on(float32, true))})[0];
  EXPECT_TRUE(throws([&] { backward(y); }, {"checkpoint", "something else"}));
}

}  // namespace
}  // namespace flashgrad::test
