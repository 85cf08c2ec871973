#include <flashgrad/nn/batches.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Batching);

Tensor epoch_of(const Batches<Tensor>& range) {
  Tensors parts;
  for (const Tensor& part : range) parts.push_back(part);
  EXPECT_EQ(std::ssize(parts), range.size());
  return cat(parts);
}

TEST_P(Batching, CutsTheFirstDimensionInOrder) {
  const Tensor xs = randn({7, 2, 3}, on()), ys = arange(7, {uint8});
  int64_t first = 0;
  for (auto [x, y] : batches({xs, ys}, 3)) {
    EXPECT_TRUE(same_bits(x, slice(xs, 0, first, first + 3)));
    EXPECT_TRUE(same_bits(y, slice(ys, 0, first, first + 3)));
    EXPECT_EQ(x.device(), device());
    EXPECT_EQ(y.device(), cpu);
    first += 3;
  }
  EXPECT_EQ(first, 9);
  EXPECT_TRUE(same(epoch_of(batches(xs, 3, {.drop_last = true})), slice(xs, 0, 0, 6)));
  EXPECT_TRUE(same(epoch_of(batches(xs, INT64_MAX)), xs));
  EXPECT_EQ(batches({xs}, 7).size(), 1);
  EXPECT_EQ(batches({xs}, 8, {.drop_last = true}).size(), 0);
  const auto none = batches({slice(xs, 0, 0, 0)}, 3, {.shuffle = true});
  EXPECT_TRUE(none.begin() == none.end());
}

TEST_P(Batching, ShufflesTheTensorsAlikeAndOwnsWhatItUses) {
  const Tensor xs = arange(20, on());
  Tensors seen;
  for (auto& [x, y] : batches({xs, 2 * xs}, 6, {.shuffle = true})) {
    EXPECT_TRUE(same(y, 2 * x));
    seen.push_back(clone(x));
    zero_(x);
  }
  for (const Tensors& whole : batches(Tensors{xs}, 20)) zero_(whole.at(0));
  EXPECT_TRUE(same(xs, arange(20)));
  EXPECT_FALSE(same(cat(seen), xs));
  EXPECT_TRUE(same(sort(cat(seen)).values, xs));
}

TEST_P(Batching, ShufflesAnewForEachEpochAndRepeatsBySeed) {
  const auto three_epochs = [](Device where, const Generator& generator) {
    const Tensor xs = arange(20, {.device = where});
    const BatchOptions options = {.shuffle = true, .generator = generator};
    const auto kept = batches(xs, 6, options);
    return stack({epoch_of(kept), epoch_of(kept), epoch_of(batches(xs, 6, options))});
  };
  manual_seed(5);
  const Tensor orders = three_epochs(device(), default_generator());
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(same(select(orders, 0, i), select(orders, 0, (i + 1) % 3)));
  EXPECT_TRUE(same(three_epochs(cpu, Generator(5)), orders));
  EXPECT_FALSE(same(three_epochs(cpu, Generator(6)), orders));
}

TEST(Batches, RefuseBadArguments) {
  const Tensor xs = zeros({4, 2});
  EXPECT_TRUE(throws([&] { batches({xs, zeros({5})}, 2); }, {"batches", "[4, 2] and [5]"}));
  EXPECT_TRUE(throws([&] { batches({xs}, 0); }, {"batches", "at least 1, not 0"}));
  EXPECT_TRUE(throws([&] { batches({xs, Tensor()}, 2); }, {"batches", "undefined"}));
  EXPECT_TRUE(throws([&] { batches(zeros({}), 2); }, {"batches", "no dimensions"}));
  EXPECT_TRUE(throws([&] { batches(Tensors(), 2); }, {"batches", "at least one tensor"}));
}

}  // namespace
}  // namespace flashgrad::test
