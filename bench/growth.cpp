// Work that must grow in proportion to its size. A tenfold size should give a ratio near 10.
#include "bench.h"

namespace flashgrad::bench {
namespace {

double select_each_step(int64_t steps) {
  const Tensor x = randn({steps, 8, 16}, {.requires_grad = true});
  return median_ms(
      cpu,
      [&] {
        Tensor total = zeros({8, 16});
        for (int64_t step = 0; step < steps; ++step) total = total + select(x, 0, step);
        grad({sum(total)}, {x});
      },
      1, 3);
}

double fused_recurrence(int64_t steps) {
  const Tensor weight = randn({16, 16}, {.requires_grad = true});
  const auto step = [&] {
    const Fusion fusion;
    Tensor state = ones({8, 16});
    for (int64_t time = 0; time < steps; ++time) {
      const Tensor keep = sigmoid(linear(state, weight));
      state = keep * state + (1 - keep) * 0.5;
    }
    grad({sum(state)}, {weight});
  };
  return median_ms(cpu, step, 1, 3);
}

double fused_chain(int64_t ops) {
  const auto chain = [&] {
    const Fusion fusion;
    Tensor x = ones({8, 16});
    for (int64_t op = 0; op < ops; ++op) x = x + 1;
    x.to_vector();
  };
  return median_ms(cpu, chain, 1, 3);
}

double step_many_groups(int64_t count) {
  std::vector<nn::AdamW::Group> groups(count);
  for (nn::AdamW::Group& group : groups) {
    group.parameters = {ones({4}, {.requires_grad = true})};
    group.parameters[0].set_grad(ones({4}));
  }
  return median_ms(
      cpu, [&] { nn::AdamW(groups).step(); }, 1, 3);
}

double greatest_byte(int64_t count) {
  const Tensor bytes = ones({count}, {uint8});
  return median_ms(
      cpu, [&] { max(bytes); }, 1, 3);
}

}  // namespace

void run_growth(const Options& options) {
  const auto report = [&](const char* name, int64_t size, double (*milliseconds)(int64_t)) {
    const double small = milliseconds(size);
    const double large = milliseconds(10 * size);
    print({{"work", name}, {"size", size}, {"ms", small}, {"tenfold_ms", large}, {"ratio", large / small}},
          options.json);
  };
  report("select, then backward", 2000, select_each_step);
  report("a fused recurrence, then backward", 200, fused_recurrence);
  report("a fused chain", 10'000, fused_chain);
  report("optimizer groups", 10'000, step_many_groups);
  report("max of uint8", 100'000'000, greatest_byte);
}

}  // namespace flashgrad::bench
