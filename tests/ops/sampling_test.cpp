// sample_logits, against the plain way of doing it in float64.
#include <numeric>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(SampleLogits);

/// Each class's probability, once the options have cut the unlikely ones.
std::vector<double> probabilities(const std::vector<float>& logits, const SamplingOptions& options) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return logits[i]; });
  if (options.top_k > 0) order.resize(std::min<size_t>(options.top_k, order.size()));
  const auto weight = [&](size_t i) { return std::exp((double{logits[i]} - logits[order[0]]) / options.temperature); };
  double total = 0, kept = 0;
  for (const size_t i : order) total += weight(i);
  std::vector<double> all(logits.size());
  for (size_t i = 0; i < order.size() && kept < options.top_p * total; ++i) kept += all[order[i]] = weight(order[i]);
  for (double& each : all) each /= kept;
  return all;
}

void expect_draws_by_the_probabilities(const Tensor& logits, const SamplingOptions& options) {
  const int64_t rows = logits.size(0);
  const Tensor seeds = arange(rows, {.device = logits.device()}) * 7 - 3;
  const auto drawn = sample_logits(logits, seeds, options).to_vector<int64_t>();
  for (int64_t row = 0; row < rows; ++row) {
    const std::vector<double> shares = probabilities(select(logits, 0, row).to_vector<float>(), options);
    const double uniform = rand({}, {float64}, Generator(row * 7 - 3)).item();
    const double before = std::accumulate(shares.begin(), shares.begin() + drawn[row], 0.0);
    EXPECT_GT(shares.at(drawn[row]), 0);
    EXPECT_GT(uniform, before - 1e-6);
    EXPECT_LT(uniform, before + shares[drawn[row]] + 1e-6);
  }
}

TEST_P(SampleLogits, DrawsByTheProbabilitiesThatTheOptionsLeave) {
  manual_seed(0);
  const std::vector<SamplingOptions> all_options = {{},
                                                    {.temperature = 0.5},
                                                    {.temperature = 1e300},
                                                    {.top_k = 1},
                                                    {.temperature = 4, .top_k = 3},
                                                    {.top_k = 9999},
                                                    {.top_p = 0.7501},
                                                    {.top_p = 1e-300},
                                                    {.temperature = 2, .top_k = 30, .top_p = 0.6001}};
  for (const SamplingOptions& options : all_options) {
    SCOPED_TRACE(testing::Message() << options.temperature << " " << options.top_k << " " << options.top_p);
    for (const DType dtype : {bfloat16, float16, float32, float64}) {
      // Whole numbers make ties, and the rows are cut from longer ones.
      const Tensor tied = narrow(round(randn({6, 50}, on(dtype)) * 2), 1, 1, 45);
      expect_draws_by_the_probabilities(masked_fill(tied, tied == -1, -INFINITY), options);
    }
    expect_draws_by_the_probabilities(randn({emulated() ? 1 : 20, 2500}, on(bfloat16)) * 3, options);
  }
}

TEST_P(SampleLogits, TakesTheFirstOfTheHighestAtTemperatureZero) {
  const Tensor logits = tensor({-3.F, -0.F, 0.F, -INFINITY, 1.F, 2.F, -5.F, 2.F}, {2, 4}, on());
  const Tensor seeds = zeros({2}, on(int32));
  EXPECT_TRUE(same(sample_logits(logits, seeds, {.temperature = 0}), tensor({1, 1})));
  EXPECT_TRUE(same(sample_logits(logits + arange(4, on()) / 8, seeds, {.temperature = 1e-320}), tensor({2, 3})));
}

TEST_P(SampleLogits, MarksRowsThatAreNotFinite) {
  const Tensor logits =
      tensor({0.F, NAN, -NAN, 0.F, INFINITY, 0.F, -INFINITY, -INFINITY, -INFINITY, 0.F}, {5, 2}, on());
  for (const double temperature : {0, 1}) {
    EXPECT_TRUE(same(sample_logits(logits, zeros({5}, on(int64)), {temperature}), tensor({-1, -1, -1, -1, 1})));
  }
}

TEST(SampleLogitsErrors, NameWhatIsWrong) {
  const Tensor logits = zeros({2, 3}), seeds = zeros({2}, {int64});
  EXPECT_TRUE(throws([&] { sample_logits(zeros({2, 0}), seeds); }, {"sample_logits", "[2, 0]"}));
  EXPECT_TRUE(throws([&] { sample_logits(logits, zeros({3}, {int64})); }, {"a seed for each row"}));
  EXPECT_TRUE(throws([&] { sample_logits(logits, zeros({2})); }, {"integers"}));
  EXPECT_TRUE(throws([&] { sample_logits(logits, seeds, {.temperature = NAN}); }, {"temperature"}));
  EXPECT_TRUE(throws([&] { sample_logits(logits, seeds, {.top_k = -1}); }, {"top_k"}));
  EXPECT_TRUE(throws([&] { sample_logits(logits, seeds, {.top_p = 0}); }, {"top_p"}));
}

}  // namespace
}  // namespace flashgrad::test
