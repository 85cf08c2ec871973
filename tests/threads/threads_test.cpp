// Also run under ThreadSanitizer, by the tsan preset.
#include <set>
#include <thread>

#include "testing.h"

namespace flashgrad::test {
namespace {

constexpr int workers = 4;

void in_threads(const std::function<void(int)>& work) {
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
  for (std::thread& thread : threads) thread.join();
}

struct Model : nn::Module {
  nn::Embedding& tokens = add("tokens", nn::Embedding(11, 48));
  nn::LayerNorm& norm = add("norm", nn::LayerNorm(48));
  nn::Linear& qkv = add("qkv", nn::Linear(48, 3 * 48, {.activation = Activation::gelu}));

  Tensor operator()(const Tensor& ids) const {
    const Tensor packed = rotary(unflatten(qkv(norm(tokens(ids)) * norm.weight + 1), -1, {6, 24}), {.heads = 4});
    const auto by_distance = [](const Expr& score, const Position& p) { return score - 0.1 * (p.query - p.key); };
    return attention(packed, 2, {.score = by_distance, .causal = true});
  }
};

TEST(Threads, GetTheValuesThatAnotherHasQueued) {
  const Fusion fusion;
  const Tensor x = ones({4, 8}), state = ones({4, 8});
  // `cheap` is left unwritten by the norm's flush, to be recomputed, and `queued` comes after that.
  const Tensor cheap = x * 2, state_before = state * 3;
  rms_norm(cheap + state_before);
  const Tensor queued = x + 4;
  Tensors results(workers);
  in_threads([&](int worker) {
    const Fusion own(worker % 2 == 0);
    if (worker == 0) add_(state, 10);
    results[worker] = cheap * queued + worker;
  });
  for (int worker = 0; worker < workers; ++worker) EXPECT_TRUE(same(results[worker], full({4, 8}, 10 + worker)));
  EXPECT_TRUE(same(state_before, full({4, 8}, 3)));
  EXPECT_TRUE(same(state, full({4, 8}, 11)));
}

TEST(Threads, SeeTheirOwnQueuedWritesToPartsOfOneTensor) {
  const Tensor rows = zeros({workers, 8});
  in_threads([&](int worker) {
    const Fusion fusion;
    const Tensor row = select(rows, 0, worker);
    for (int value = 1; value <= 500; ++value) ASSERT_EQ(fill_(row, value).to_vector()[0], value);
  });
}

TEST(Threads, ShareWeightsForInference) {
  const Model model;
  const auto infer = [&](int worker) {
    const NoGrad no_grad;
    const Fusion fusion(worker > 0);
    const Autocast precision(worker % 2 == 0 ? bfloat16 : float32);
    return model(randint(0, 11, {2, 20 + 10 * worker}, {}, Generator(worker)));
  };
  Tensors results(workers);
  in_threads([&](int worker) {
    for (int repeat = 0; repeat < 5; ++repeat) results[worker] = infer(worker);
  });
  for (int worker = 0; worker < workers; ++worker) EXPECT_TRUE(same(results[worker], infer(worker)));
}

TEST(Threads, HaveTheirOwnGradModeAndGraphs) {
  const Tensor weight = randn({8}, {.requires_grad = true});
  const NoGrad only_here;
  Tensors grads(workers);
  in_threads([&](int worker) { grads[worker] = grad({sum(weight * weight * worker)}, {weight})[0]; });
  for (int worker = 0; worker < workers; ++worker) EXPECT_TRUE(close(grads[worker], 2 * worker * weight, 1e-6));
}

TEST(Threads, AllAddToASharedLeaf) {
  const Tensor weight = zeros({1}, {.requires_grad = true});
  const int passes = 2000;
  in_threads([&](int /*worker*/) {
    for (int pass = 0; pass < passes; ++pass) backward(sum(weight * 1));
  });
  EXPECT_EQ(weight.grad().item(), workers * passes);
}

TEST(Threads, MultiplySideBySide) {
  in_threads([](int worker) {
    const Tensor a = full({24, 200}, worker + 1.0);
    const Tensor b = ones({200, 240});
    for (int repeat = 0; repeat < 300; ++repeat) ASSERT_EQ(mean(matmul(a, b)).item(), 200 * (worker + 1));
  });
}

TEST(Threads, NeverGetTheSameDrawFromASharedGenerator) {
  const Generator shared(3);
  std::vector<double> draws(workers * 50);
  in_threads([&](int worker) {
    for (int i = 0; i < 50; ++i) draws[worker * 50 + i] = rand({}, {float64}, shared).item();
  });
  EXPECT_EQ(std::set<double>(draws.begin(), draws.end()).size(), draws.size());
}

TEST(Threads, CountDoesNotChangeResultsBeyondRounding) {
  const Model model;
  const Tensor ids = randint(0, 11, {3, 200});
  const int before = num_threads();
  const auto gradients = [&](int count) {
    set_num_threads(count);
    EXPECT_EQ(num_threads(), count);
    return grad({mean(square(model(ids)))}, model.parameters());
  };
  const Tensors one = gradients(1);
  const Tensors three = gradients(3);
  const Tensors again = gradients(3);
  set_num_threads(before);
  for (size_t i = 0; i < one.size(); ++i) {
    EXPECT_LT(relative_error(three[i], one[i]), 1e-4);
    EXPECT_TRUE(same(three[i], again[i]));
  }
  EXPECT_TRUE(throws([] { set_num_threads(0); }, {"set_num_threads", "not 0"}));
}

}  // namespace
}  // namespace flashgrad::test
