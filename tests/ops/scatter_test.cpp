// What the op table leaves open about the ops that write by index, and about nonzero.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Scatter);

/// One item at a time, for a table [size, width] and items [count, width].
std::vector<double> scattered_by_loop(const Tensor& x, const Tensor& index, const Tensor& source,
                                      std::string_view how) {
  std::vector<double> table = x.to_vector<double>();
  const auto rows = index.to_vector<int64_t>();
  const auto items = source.to_vector<double>();
  const int64_t width = x.size(1);
  for (int64_t i = 0; i < source.numel(); ++i) {
    double& entry = table[rows[i] * width + i % width];
    entry = how == "sum" ? entry + items[i] : how == "amax" ? std::max(entry, items[i]) : items[i];
  }
  return table;
}

TEST_P(Scatter, MatchesALoopAtEveryWidthAndThreadCount) {
  manual_seed(0);
  const int threads_before = num_threads();
  const int64_t count = device() == cpu ? 3001 : 151;
  for (const int threads : device() == cpu ? std::vector{1, 2, 5} : std::vector{threads_before}) {
    set_num_threads(threads);
    for (const int64_t width : {1, 3, 8, 21}) {
      const Tensor x = randint(-99, 99, {7, width}, on()), source = randint(-99, 99, {count, width}, on());
      const Tensor rows = expand(randint(0, 6, {count, 1}, on(int64)), source.shape());
      for (const Tensor& index : {rows, randint(0, 6, source.shape(), on(int64))}) {
        EXPECT_EQ(scatter(x, 0, index, source).to_vector<double>(), scattered_by_loop(x, index, source, "last"));
        for (const char* how : {"sum", "amax"}) {
          EXPECT_EQ(scatter_reduce(x, 0, index, source, how).to_vector<double>(),
                    scattered_by_loop(x, index, source, how));
        }
        // Each item is its own number, so the result tells which ones won.
        const Tensor numbers = reshape(arange(source.numel(), on()), source.shape()).set_requires_grad();
        const Tensor winners = scatter(x, 0, index, numbers);
        EXPECT_TRUE(same(grad({sum(winners)}, {numbers})[0], gather(winners, 0, index) == numbers));
      }
    }
  }
  set_num_threads(threads_before);
}

TEST_P(Scatter, KeepsEveryDtype) {
  const Tensor index = tensor({2, 0, 2}, {3}, on(int32));
  for (const DType dtype : {uint8, uint16, int32, int64, bfloat16, float16, float32, float64}) {
    const Tensor x = tensor({1, 2, 3}, {3}, on(dtype)), source = tensor({4, 5, 6}, {3}, on(dtype));
    const auto expect = [&](const Tensor& result, const std::vector<int>& values) {
      EXPECT_EQ(result.dtype(), dtype);
      EXPECT_EQ(result.to_vector<int>(), values) << name(dtype);
    };
    expect(scatter(x, 0, index, source), {5, 2, 6});
    expect(scatter(x, 0, index, 7), {7, 2, 7});
    expect(index_add(x, 0, index, source, 2), {11, 2, 23});
    expect(scatter_reduce(x, 0, index, source, "prod"), {5, 2, 72});
    expect(scatter_reduce(x, 0, index, source, "mean", {.include_self = false}), {5, 2, 5});
    expect(scatter_reduce(x, 0, index, source, "amin", {.include_self = false}), {5, 2, 4});
  }
  const Tensor truths = tensor({1, 0, 1}, {3}, on(boolean));
  EXPECT_EQ(scatter(truths, 0, index, false).to_vector<int>(), std::vector({0, 0, 0}));
  EXPECT_EQ(index_add(truths, 0, index, truths).to_vector<int>(), std::vector({1, 0, 1}));
  EXPECT_EQ(scatter_reduce(truths, 0, index, truths, "prod").to_vector<int>(), std::vector({0, 0, 1}));
}

TEST_P(Scatter, AnElementThatIsLeftOutTakesNoShareOfATie) {
  const Tensor x = zeros({2}, on(float32, true)), source = zeros({2}, on(float32, true));
  const Tensor largest = scatter_reduce(x, 0, zeros({2}, on(int64)), source, "amax", {.include_self = false});
  const Tensors gradients = grad({sum(largest)}, {x, source});
  EXPECT_EQ(gradients[0].to_vector(), std::vector({0.0F, 1.0F}));
  EXPECT_EQ(gradients[1].to_vector(), std::vector({0.5F, 0.5F}));
}

TEST(ScatterProduct, HasSecondDerivativesAtZeros) {
  // The places get no zero, one, two, two of which one is its own, and three.
  const Tensor index = tensor({0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4});
  const Tensor x = tensor({2.0, 3.0, -1.5, 0.0, 0.5}, {5}, {float64}).set_requires_grad();
  const Tensor source =
      tensor({1.5, 0.0, 2.0, 0.0, 0.0, 3.0, 0.0, -2.0, 0.0, 0.0, 0.0}, {11}, {float64}).set_requires_grad();
  const auto product = [&](const Tensors& in) { return scatter_reduce(in[0], 0, index, in[1], "prod"); };
  const auto gradients = [&](const Tensors& in) {
    const GradMode recording(true);
    return cat(grad({sum(product(in))}, in, {.create_graph = true}));
  };
  EXPECT_TRUE(gradcheck(product, {x, source}));
  EXPECT_TRUE(gradcheck(gradients, {x, source}));
  EXPECT_TRUE(throws(
      [&] {
        grad({sum(gradients({x, source}))}, {source}, {.create_graph = true});
      },
      {"scatter_reduce", "more than two factors are 0"}));
}

TEST_P(Scatter, NamesAnIndexOutOfRange) {
  const Tensor x = zeros({3, 8}, on()), source = ones({2, 8}, on());
  for (const int64_t bad : {-1, 3}) {
    const Tensor rows = tensor({int64_t{0}, bad}, {2}, on(int64)), index = expand(unsqueeze(rows, 1), {2, 8});
    const std::string cause = "index " + std::to_string(bad) + " is out of range";
    EXPECT_TRUE(throws([&] { return scatter(x, 0, index, source).to_vector(); }, {"scatter:", cause}));
    EXPECT_TRUE(throws([&] { return index_add(x, 0, rows, source).to_vector(); }, {"index_add:", cause}));
    EXPECT_TRUE(
        throws([&] { return scatter_reduce(x, 0, index, source, "amax").to_vector(); }, {"scatter_reduce:", cause}));
  }
}

TEST(ScatterErrors, NameTheCause) {
  const Tensor x = zeros({3, 2}), index = zeros({4, 2}, {int64}), source = ones({4, 2}), rows = zeros({4}, {int64});
  EXPECT_TRUE(throws([&] { return scatter(x, 0, rows, 1); }, {"scatter:", "[4]", "rank of [3, 2]"}));
  EXPECT_TRUE(throws([&] { return scatter(x, 0, source, 1); }, {"scatter:", "float32"}));
  EXPECT_TRUE(throws([&] { return scatter(x, 0, index, x); }, {"scatter:", "does not fit within the source [3, 2]"}));
  EXPECT_TRUE(throws([&] { return scatter(x, 0, index, index); }, {"scatter:", "dtypes differ"}));
  EXPECT_TRUE(throws([&] { return scatter(to(x, uint8), 0, index, 256); }, {"scatter:", "uint8 cannot hold 256"}));
  EXPECT_TRUE(throws([&] { return scatter_reduce(x, 0, index, source, "max"); },
                     {"scatter_reduce:", "\"amax\"", "not \"max\""}));
  EXPECT_TRUE(
      throws([&] { return scatter_reduce(x > 0, 0, index, source > 0, "mean"); }, {"scatter_reduce:", "bools"}));
  EXPECT_TRUE(throws([&] { return index_add(x, 0, index, source); }, {"index_add:", "one dimension"}));
  EXPECT_TRUE(throws([&] { return index_add(x, 0, rows, x); }, {"index_add:", "a source [4, 2], not [3, 2]"}));
  EXPECT_TRUE(throws([&] { return index_add(index, 0, rows, index, 0.5); }, {"index_add:", "alpha", "int64"}));
  EXPECT_TRUE(throws([&] { return index_add(full({}, 1.0), 0, rows, full({}, 1.0)); }, {"index_add:", "4 indices"}));
}

}  // namespace
}  // namespace flashgrad::test
