// Runs alone, and on each rank under mpirun. Every rank works out for itself what one process would get.
#include <flashgrad/kernels/runtime/machine.h>
#include <flashgrad/nn/batches.h>
#include <unistd.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

using distributed::rank;
using distributed::Reduce;
using distributed::world_size;

// Before any test touches the GPU.
struct JoinJob : testing::Environment {
  void SetUp() override { distributed::init(); }
};
const auto* const join_job = testing::AddGlobalTestEnvironment(new JoinJob);

FG_DEVICE_SUITE(Ranks);

double sum_of_ranks() { return world_size() * (world_size() - 1) / 2.0; }

TEST(World, HasTheSizeThatWasLaunched) {
  const char* launched = std::getenv("FLASHGRAD_TEST_RANKS");
  EXPECT_EQ(std::to_string(world_size()), launched != nullptr ? launched : "1");
  EXPECT_EQ(distributed::all_reduce(rank()), sum_of_ranks());
  if (launched == nullptr) {
    EXPECT_EQ(read_file("/proc/self/maps").find("libmpi"), std::string::npos);
  }
}

TEST(World, SharesTheMemoryOfItsMachine) {
  const int64_t whole =
      std::min(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), detail::cgroup_allowance().memory_bytes);
  EXPECT_EQ(device_info(cpu).memory_bytes, std::min(whole / world_size(), detail::address_space()));
}

TEST_P(Ranks, CombineAndBroadcast) {
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    const auto own = [&] { return transpose(full({2, 3}, rank(), on(dtype))); };
    EXPECT_TRUE(same(distributed::all_reduce(own()), full({3, 2}, sum_of_ranks())));
    EXPECT_TRUE(same(distributed::all_reduce(own(), Reduce::mean), full({3, 2}, sum_of_ranks() / world_size())));
    EXPECT_TRUE(same(distributed::all_reduce(own(), Reduce::max), full({3, 2}, world_size() - 1)));
  }
  EXPECT_TRUE(same(distributed::broadcast(full({5}, rank() + 7, on(int64))), full({5}, 7)));
  EXPECT_TRUE(same(distributed::shard(arange(2 * world_size(), on(int64))), arange(2) + 2 * rank()));
}

TEST_P(Ranks, RefuseWhatCannotWork) {
  EXPECT_TRUE(throws([&] { distributed::all_reduce(ones({2}, on(int64))); }, {"all_reduce", "int64"}));
  EXPECT_TRUE(throws([&] { distributed::all_reduce(ones({2}, on(float32, true))); }, {"all_reduce", "gradient"}));
  EXPECT_TRUE(throws([&] { nn::DataParallel({}, {.bucket_bytes = 0}); }, {"bucket_bytes", "0"}));
  if (world_size() == 1) return;
  EXPECT_TRUE(throws([&] { distributed::shard(ones({world_size() + 1})); }, {"shard", "multiple"}));
  EXPECT_TRUE(throws([&] { nn::DataParallel({ones({rank() + 1}, on())}); }, {"DataParallel", "differ"}));
}

struct Model : nn::Module {
  nn::Linear& first = add("first", nn::Linear(5, 8));
  nn::Linear& shared = add("shared", nn::Linear(8, 8));
  nn::Linear& frozen = add("frozen", nn::Linear(8, 8));
  nn::Linear& last = add("last", nn::Linear(8, 1));

  Tensor loss(const Tensor& x) const {
    const auto layer = [this](const Tensors& in) { return Tensors{tanh(shared(in[0]))}; };
    const Tensor hidden = checkpoint(layer, checkpoint(layer, {first(x)}))[0];
    return mse_loss(last(frozen(hidden)), sin(sum(x, 1, true)));
  }
};

/// The parameters after some steps of two passes each, either spread over the ranks or not.
Tensor train(Device device, bool spread, int steps) {
  manual_seed(spread ? rank() : 0);
  Model model;
  model.to(device);
  model.frozen.freeze();
  std::optional<nn::DataParallel> parallel;
  if (spread) parallel.emplace(model.parameters(), nn::DataParallelOptions{.bucket_bytes = 200});
  nn::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 1});
  CapturedStep step(
      [&](const Tensor& a, const Tensor& b) {
        optimizer.zero_grad();
        backward(model.loss(a));
        spread ? parallel->backward(model.loss(b)) : backward(model.loss(b));
        optimizer.step();
      },
      {device});

  const Generator data(5);
  const auto batch = [&] {
    const Tensor global = randn({3 * world_size(), 5}, {}, data);
    return spread ? distributed::shard(global) : global;
  };
  for (int i = 0; i < steps; ++i) {
    const Tensor a = batch();
    step(a, batch());
  }
  Tensors values;
  for (const Tensor& parameter : model.parameters()) values.push_back(flatten(detach(parameter)));
  return cat(values);
}

TEST_P(Ranks, FollowOneProcess) {
  const int steps = emulated() ? 5 : 50;
  const Tensor spread = train(device(), true, steps);
  EXPECT_TRUE(close(spread, train(device(), false, steps), 1e-5));
  EXPECT_TRUE(same(spread, distributed::broadcast(clone(spread))));
}

TEST_P(Ranks, AverageAParameterThatOnlySomeUse) {
  const Tensors weights = {ones({3}, on(float32, true)), ones({3}, on(float64, true))};
  nn::DataParallel parallel(weights);
  parallel.backward(rank() == 0 ? sum(weights[0]) + sum(weights[1]) : sum(weights[0]));
  EXPECT_TRUE(same(weights[0].grad(), ones({3})));
  EXPECT_TRUE(close(weights[1].grad(), full({3}, 1.0 / world_size()), 1e-7));
}

TEST_P(Ranks, AllSkipAStepThatOverflowsOnOne) {
  const Tensor weight = ones({3}, on(float32, true));
  nn::DataParallel parallel(Tensors{weight});
  nn::SGD optimizer(Tensors{weight}, {.lr = 0.25});
  nn::LossScaler scaler(device(), {.initial_scale = 1024});
  for (const int factor : {rank() == 0 ? 1000 : 1, 1}) {
    optimizer.zero_grad();
    parallel.backward(scaler(sum(to(weight, float16) * factor)));
    optimizer.step_unless(scaler.unscale({weight}));
  }
  EXPECT_EQ(scaler.scale().item(), 512);
  EXPECT_TRUE(same(weight, full({3}, 0.75)));
}

TEST_P(Ranks, SendABucketBeforeBackwardHasFinished) {
  const Tensor early = ones({2, 4}, on(float64, true));
  const Tensor late = ones({3, 4}, on(float32, true));
  nn::DataParallel parallel({early, late});
  const Tensor hidden = exp(early);
  const Tensor loss = sum(linear(to(hidden, float32), late));

  // Sending starts with a copy into the bucket, which a profiler sees.
  const auto copies_before_the_last_layer = [&](const std::function<void()>& pass) {
    const Profiler profiler;
    int64_t copies = 0;
    const HookHandle hook = register_hook(hidden, [&](const Tensor& /*grad*/) {
      for (const ProfileEntry& entry : profiler.entries()) copies += entry.name == "copy float32" ? entry.calls : 0;
      return Tensor();
    });
    pass();
    hook.remove();
    late.set_grad({});
    return copies;
  };
  const int64_t plain = copies_before_the_last_layer([&] { backward(loss, {.retain_graph = true}); });
  const int64_t sending = copies_before_the_last_layer([&] { parallel.backward(loss); });
  EXPECT_EQ(sending > plain, std::getenv("FLASHGRAD_TEST_RANKS") != nullptr);
}

TEST_P(Ranks, ShareOutAnEpochInEqualNumbersOfBatches) {
  manual_seed(rank());
  const int64_t ranks = world_size();
  // The last batch is full, short, short by different amounts, or has too few examples to go round.
  for (const int64_t count : {6 * ranks, 4 * ranks, 4 * ranks + 1, 3 * ranks + 1, int64_t{1}}) {
    for (const bool drop_last : {false, true}) {
      const auto epoch = batches({eye(count, on())}, 3, {.shuffle = true, .drop_last = drop_last});
      const Tensor uses = zeros({count}, on());
      int64_t steps = 0;
      for (auto [rows] : epoch) {
        EXPECT_TRUE(rows.size(0) == 3 || (!drop_last && rows.size(0) > 0 && steps == epoch.size() - 1));
        add_(uses, distributed::all_reduce(sum(rows, 0)));
        ++steps;
      }
      const int64_t whole = count / (3 * ranks), rest = drop_last ? 0 : count % (3 * ranks);
      EXPECT_EQ(steps, whole + (rest > 0 ? 1 : 0));
      EXPECT_EQ(sum(uses > 0).item<int64_t>(), 3 * ranks * whole + rest);
      EXPECT_EQ(sum(uses).item<int64_t>(), 3 * ranks * whole + (rest > 0 ? std::max(rest, ranks) : 0));
    }
  }

  const Tensor own = arange(2 + rank(), on());
  if (rank() == 0) {
    EXPECT_TRUE(same(*batches(own, 2, {.shard = false}).begin(), own));
  }
  if (ranks > 1) {
    EXPECT_TRUE(throws([&] { batches(own, 2); }, {"batches", "ranks differ", ".shard = false"}));
  }
}

TEST_P(Ranks, DrawTheirOwnMasks) {
  const Tensor alone = dropout(ones({256}, on()), 0.5);
  manual_seed(0);
  const nn::DataParallel parallel({});
  EXPECT_EQ(static_cast<bool>(same(dropout(ones({256}, on()), 0.5), alone)), rank() == 0);
}

}  // namespace
}  // namespace flashgrad::test
