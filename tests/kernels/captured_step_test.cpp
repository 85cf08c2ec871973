#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Captured);

struct Model : nn::Module {
  nn::Embedding& tokens = add("tokens", nn::Embedding(11, 16));
  nn::Linear& up = add("up", nn::Linear(16, 16, {.activation = Activation::gelu}));
  nn::Dropout& drop = add("drop", nn::Dropout(0.25));
  nn::LayerNorm& norm = add("norm", nn::LayerNorm(16));

  Tensor loss(const Tensor& x, const Tensor& y) const {
    const Tensor h = tokens(x);
    const Tensors hidden = checkpoint([this](const Tensors& in) { return Tensors{drop(up(in[0]))}; }, {h});
    return cross_entropy(linear(norm.add_and_normalize(h, hidden[0]).normalized, tokens.weight), y);
  }
};

Model seeded_model(Device device) {
  manual_seed(3);
  Model model;
  model.to(device);
  return model;
}

/// A model in training, on a schedule and with clipping.
template <class Optimizer = nn::AdamW>
struct Training {
  Model model;
  Optimizer optimizer{model.parameters(), {.lr = 0.05}};
  Generator data{7};
  int host_runs = 0;
  CapturedStep step;

  Training(Device device, bool enabled, DType dtype = float32, bool check = false)
      : model(seeded_model(device)),
        step(
            [this, dtype](const Tensor& x, const Tensor& y) {
              ++host_runs;
              const Autocast autocast(dtype);
              optimizer.zero_grad();
              Tensor loss = model.loss(x, y);
              backward(loss);
              backward(model.loss(y, x));
              nn::clip_grad_norm(model.parameters(), 1);
              optimizer.step();
              return loss;
            },
            {device, enabled, check}) {
    optimizer.set_schedule(nn::cosine_schedule({.steps = 8, .warmup = 2, .final_factor = 0.1}));
  }

  Tensor next(int64_t batch = 6) {
    const Tensor x = randint(0, 11, {batch}, {}, data);
    return step(x, randint(0, 11, {batch}, {}, data));
  }

  /// The losses, then the parameters. `between` may disturb the run.
  Tensor run(int steps, const std::function<void(Training&, int)>& between = {}) {
    Tensors values;
    for (int i = 0; i < steps; ++i) {
      if (between) between(*this, i);
      values.push_back(flatten(next()));
    }
    for (const Tensor& parameter : model.parameters()) values.push_back(flatten(detach(parameter)));
    return cat(values);
  }
};

int expected_host_runs(Device device, int calls, int recordings) { return device == cpu ? calls : 2 * recordings; }

TEST_P(Captured, TrainsExactlyAsPlainCallsDo) {
  set_deterministic(true);
  for (const DType dtype : {float32, bfloat16}) {
    const Tensor plain = Training(device(), false, dtype).run(6);
    const uint64_t draws = default_generator().state().draws;
    Training captured(device(), true, dtype);
    EXPECT_TRUE(same(captured.run(6), plain));
    EXPECT_EQ(captured.host_runs, expected_host_runs(device(), 6, 1));
    EXPECT_EQ(captured.optimizer.steps_taken(), 6);
    EXPECT_EQ(default_generator().state().draws, draws);
  }
}

TEST_P(Captured, FollowsChangesFromOutside) {
  set_deterministic(true);
  const auto disturb = [](auto& training, int step) {
    const NoGrad no_grad;
    if (step == 3) mul_(training.model.up.weight, 0.5);
    if (step == 4) training.optimizer.set_lr(0.01);
    if (step == 5) training.model.zero_grad();
    if (step == 5) manual_seed(9);
  };
  const Tensor adamw = Training(device(), false, bfloat16).run(6, disturb);
  EXPECT_TRUE(same(Training(device(), true, bfloat16).run(6, disturb), adamw));
  EXPECT_TRUE(same(Training(device(), true, bfloat16, true).run(6, disturb), adamw)) << "in the checking mode";
  const Tensor sgd = Training<nn::SGD>(device(), false, bfloat16).run(6, disturb);
  EXPECT_TRUE(same(Training<nn::SGD>(device(), true, bfloat16).run(6, disturb), sgd));
}

TEST_P(Captured, DrawsNewMasksAndGivesResultsThatLast) {
  const Tensor x = ones({256}, on());
  CapturedStep step([&] { return dropout(x, 0.5); }, {device()});
  const Tensors masks = {step(), step(), step(), step()};
  manual_seed(0);
  for (const Tensor& mask : masks) EXPECT_TRUE(same(mask, dropout(x, 0.5)));
  EXPECT_FALSE(same(masks[2], masks[3]));
}

TEST_P(Captured, RecordsAgainForNewShapesAndModes) {
  set_deterministic(true);
  const auto losses = [](Training<>&& training) {
    Tensors found;
    for (int i = 0; i < 9; ++i) {
      training.model.train(i % 3 != 0);
      found.push_back(training.next(i % 3 == 2 ? 4 : 6));
    }
    return std::pair(stack(found), training.host_runs);
  };
  const Tensor plain = losses(Training(device(), false)).first;
  const auto [captured, host_runs] = losses(Training(device(), true));
  EXPECT_TRUE(same(captured, plain));
  EXPECT_EQ(host_runs, expected_host_runs(device(), 9, 3));
}

TEST_P(Captured, AccumulatesAcrossCalls) {
  const Tensor weight = ones({8}, on(float32, true));
  CapturedStep accumulate([&](const Tensor& x) { backward(sum(weight * x)); });
  for (int round = 0; round < 2; ++round) {
    for (int i = 1; i <= 3; ++i) EXPECT_FALSE(accumulate(full({8}, i, on())).defined());
    EXPECT_TRUE(same(weight.grad(), full({8}, 6)));
    weight.set_grad({});
  }
}

TEST_P(Captured, KeepsItsMemoryToItself) {
  Tensor factor = full({64}, 3, on());
  CapturedStep step([&](const Tensor& x) { return (add_(x, 1) * factor + 1) * 2; });
  const Tensor x = ones({64}, on());
  step(x);
  step(x);
  if (device() == cuda) factor = {};
  empty_cache(device());
  Tensors others;
  for (int i = 0; i < 8; ++i) others.push_back(full({64}, -1, on()));
  EXPECT_TRUE(same(step(x), full({64}, 14)));
  EXPECT_TRUE(same(stack(others), full({8, 64}, -1)));
  EXPECT_TRUE(same(x, ones({64})));
}

TEST_P(Captured, ReplayCountsAsAChangeInPlace) {
  const Tensor state = ones({4}, on());
  CapturedStep step([&] { add_(state, 1); }, {device()});
  step();
  step();
  const Tensor loss = sum(ones({4}, on(float32, true)) * state);
  step();
  EXPECT_TRUE(throws([&] { backward(loss); }, {"mul"}));
}

TEST_P(Captured, MemoryStaysFlatAndIsGivenBack) {
  const int64_t before = memory_stats(device()).used_bytes;
  {
    Training training(device(), true);
    training.run(4);
    const MemoryStats early = memory_stats(device());
    for (int i = 0; i < (emulated() || sanitized ? 20 : 10000); ++i) training.next();
    EXPECT_EQ(memory_stats(device()).used_bytes, early.used_bytes);
    EXPECT_LE(memory_stats(device()).reserved_bytes, early.reserved_bytes);
  }
  EXPECT_EQ(memory_stats(device()).used_bytes, before);
}

TEST_P(Captured, PeakMemoryCountsAReplay) {
  CapturedStep step([&] { return sum(ones({1 << 16}, on())); }, {device()});
  step();
  step();
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).used_bytes;
  EXPECT_EQ(step().item(), 1 << 16);
  EXPECT_GE(memory_stats(device()).peak_bytes, before + (4 << 16));
}

TEST_P(Captured, RefusesWrongArguments) {
  CapturedStep step([](const Tensor& x) { return x; });
  EXPECT_TRUE(throws([&] { step(); }, {"CapturedStep", "takes 1", "got 0"}));
  EXPECT_TRUE(throws([&] { step(ones({2}, on(float32, true))); }, {"CapturedStep", "argument 0", "gradient"}));
}

TEST(CapturedGraph, NamesWhatCannotBeRecorded_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor x = ones({3}, {.device = cuda});
  const std::pair<const char*, std::function<void()>> needing_the_host[] = {
      {"item", [&] { sum(x).item(); }},
      {"synchronize", [] { synchronize(cuda); }},
      {"multinomial", [&] { multinomial(x, 1); }},
      {"CPU", [] { ones({3}); }},
  };
  for (const auto& [op, body] : needing_the_host) {
    CapturedStep step(body, {cuda});
    step();
    EXPECT_TRUE(throws([&] { step(); }, {op, "CapturedStep"}));
    EXPECT_EQ(sum(x).item(), 3);
  }
}

TEST(CapturedGraph, CheckFindsFrozenValues_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  Tensor state = zeros({8}, {.device = cuda});
  int host = 0;
  const std::pair<const char*, std::function<Tensor()>> frozen[] = {
      {"its result", [&] { return state + ++host; }},
      {"a tensor that it changes", [&] { return add_(state, ++host) * 0; }},
      {"its result", [&] { return state = state + 1; }},
      {"random draws", [&] { return ++host % 2 == 0 ? dropout(state * 0, 0.5) : state * 0; }},
  };
  for (const auto& [difference, body] : frozen) {
    CapturedStep step(body, {.device = cuda, .check = true});
    step();
    step();
    EXPECT_TRUE(throws([&] { step(); }, {"CapturedStep", difference, "frozen"}));
  }
  EXPECT_FALSE(deterministic());
}

TEST(CapturedGraph, ReplayReportsABadIndex_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor table = ones({4, 8}, {.device = cuda});
  CapturedStep step([&](const Tensor& ids) { return sum(embedding(ids, table)); }, {cuda});
  for (int id = 0; id < 3; ++id) EXPECT_EQ(step(tensor({id})).item(), 8);
  EXPECT_TRUE(throws([&] { step(tensor({9})).item(); }, {"embedding: index 9"}));
}

TEST_P(Captured, MayFallBackToPlainCallsWhileItNeedsTheHost) {
  int calls = 0;
  const auto add_calls = [&](const Tensor& x) {
    if (++calls <= 3) needs_host("the count");
    return x + std::min(calls, 3);
  };
  CapturedStep step(add_calls, {.falls_back = true});
  for (const int expected : {1, 2, 3, 3, 3, 3, 3}) EXPECT_EQ(step(zeros({}, on())).item(), expected);
  EXPECT_EQ(calls, device() == cuda ? 5 : 7);

  if (device() == cpu) return;
  calls = 0;
  CapturedStep strict(add_calls);
  strict(zeros({}, on()));
  EXPECT_TRUE(throws([&] { strict(zeros({}, on())); }, {"the count", "needs the host"}));
}

TEST_P(Captured, LeavesItsResultsToPendingCopies) {
  const Tensor counts = zeros({2, 3}, on(int32));
  CapturedStep step([&] { add_(counts, arange(3, on(int32))); }, {.device = device()});
  std::vector<PendingCopy> copies;
  for (int i = 0; i < 4; ++i) {
    step();
    copies.emplace_back(transpose(counts));
  }
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(copies[i].get().device(), cpu);
    EXPECT_TRUE(same(copies[i].get(), tensor({0, 0, 1, 1, 2, 2}, {3, 2}) * (i + 1)));
  }
  EXPECT_EQ(PendingCopy(zeros({0, 2}, on())).get().shape(), (Shape{0, 2}));
}

}  // namespace
}  // namespace flashgrad::test
