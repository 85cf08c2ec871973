// What keeps its meaning while ops wait in a queue.
#include <flashgrad/kernels/profiler.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

bool fuses(const std::function<void()>& work) {
  const Profiler profiler;
  work();
  return std::ranges::any_of(profiler.entries(), [](const auto& entry) { return entry.name.starts_with("fused"); });
}

TEST(FusionScope, IsOnInACapturedStepUnlessTurnedOff) {
  const Tensor x = randn({4, 8});
  CapturedStep step([](const Tensor& a) { return tanh(a * 2); });
  EXPECT_FALSE(fuses([&] { return tanh(x * 2); }));
  EXPECT_TRUE(fuses([&] { step(x); }));
  const Fusion off(false);
  EXPECT_FALSE(fuses([&] { step(x); }));
}

TEST(FusionScope, ErrorsNameTheOpThatWasCalled) {
  const Fusion fusion;
  const Tensor x = ones({2, 3}, {.requires_grad = true}) * 2;
  EXPECT_TRUE(throws([&] { return x * ones({4}); }, {"mul", "[2, 3]", "[4]"}));
  const DetectAnomaly detect;
  EXPECT_TRUE(throws([&] { return exp(log(-x)); }, {"anomaly", "log"}));
  EXPECT_TRUE(throws([&] { backward(sum(sqrt(x - x) * 0)); }, {"anomaly", "backward of sqrt"}));
}

TEST(FusionScope, LackOfMemoryCostsOnlyWhatDependsOnIt) {
  Tensor unrelated, huge, dependent;
  const Tensor running = ones({3});
  const auto queue_all = [&] {
    const Fusion fusion;
    huge = full({int64_t{1} << 50}, 1.0);
    dependent = narrow(huge, 0, 0, 3) * 2;
    add_(running, dependent);
    unrelated = ones({3}) * 2;
  };
  EXPECT_THROW(queue_all(), OutOfMemory);
  const Fusion fusion;
  EXPECT_TRUE(same(unrelated + running, full({3}, 3)));
  EXPECT_THROW(dependent.to_vector(), OutOfMemory);
  EXPECT_THROW(dependent + 1, OutOfMemory);
}

TEST(FusionScope, KeepsNoLargeTensorAliveForASmallResult) {
  const Tensor small = ones({4}), total = zeros({64, 1024});
  const auto peak_in_tensors = [&](const std::function<Tensor()>& work) {
    reset_peak_memory(cpu);
    const int64_t before = memory_stats(cpu).peak_bytes;
    const Fusion fusion;
    Tensors logged;
    for (int step = 0; step < 20; ++step) logged.push_back(work());
    return (memory_stats(cpu).peak_bytes - before) / (4 * total.numel());
  };
  const auto used = [](const Tensor& x) { return rms_norm(x + 1), x; };
  EXPECT_LE(peak_in_tensors([&] { return used(small * select(flatten(randn(total.shape())), 0, 0)); }), 2);
  const auto part_of_saved = [&] {
    const Tensor x = randn(total.shape(), {.requires_grad = true});
    square(x);
    return used(select(detach(x), 1, 0) * 100);
  };
  EXPECT_LE(peak_in_tensors(part_of_saved), 2);
  Tensor sum_so_far;
  const auto add_unfused_batch = [&] {
    if (!sum_so_far.defined()) sum_so_far = zeros_like(total);
    const Tensor batch = [&] {
      const Fusion off(false);
      return randn(total.shape());
    }();
    return add_(sum_so_far, batch);
  };
  EXPECT_LE(peak_in_tensors(add_unfused_batch), 3);
}

TEST(FusionScope, AnExceptionLeavesEveryResultItsValue) {
  Tensor kept;
  const auto interrupted = [&] {
    const Fusion fusion;
    kept = ones({3}) * 2;
    return kept + ones({4});
  };
  EXPECT_TRUE(throws(interrupted, {"add"}));
  EXPECT_TRUE(same(kept, full({3}, 2)));
}

TEST(FusionScope, SpansSeeEveryWriteAtOnce) {
  const Tensor read = ones({4}), written = ones({4});
  const auto reader = read.span<const float>();
  const auto writer = written.span<float>();
  const Fusion fusion;
  mul_(read, 3);
  EXPECT_EQ(reader[0], 3);
  const Tensor doubled = written * 2;
  writer[0] = 5;
  EXPECT_TRUE(same(doubled, full({4}, 2)));
}

TEST(FusionScope, AChangeToASavedTensorIsStillNoticed) {
  const Fusion fusion;
  const Tensor x = ones({3}, {.requires_grad = true}), factor = ones({3}) * 2;
  const Tensor y = sum(x * factor);
  mul_(factor, 2);
  EXPECT_TRUE(throws([&] { backward(y); }, {"mul", "changed in place"}));
}

TEST(FusionScope, HigherOrdersAreTheSame) {
  const Tensor x = randn({3, 8}, {.requires_grad = true});
  const auto second = [&](bool on) {
    const Fusion fusion(on);
    const Tensor first = grad({sum(gelu(x) * mean(x * x, -1, true))}, {x}, {.create_graph = true})[0];
    return grad({sum(square(first))}, {x})[0];
  };
  EXPECT_TRUE(same_bits(second(true), second(false)));
}

TEST(FusionScope, LongChainsAndUnreadResultsStayInBoundedMemory) {
  const int ops = sanitized ? 5'000 : 100'000;
  const Tensor weight = eye(32);
  Tensor x = zeros({32, 32}), total = zeros({32, 32});
  reset_peak_memory(cpu);
  const int64_t before = memory_stats(cpu).peak_bytes;
  {
    const Fusion fusion;
    for (int i = 0; i < ops; ++i) x = x + 1;
    for (int i = 0; i < ops / 10; ++i) total = total + matmul(weight, weight);
    for (int i = 0; i < ops / 10; ++i) tanh(x * i);
  }
  // A kernel's scratch has space for each of its constants.
  EXPECT_LE(memory_stats(cpu).peak_bytes - before, 64 * 4 * x.numel());
  EXPECT_TRUE(same(x, full({32, 32}, ops)));
  EXPECT_TRUE(same(total, weight * (ops / 10)));
}

FG_DEVICE_SUITE(FusionOn);

TEST_P(FusionOn, ACapturedStepTakesInNoQueuedOpAndLeavesNone) {
  const Tensor offset = zeros({8}, on()), count = zeros({8}, on());
  Tensor inner;
  CapturedStep step([&](const Tensor& x) {
    add_(count, 1);
    inner = x * 2 + offset;
    return inner + 1;
  });
  const Fusion outer;
  for (int call = 1; call <= 4; ++call) {
    const Tensor count_before = count + 0;
    add_(offset, 10);
    EXPECT_TRUE(same(step(full({8}, 1.0 * call, on())), full({8}, 12 * call + 1)));
    EXPECT_TRUE(same(inner, full({8}, 12 * call)));
    EXPECT_TRUE(same(count_before, full({8}, call - 1)));
  }
}

}  // namespace
}  // namespace flashgrad::test
