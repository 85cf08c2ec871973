// Seeded random chains of views and ops, which meet strides and sharing that no one thought to list.
#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

// Runs the same chain for the same seed. Each link takes earlier results, so the graph forks and joins.
class Chain {
 public:
  Chain(unsigned seed, bool views) : engine_(seed), views_(views) {}

  Tensor operator()(Tensors results) {
    Tensors outputs;
    for (int link = 0; link < 8; ++link) {
      const Tensor x = below(4) > 0 ? results.back() : any_of(results);
      const Tensor y = below(2) == 0 ? view(x) : compute(x, any_of(results));
      results.push_back(y.numel() > 48 || y.dim() > 4 ? x : views_ ? y : clone(y));
      if (link % 4 == 3) outputs.push_back(flatten(results.back()));
    }
    return cat(outputs);
  }

 private:
  int below(int64_t bound) { return static_cast<int>(engine_() % bound); }
  Tensor any_of(const Tensors& tensors) { return tensors[engine_() % tensors.size()]; }

  Tensor view(const Tensor& x) {
    if (x.dim() == 0) return expand(x, {2, 3});
    const int dim = below(x.dim());
    const int64_t size = x.size(dim);
    const int64_t position = below(size);
    // clang-format off
    switch (below(9)) {
      case 0: return transpose(x, dim, 0);
      case 1: return slice(x, dim, position / 2, to_end, 1 + below(2));
      case 2: return select(x, dim, position);
      case 3: return flatten(x, dim);
      case 4: return reshape(x, {-1, size});
      case 5: return unfold(x, dim, position + 1, 1 + below(2));
      case 6: return squeeze(x);
      case 7: return split(x, position + 1, dim).back();
      default: {
        Shape shape = x.shape();
        shape.insert(dim, 2);
        return expand(unsqueeze(x, dim), shape);
      }
    }
    // clang-format on
  }

  Tensor compute(const Tensor& x, const Tensor& other) {
    if (x.dim() == 0) return x * sin(other);
    const int dim = below(x.dim());
    // clang-format off
    switch (below(14)) {
      case 0: return tanh(x);
      case 1: return x * flip(x, dim);
      case 2: return x + mean(other);
      case 3: return sin(sum(x, dim, below(2) == 0));
      case 4: return softmax(x, dim);
      case 5: return cumsum(x, dim) / 2;
      case 6: return cat({x, cos(x)}, dim);
      case 7: return index_select(x, dim, arange(3, {.device = x.device()}) * 2 % x.size(dim));
      case 8: return tanh(matmul(unsqueeze(x, -1), unsqueeze(slice(flatten(other), 0, 0, 2), 0)));
      case 9: return layer_norm(x, {}, {}, 0.1);
      case 10: return logsumexp(x, dim);
      case 11: return pad(x, {1, 0}, 0.5);
      case 12: return gelu(linear(x, reshape(x, {-1, x.size(-1)})) / 4);
      default: return x / (1 + square(amax(x, dim, true)));
    }
    // clang-format on
  }

  std::mt19937 engine_;
  bool views_;
};

Tensors chain_inputs(unsigned seed, Device device) {
  manual_seed(seed);
  return {randn({4}, {float64, device, true}), randn({2, 3, 2}, {float64, device, true})};
}

TEST(Chains, PassGradcheck) {
  for (unsigned seed = 0; seed < (sanitized ? 60U : 300U); ++seed) {
    const auto chain = [=](const Tensors& inputs) { return Chain(seed, true)(inputs); };
    const GradcheckResult result = gradcheck(chain, chain_inputs(seed, cpu));
    EXPECT_TRUE(result) << "seed " << seed << ": " << result.message;
  }
}

FG_DEVICE_SUITE(ChainsOfViews);

TEST_P(ChainsOfViews, MatchChainsOfCopiesOnTheCpu) {
  const auto evaluate = [](unsigned seed, Device where, bool views) {
    const Tensors inputs = chain_inputs(seed, where);
    const Tensor output = Chain(seed, views)(inputs);
    const Tensors gradients = grad({sum(sin(output)) + sum(inputs[0]) + sum(inputs[1])}, inputs);
    return cat({output, gradients[0], flatten(gradients[1])});
  };
  for (unsigned seed = 0; seed < 300; ++seed) {
    EXPECT_TRUE(close(evaluate(seed, device(), true), evaluate(seed, cpu, false), 1e-11)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace flashgrad::test
