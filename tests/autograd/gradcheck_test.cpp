#include <flashgrad/gtest.h>
#include <gtest/gtest-spi.h>

#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

/// An op of x [4, 4] and a wrong backward for it. bench/peers/gradcheck.py gives the same ones to PyTorch.
struct Planted {
  const char* name;
  double scale;  ///< of x
  Tensor (*forward)(const Tensor& x);
  Tensor (*backward)(const Tensor& g, const Tensor& x);
  const char* diagnosis;
};

#define PLANT(name, scale, forward, backward, diagnosis)                                                       \
  {                                                                                                            \
    name, scale, [](const Tensor& x) -> Tensor { return forward; },                                            \
        []([[maybe_unused]] const Tensor& g, [[maybe_unused]] const Tensor& x) -> Tensor { return backward; }, \
        diagnosis                                                                                              \
  }

Tensor mixer() { return sin(reshape(arange(16, {float64}), {4, 4})); }

// clang-format off
const Planted planted[] = {
    PLANT("ignores what comes in", 1, sum(x * x), 2 * x, "not linear"),
    PLANT("squares it", 1, x * 3, 3 * g * g, "not linear"),
    PLANT("drops its sign", 1, sin(x), abs(g) * cos(x), "not linear"),
    PLANT("keeps only its sign", 1, sin(x), sign(g) * cos(x), "not linear"),
    PLANT("rectifies it", 1, relu(x), relu(g) * (x > 0), "not linear"),
    PLANT("clips it", 1, exp(x), clamp(g, -5, 5) * exp(x), "not linear"),
    PLANT("flushes it when tiny", 1, exp(x), where(abs(g) < 1e-12, 0, g) * exp(x), "not linear"),
    PLANT("normalises it", 1, x * 2, 2 * g / (norm(g) + 1e-300), "not linear"),
    PLANT("takes its maximum for its sum", 1, expand(sum(x), {3}), max(g) * ones_like(x), "not linear"),
    PLANT("divides by it", 1, sum(sin(x)), where(g == 0, 0, cos(x) / g), "not linear"),
    PLANT("overwrites it", 1, x * 2, clone(mul_(g, 2)), ""),
    PLANT("wrong sign", 1, cos(x), g * sin(x), "the sign is wrong"),
    PLANT("wrong sign of a tiny slope", 1, x * 1e-8, g * -1e-8, "the sign is wrong"),
    PLANT("zero at huge inputs", 1e11, x * 2, g * 0, "gives 0 for each"),
    PLANT("halved at tiny inputs", 1e-6, x * x, g * x, "factor of 0.5"),
    PLANT("forgets to divide a mean", 1, mean(x), g * ones_like(x), "factor of 16"),
    PLANT("a thousandth off", 1, exp(x), g * exp(x) * 1.0005, "factor of 1.0005"),
    PLANT("a constant term", 1, sum(x * x), g * (2 * x + 0.25), "term of 0.25"),
    PLANT("transposed", 1, sum(x * mixer()), g * transpose(mixer()), "transposed"),
    PLANT("a transpose is missing", 1, matmul(x, mixer()), matmul(g, mixer()), "transpose is missing"),
    PLANT("cumsum not reversed", 1, cumsum(x, 1), cumsum(g, 1), "transpose is missing"),
    PLANT("flip not undone", 1, flip(x, 0), g, "differ"),
    PLANT("softmax without its sum", 1, softmax(x), g * softmax(x), "differ"),
    PLANT("softmax with its diagonal alone", 1, softmax(x), g * softmax(x) * (1 - softmax(x)), "gives 0 for each"),
    PLANT("centring taken for a constant", 1, x - mean(x), g, "differ"),
    PLANT("the output for the input", 1, tanh(x), g * (1 - x * x), "differ"),
    PLANT("one branch of two", 1, leaky_relu(x, 1e-6), g * (x > 0), "gives 0 for each"),
    PLANT("straight through a clamp", 1, clamp(x, -0.5, 0.5), g, "does not depend"),
    PLANT("the exact gelu for the tanh form", 1, gelu(x),
          g * (0.5 + 0.5 * erf(x * 0.7071067811865476) + x * exp(-0.5 * x * x) * 0.3989422804014327), "differ"),
    PLANT("a stray epsilon", 1e-2, sqrt(x * x + 1e-8), g * x / sqrt(x * x + 2e-8), "differ"),
    PLANT("the wrong correction", 1, var(x), g * 2 * (x - mean(x)) / 16, "factor of 0.9375"),
    PLANT("the last element left out", 1, x * 2, 2 * g * (reshape(arange(16), x.shape()) < 15), "1 of "),
    PLANT("rounded to bfloat16", 1, exp(x), g * to(to(exp(x), bfloat16), float64), "differ"),
    PLANT("NaN behind a guard", 1, sqrt(relu(x)), g * (x > 0) * 0.5 / sqrt(relu(x)), "not finite"),
    PLANT("a tiny term left out", 1, x * 1e-6 + sin(x) * 1e-7, g * 1e-6, "differ"),
    PLANT("the wrong dimension", 1, sum(x, 0), expand(unsqueeze(g, 1), x.shape()), "differ"),
};
// clang-format on

Tensor leaf(const Tensor& x) { return detach(to(x, float64)).set_requires_grad(); }

GradcheckResult check(const Planted& fault, bool quick) {
  const auto op = [&](const Tensors& in) {
    return custom_op(
        fault.name, in, [&] { return fault.forward(in[0]); },
        [&](const Backward& pass) { return Tensors{fault.backward(pass.grad(), pass.saved(0))}; });
  };
  return gradcheck(op, {leaf(1.5 * fault.scale * cos(reshape(arange(16, {float64}), {4, 4}) * 2.4))}, {.quick = quick});
}

TEST(Gradcheck, PassesNoPlantedFaultAndSaysWhatItIs) {
  static_assert(std::size(planted) >= 30);
  for (const Planted& fault : planted) {
    SCOPED_TRACE(fault.name);
    const GradcheckResult result = check(fault, false);
    EXPECT_FALSE(result);
    EXPECT_NE(result.message.find(fault.diagnosis), std::string::npos) << result.message;
    EXPECT_FALSE(check(fault, true));
  }
}

TEST(Gradcheck, AllowsForTheOutputsRounding) {
  for (int seed = 0; seed < 3; ++seed) {
    manual_seed(seed);
    FG_EXPECT_GRADCHECK([](const Tensors& x) { return sum(x[0] * x[0]); }, {leaf(10 * randn({1000}))});
    const Tensor labels = randint(0, 10, {256});
    FG_EXPECT_GRADCHECK([&](const Tensors& x) { return cross_entropy(x[0], labels, {.reduction = Reduction::sum}); },
                        {leaf(randn({256, 10}))});
  }
}

TEST(Gradcheck, CopesWithAPoleAMaskAndAKink) {
  FG_EXPECT_GRADCHECK([](const Tensors& x) { return log(x[0]); }, {leaf(tensor({1e-4, 3.0}))});
  const Tensor hidden = tensor({0, 1, 0}) == 1;
  FG_EXPECT_GRADCHECK([&](const Tensors& x) { return log_softmax(masked_fill(x[0], hidden, -INFINITY)); },
                      {leaf(randn({2, 3}))});
  const GradcheckResult kink = gradcheck([](const Tensors& x) { return relu(x[0]); }, {leaf(tensor({0.0}))});
  EXPECT_TRUE(kink) << kink.message;
  EXPECT_EQ(kink.undecided, 1);
}

TEST(Gradcheck, SaysThatAFunctionDoesNotRepeat) {
  const Generator own(1);
  const auto noisy = [&](const Tensors& x) { return x[0] * rand({3}, {float64}, own); };
  EXPECT_NE(gradcheck(noisy, {leaf(ones({3}))}).message.find("not deterministic"), std::string::npos);
}

struct Network : nn::Module {
  nn::Linear& first = add("first", nn::Linear(3, 6));
  nn::Linear& second = add("second", nn::Linear(6, 5));
  nn::Linear& third = add("third", nn::Linear(5, 2));
  bool cut = false;

  Tensor operator()(const Tensor& x) const {
    const Tensor hidden = relu(first(x));
    return third(relu(second(cut ? detach(hidden) : hidden)));
  }
};

TEST(Gradcheck, PassesAReluNetworkOnAHundredSeeds) {
  for (int seed = 0; seed < 100; ++seed) {
    manual_seed(seed);
    Network network;
    network.to(float64);
    FG_EXPECT_GRADCHECK(network, {leaf(randn({4, 3}))}, {.quick = seed % 4 == 0}) << "\nseed " << seed;
  }
}

TEST(Gradcheck, NamesAModulesParameterInItsAssertion) {
  manual_seed(0);
  Network network;
  network.to(float64);
  network.cut = true;
  const Tensor x = randn({8, 3}, {float64});
  EXPECT_NONFATAL_FAILURE(FG_EXPECT_GRADCHECK(network, {x}), "first.weight, element [");
}

TEST(Gradcheck, FindsOneWrongElementOfManyInFewCalls) {
  int calls = 0;
  const auto doubled = [&](int64_t wrong) {
    return [&calls, wrong](const Tensors& x) {
      ++calls;
      return custom_op(
          "double", x, [&] { return x[0] * 2; },
          [wrong](const Backward& pass) { return Tensors{pass.grad() * (2 + (arange(20'000) == wrong))}; });
    };
  };
  const Tensor x = leaf(randn({20'000}));
  FG_EXPECT_GRADCHECK(doubled(-1), {x}, {.quick = true});
  EXPECT_LT(calls, 20);
  EXPECT_NE(gradcheck(doubled(12'345), {x}, {.quick = true}).message.find("element [12345]"), std::string::npos);
}

TEST(Gradcheck, AHugeOutputExcusesNoErrorInTheOthers) {
  const Tensor x = randn({40}, {.dtype = float64, .requires_grad = true}), index = arange(40);
  // The sine, with the slope of its last element times `factor`, and the slope `flat` claimed for an output that has
  // none.
  const auto sine = [&](const Tensor& in, double factor, double flat) {
    const Tensor is_flat = index == 38;
    return custom_op(
        "sine", {in}, [=] { return where(is_flat, 0, sin(in)); },
        [=](const Backward& pass) {
          const Tensor slope = cos(pass.saved(0));
          return Tensors{pass.grad() * where(is_flat, flat, where(index == 39, factor * slope, slope))};
        });
  };
  for (const bool quick : {true, false}) {
    for (const auto& each : {std::pair(1, -1e15), {30, -1e300}}) {
      const int masked = each.first;
      const double mask = each.second;
      SCOPED_TRACE(testing::Message() << "quick " << quick << ", " << masked << " of " << mask);
      const auto passes = [&](double factor, double flat, bool adds) {
        const auto function = [&](const Tensors& in) {
          const Tensor y = sine(in[0], factor, flat);
          return where(index < masked, adds ? y + mask : full_like(y, mask), y);
        };
        return gradcheck(function, {x}, {.quick = quick}).passed;
      };
      for (const bool adds : {false, true}) {
        EXPECT_TRUE(passes(1, 0, adds));
        EXPECT_FALSE(passes(-1, 0, adds)) << "a wrong sign";
        EXPECT_FALSE(passes(1, 1, adds)) << "a slope where there is none";
      }
    }
  }
}

}  // namespace
}  // namespace flashgrad::test
