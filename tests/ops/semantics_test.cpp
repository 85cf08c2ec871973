// What the op table cannot say: type promotion, which ops share memory, and the laws of random ops.
#include <cmath>
#include <numeric>
#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Promotion);

TEST(Sorting, IsStableWhereValuesDifferOnlyInTheirLastBits) {
  std::mt19937_64 random(1);
  for (const int64_t count : {33, 1000, 20000, 40000}) {
    std::vector<int64_t> values(count);
    for (int64_t& value : values) value = (static_cast<int64_t>(random() % 7) - 3) * (int64_t{1} << 50) + random() % 50;
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return values[i]; });
    for (const DType dtype : {int64, float64}) {
      const Tensor x = to(tensor(values, {count}), dtype);
      EXPECT_EQ(argsort(x).to_vector<int64_t>(), order);
      for (const int64_t k : {5, 33})
        EXPECT_EQ(topk(x, k, 0, false).indices.to_vector<int64_t>(), std::vector(order.begin(), order.begin() + k));
    }
  }
}

TEST(Sorting, SplitsLongRowsWhateverTheirKeysHaveInCommon) {
  manual_seed(1);
  for (const int64_t rows : {1, 2}) {
    const Shape shape{rows, 40000};
    const Tensor few = randint(0, 3, shape), outlier = arange(40000) == 7;
    for (const Tensor& x : {rand(shape, {float64}), randn(shape), ones(shape), few, randint(-1000, 70000, shape),
                            masked_fill(few, outlier, 1e15), 1 + rand(shape, {float64}) * 1e-9}) {
      const std::vector<double> values = to(select(x, 0, rows - 1), float64).to_vector<double>();
      std::vector<int64_t> order(values.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return values[i]; });
      EXPECT_EQ(select(argsort(x, 1, true), 0, rows - 1).to_vector<int64_t>(), order);
    }
  }
}

TEST(Indexing, TellsAReversedRunFromOneThatOnlyEndsAsSuch) {
  const Tensor x = arange(0, 40, 1, {int64});
  for (const int64_t first : {39, 36}) {
    std::vector<int64_t> order(37);
    std::iota(order.rbegin(), order.rend(), first - 36);
    EXPECT_EQ(index_select(x, 0, tensor(order, {37})).to_vector<int64_t>(), order);
    std::swap(order[3], order[20]);
    EXPECT_EQ(index_select(x, 0, tensor(order, {37})).to_vector<int64_t>(), order);
  }
  EXPECT_THROW(index_select(x, 0, arange(40, 3, -1, {int64})), Error);
  EXPECT_THROW(index_select(x, 0, arange(35, -2, -1, {int64})), Error);
}

TEST(PromotionTable, IsTheSameInAnyOrderAndLosesNoKind) {
  const std::array all = {boolean, uint8, uint16, int32, int64, bfloat16, float16, float32, float64};
  for (const DType a : all) {
    EXPECT_EQ(detail::promote(a, a), a);
    for (const DType b : all) {
      const DType both = detail::promote(a, b);
      EXPECT_EQ(detail::promote(b, a), both);
      EXPECT_EQ(is_floating(both), is_floating(a) || is_floating(b));
      for (const DType c : all) EXPECT_EQ(detail::promote(both, c), detail::promote(a, detail::promote(b, c)));
    }
  }
}

TEST_P(Promotion, FollowsPyTorch) {
  const auto vector = [](DType dtype) { return ones({2}, on(dtype)); };
  const auto scalar = [](DType dtype) { return ones({}, on(dtype)); };
  const struct {
    Operand a;
    Operand b;
    DType product;
  } rows[] = {
      {vector(float32), vector(float64), float64},
      {vector(bfloat16), vector(float32), float32},
      {vector(bfloat16), vector(int64), bfloat16},
      {vector(float16), vector(bfloat16), float32},
      {vector(float16), vector(int64), float16},
      {vector(float16), scalar(float32), float16},
      {vector(int32), vector(int64), int64},
      {vector(uint8), vector(int32), int32},
      {vector(boolean), vector(uint8), uint8},
      {vector(boolean), vector(boolean), boolean},
      {vector(bfloat16), 1.0, bfloat16},
      {vector(int64), 1.0, float32},
      {vector(uint8), 1, uint8},
      {vector(boolean), 1, int64},
      {vector(boolean), true, boolean},
      {vector(float32), scalar(float64), float32},
      {vector(int32), scalar(int64), int32},
      {vector(int64), scalar(float64), float64},
      {scalar(bfloat16), scalar(float64), float64},
      {scalar(bfloat16), 1.0, bfloat16},
  };
  for (const auto& [a, b, dtype] : rows) {
    SCOPED_TRACE(to_string(a.tensor));
    EXPECT_EQ((a * b).dtype(), dtype);
    EXPECT_EQ((b * a).dtype(), dtype);
    EXPECT_EQ((a / b).dtype(), is_floating(dtype) ? dtype : float32);
    EXPECT_EQ((a < b).dtype(), boolean);
    EXPECT_EQ(mean(to(a * b, float64)).item(), 1);
  }
}

TEST_P(Promotion, GivesEachGradientItsInputsDtype) {
  const Tensor narrow = full({2}, 3, on(bfloat16, true));
  const Tensor wide = full({2}, 5, on(float64, true));
  backward(sum(narrow * wide) + sum(cat({narrow, wide})) + sum(to(wide, float32)));
  EXPECT_EQ(narrow.grad().dtype(), bfloat16);
  EXPECT_EQ(wide.grad().dtype(), float64);
  EXPECT_TRUE(same(narrow.grad(), full({2}, 6)));
  EXPECT_TRUE(same(wide.grad(), full({2}, 5)));
}

TEST_P(Promotion, KeepsLargeIntegersExact) {
  constexpr int64_t large = (int64_t{1} << 60) + 1;
  const Tensor x = tensor({large - 1, large}, {2}, on(int64));
  EXPECT_EQ(select(x + 2, 0, 1).item<int64_t>(), large + 2);
  EXPECT_EQ(sum(x).item<int64_t>(), 2 * large - 1);
  EXPECT_EQ(select(cumsum(x, 0), 0, 1).item<int64_t>(), 2 * large - 1);
  EXPECT_EQ(max(x).item<int64_t>(), large);
  EXPECT_EQ(argmax(x).item<int64_t>(), 1);
  EXPECT_EQ(sum(x == large).item<int64_t>(), 1);
  EXPECT_EQ(arange(large, large + 1, 1, on(int64)).item<int64_t>(), large);
  EXPECT_EQ(min(clamp(x, large)).item<int64_t>(), large);
}

TEST_P(Promotion, ComparesNarrowIntegersWithAnyNumber) {
  const Tensor ids = tensor({0, 44, 255}, {3}, on(uint8));
  EXPECT_EQ(sum(ids == 300).item(), 0);
  EXPECT_EQ(sum(ids > -1).item(), 3);
  EXPECT_EQ(sum(ids).item(), 299);
  EXPECT_TRUE(same(embedding(ids, unsqueeze(arange(256, on()), 1)), unsqueeze(ids, 1)));
}

TEST_P(Promotion, ComparesRealsWithANumberInTheirOwnDtype) {
  for (const DType dtype : {bfloat16, float16, float32, float64})
    EXPECT_TRUE((full({}, 0.1, on(dtype)) == 0.1).item<bool>());
}

TEST_P(Promotion, SumsNarrowRealsWidely) {
  const Tensor x = ones({4096}, on(bfloat16, true));
  EXPECT_EQ(sum(x).item(), 4096);
  EXPECT_EQ(mean(x).item(), 1);
  EXPECT_EQ(select(cumsum(x, 0), 0, -1).item(), 4096);
  EXPECT_EQ(scatter_add(zeros({1}, like(x)), 0, zeros({4096}, on(int64)), x).item(), 4096);
  const Tensor one = ones({1}, on(bfloat16, true));
  EXPECT_EQ(grad({sum(index_select(one, 0, zeros({4096}, on(int64))))}, {one})[0].item(), 4096);
}

TEST(Sum, OfManyFloatsKeepsItsDigits) {
  const Tensor x = expand(full({1}, 0.1), {1 << 22});
  EXPECT_TRUE(close(mean(x), full({}, 0.1), 1e-6));
  EXPECT_TRUE(close(mean(reshape(x, {-1, 2}), 0), full({2}, 0.1), 1e-6));
}

TEST(Views, ShareMemoryAndCopiesDoNot) {
  const Tensor x = zeros({2, 3});
  const Tensors views = {
      reshape(x, {3, 2}), flatten(x),         unflatten(x, 1, {3, 1}), unsqueeze(x, 0), squeeze(x),
      permute(x, {1, 0}), transpose(x),       expand(x, {2, 2, 3}),    slice(x, 1, 1),  select(x, 0, 1),
      narrow(x, 1, 1, 1), unfold(x, 1, 2, 1), split(x, 1)[1],          contiguous(x),   detach(x)};
  const Tensors copies = {clone(x),
                          flatten(transpose(x)),
                          x + 0,
                          cat({x}),
                          stack({x}),
                          pad(x, {0, 0}),
                          repeat(x, {1, 1}),
                          flip(x, Shape{}),
                          floor(x),
                          sum(unsqueeze(x, 0), 0),
                          pow(x, 1),
                          repeat_interleave(x, 1, 0),
                          max_pool2d(unsqueeze(x, 0), 1)};
  fill_(x, 1);
  for (size_t i = 0; i < views.size(); ++i) EXPECT_EQ(min(views[i]).item(), 1) << "view " << i;
  for (size_t i = 0; i < copies.size(); ++i) EXPECT_EQ(max(copies[i]).item(), 0) << "copy " << i;
}

TEST(Allclose, NeedsEqualShapesAndNearValues) {
  const Tensor x = tensor({1.0, -100.0, HUGE_VAL});
  EXPECT_TRUE(allclose(x * (1 + 5e-6), x));
  EXPECT_FALSE(allclose(x * (1 + 5e-5), x));
  EXPECT_TRUE(allclose(x + 0.01, x, 0, 0.02));
  EXPECT_FALSE(allclose(ones({3}), ones({1})));
  EXPECT_FALSE(allclose(full({}, NAN), full({}, NAN)));
  EXPECT_FALSE(allclose(ones({}), full({}, HUGE_VAL)));
}

constexpr int64_t draws = 20000;

// Every class's count is within five standard deviations of what its probability predicts.
testing::AssertionResult distributed_as(const Tensor& ids, const std::vector<double>& probabilities) {
  std::vector<double> counts(probabilities.size());
  for (const int64_t id : ids.to_vector<int64_t>()) ++counts.at(id);
  for (size_t id = 0; id < counts.size(); ++id) {
    const double expected = probabilities[id] * static_cast<double>(ids.numel());
    if (std::abs(counts[id] - expected) > 5 * std::sqrt(expected * (1 - probabilities[id]))) {
      return testing::AssertionFailure() << id << " came " << counts[id] << " times, not about " << expected;
    }
  }
  return testing::AssertionSuccess();
}

// The op table shows that a GPU draws the same numbers.
TEST(Random, UniformNumbersFillTheirRangeEvenlyAndIndependently) {
  const Tensor pairs = floor(rand({2, draws}) * 4);
  EXPECT_TRUE(distributed_as(select(pairs, 0, 0) * 4 + select(pairs, 0, 1), std::vector(16, 1.0 / 16)));
  for (const DType dtype : {bfloat16, float16}) EXPECT_LT(max(rand({draws}, {dtype})).item(), 1);
  EXPECT_TRUE(distributed_as(randint(-2, 5, {draws}) + 2, std::vector(7, 1.0 / 7)));
  EXPECT_TRUE(
      distributed_as(floor_divide(randint(0, int64_t{3} << 40, {draws}), int64_t{1} << 40), std::vector(3, 1.0 / 3)));
}

TEST(Random, NormalNumbersHaveTheRightTails) {
  const Tensor bands = clamp(floor(randn({10 * draws})), -4, 3) + 4;
  EXPECT_TRUE(distributed_as(bands, {0.00135, 0.0214, 0.13591, 0.34134, 0.34134, 0.13591, 0.0214, 0.00135}));
}

TEST(Random, PermutationsHoldEachNumberOnceAndAnywhere) {
  EXPECT_TRUE(same(sort(randperm(1000)).values, arange(1000)));
  Tensors firsts(1000);
  for (Tensor& first : firsts) first = select(randperm(4), 0, 0);
  EXPECT_TRUE(distributed_as(stack(firsts), std::vector(4, 0.25)));
}

TEST(Random, MultinomialFollowsItsWeights) {
  const Tensor weights = tensor({0.0, 2.0, 0.0, 6.0, 2.0, 0.0});
  EXPECT_TRUE(distributed_as(multinomial(weights, draws, true), {0, 0.2, 0, 0.6, 0.2, 0}));
  const Tensor pairs = multinomial(expand(weights, {draws, 6}), 2);
  EXPECT_TRUE(distributed_as(select(pairs, 1, 0), {0, 0.2, 0, 0.6, 0.2, 0}));
  EXPECT_TRUE(distributed_as(select(pairs, 1, 1), {0, 0.35, 0, 0.3, 0.35, 0}));
  EXPECT_FALSE(any(select(pairs, 1, 0) == select(pairs, 1, 1)).item<bool>());
}

TEST(Random, DropoutKeepsItsShareAndTheMean) {
  const Tensor kept = dropout(ones({draws}), 0.25);
  EXPECT_TRUE(distributed_as(kept > 0, {0.25, 0.75}));
  EXPECT_TRUE(close(max(kept), full({}, 1 / 0.75), 1e-6));
}

TEST(Random, AGeneratorRepeatsItsOwnSequence) {
  const Generator generator(7);
  const Tensor first = randn({8}, {}, generator);
  const Generator::State saved = generator.state();
  const Tensor second = randn({8}, {}, generator);
  EXPECT_FALSE(same(second, first));
  EXPECT_EQ(default_generator().state().draws, 0);
  generator.set_state(saved);
  EXPECT_TRUE(same(randn({8}, {}, generator), second));
  manual_seed(7);
  EXPECT_TRUE(same(randn({8}), first));
  EXPECT_FALSE(same(randn({8}, {}, Generator(8)), first));
}

}  // namespace
}  // namespace flashgrad::test
