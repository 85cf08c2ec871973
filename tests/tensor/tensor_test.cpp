#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Storage);

TEST_P(Storage, HoldsValuesOfEveryDtype) {
  for (const DType dtype : {uint8, uint16, int32, int64, bfloat16, float16, float32, float64}) {
    const Tensor x = tensor({0, 1, 2, 3, 4, 200}, {2, -1}, on(dtype));
    EXPECT_EQ(x.shape(), (Shape{2, 3}));
    EXPECT_EQ(x.dtype(), dtype);
    EXPECT_EQ(x.device(), device());
    EXPECT_EQ(transpose(x).to_vector<int>(), (std::vector<int>{0, 3, 1, 4, 2, 200}));
  }
  const std::vector<bool> truths = {true, false, true};
  EXPECT_EQ(tensor(truths, {3}, {.device = device()}).to_vector<bool>(), truths);
}

TEST_P(Storage, KeepsLargeIntegersExact) {
  const int64_t large = (int64_t{1} << 60) + 1;
  EXPECT_EQ((full({}, large, on(int64)) + 2).item<int64_t>(), large + 2);
}

TEST_P(Storage, RoundsToTheNearestEvenBFloat16) {
  const Tensor x = to(tensor({1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1.1p-8, HUGE_VAL, double{NAN}}, {-1}, on()), bfloat16);
  EXPECT_TRUE(same(x, tensor({1.0, 1 + 0x1p-6, 1 + 0x1p-7, HUGE_VAL, double{NAN}}), nan_matches));
}

TEST_P(Storage, HoldsEveryFloat16AndRoundsToTheNearestEven) {
  // The value of each pattern of bits, up to the one that would be 65,536 and is infinity.
  const auto value_of = [](int bits) {
    return bits < 1024 ? std::ldexp(bits, -24) : std::ldexp(1024 + bits % 1024, bits / 1024 - 25);
  };
  constexpr int infinity = 31 * 1024;
  std::vector<double> given = {HUGE_VAL, 1e10, NAN};
  std::vector<double> expected = {HUGE_VAL, HUGE_VAL, NAN};
  for (int bits = 0; bits < infinity; ++bits) {
    for (const double part : {0.0, 0.499, 0.5, 0.501}) {
      given.push_back(std::lerp(value_of(bits), value_of(bits + 1), part));
      const int nearest = bits + (part == 0.5 ? bits % 2 : part > 0.5 ? 1 : 0);
      expected.push_back(nearest == infinity ? HUGE_VAL : value_of(nearest));
    }
  }
  for (const int sign : {1, -1}) {
    const Tensor x = to(tensor(given, {-1}, on(float32)) * sign, float16);
    EXPECT_TRUE(same(to(x, float32), tensor(expected) * sign, nan_matches));
  }
}

TEST_P(Storage, IsSharedWithViews) {
  const Tensor x = zeros({3, 4}, on());
  fill_(slice(select(transpose(x), 0, 1), 0, 0, to_end, 2), 7);
  EXPECT_EQ(x.to_vector(), (std::vector<float>{0, 7, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0}));
}

TEST_P(Storage, CopiesBetweenOverlappingViews) {
  const Tensor x = arange(5, on());
  copy_(slice(x, 0, 1), slice(x, 0, 0, -1));
  EXPECT_EQ(x.to_vector(), (std::vector<float>{0, 0, 1, 2, 3}));
  EXPECT_TRUE(throws([&] { fill_(expand(x, {2, 5}), 1); }, {"fill_", "share memory"}));
}

TEST_P(Storage, CrossesDevicesFromAnyLayout) {
  const Tensor source = transpose(reshape(arange(6.0), {2, 3}));
  const Tensor target = zeros({2, 3, 2}, on(float64));
  copy_(target, source);
  EXPECT_TRUE(same(select(target, 0, 1), source));
}

TEST_P(Storage, MayHaveNoElementsOrNoDimensions) {
  const Tensor none = ones({0, 3}, on(float32, true));
  EXPECT_EQ(sum(none).item(), 0);
  EXPECT_TRUE(std::isnan(mean(none).item()));
  backward(sum(none * 2));
  EXPECT_EQ(none.grad().shape(), (Shape{0, 3}));

  const Tensor one = full({}, 3.0, on(float32, true));
  backward(one * one);
  EXPECT_EQ(one.grad().dim(), 0);
  EXPECT_EQ(one.grad().item(), 6);
}

TEST_P(Storage, IsGivenBack) {
  const int64_t before = memory_stats(device()).used_bytes;
  reset_peak_memory(device());
  empty({1 << 18}, on());
  EXPECT_EQ(memory_stats(device()).used_bytes, before);
  EXPECT_GE(memory_stats(device()).peak_bytes, before + (1 << 20));
}

TEST_P(Storage, TooLargeForMemoryIsRefused) {
  EXPECT_THROW(empty({1 << 22, 1 << 22}, on()), OutOfMemory);
  EXPECT_TRUE(throws([] { empty({1 << 22, 1 << 22}, on()); }, {"out of memory", "64.0 TiB"}));
  EXPECT_THROW(empty({1 << 30, 1 << 30, 1 << 30}, on()), OutOfMemory);
}

TEST(Float32, ExpIsAccurateOverItsWholeRange) {
  const Tensor x = linspace(-86.5, 88.7, 20001);
  EXPECT_LT(max(abs(to(exp(x), float64) / exp(to(x, float64)) - 1)).item(), 3e-7);
  EXPECT_TRUE(same(exp(tensor({-HUGE_VAL, -1e30, -200.0, 0.0, 89.0, HUGE_VAL, double{NAN}})),
                   tensor({0.0, 0.0, 0.0, 1.0, HUGE_VAL, HUGE_VAL, double{NAN}}), nan_matches));
}

TEST(Tensor, NamesItsMisuse) {
  EXPECT_TRUE(throws([] { Tensor().shape(); }, {"undefined"}));
  EXPECT_TRUE(throws([] { zeros({2, -3}); }, {"negative", "[2, -3]"}));
  EXPECT_TRUE(throws([] { zeros({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"at most 8"}));
  EXPECT_TRUE(throws([] { zeros({2}).item(); }, {"item", "[2]"}));
  EXPECT_TRUE(throws([] { zeros({2}).size(1); }, {"dimension 1", "[2]"}));
  EXPECT_TRUE(throws([] { zeros({2}).span<double>(); }, {"float32", "float64"}));
  EXPECT_TRUE(throws([] { arange(2).set_requires_grad(); }, {"floating", "int64"}));
  EXPECT_TRUE(throws([] { zeros({2}).set_grad(zeros({3})); }, {"set_grad", "[2]", "[3]"}));
}

TEST(Tensor, SaysWhyThereIsNoGpu) {
  if (cuda_available()) GTEST_SKIP() << "there is a GPU";
  EXPECT_EQ(best_device(), cpu);
  EXPECT_TRUE(throws([] { zeros({1}, {.device = cuda}); }, {"not available", cuda_status().reason}));
}

TEST(Tensor, PrintsReadably) {
  EXPECT_EQ(to_string(tensor({1.0, -2.5, 30.0, 4.0}, {2, 2})),
            "[[ 1.0000, -2.5000],\n [30.0000,  4.0000]] (float32 [2, 2] on cpu)");
  EXPECT_EQ(to_string(arange(2000)), "[   0,    1,    2, ..., 1997, 1998, 1999] (int64 [2000] on cpu)");
  EXPECT_EQ(to_string(ones({}, {.requires_grad = true})), "1.0 (float32 [] on cpu, requires grad)");
  EXPECT_EQ(to_string(tensor({true, false})), "[ true, false] (bool [2] on cpu)");
  EXPECT_EQ(to_string(zeros({0, 2})), "[] (float32 [0, 2] on cpu)");
}

TEST(Generator, ContinuesFromTwoIntegers) {
  const Generator first(7);
  randn({3}, {}, first);
  const Generator second;
  second.set_state(first.state());
  EXPECT_TRUE(same(randn({5}, {}, first), randn({5}, {}, second)));
  EXPECT_EQ(default_generator().state().draws, 0U);
}

}  // namespace
}  // namespace flashgrad::test
