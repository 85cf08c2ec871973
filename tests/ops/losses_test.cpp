// What the op table cannot hold of the losses and the vector norms: bad input, extreme sizes, and higher orders in use.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

TEST(Losses, OnlyKlDivHasBatchmean) {
  const Tensor x = rand({2, 3}), weight = rand({3, 3}), ids = tensor({0, 1});
  constexpr Reduction reduction = Reduction::batchmean;
  const std::pair<const char*, std::function<void()>> calls[] = {
      {"mse_loss", [&] { mse_loss(x, x, reduction); }},
      {"l1_loss", [&] { l1_loss(x, x, reduction); }},
      {"huber_loss", [&] { huber_loss(x, x, {.reduction = reduction}); }},
      {"binary_cross_entropy", [&] { binary_cross_entropy(x, x, reduction); }},
      {"binary_cross_entropy_with_logits", [&] { binary_cross_entropy_with_logits(x, x, reduction); }},
      {"cross_entropy", [&] { cross_entropy(x, ids, {.reduction = reduction}); }},
      {"cross_entropy", [&] { cross_entropy(x, x, {.reduction = reduction}); }},
      {"linear_cross_entropy", [&] { linear_cross_entropy(x, weight, ids, {.reduction = reduction}); }}};
  for (const auto& [op, call] : calls) EXPECT_TRUE(throws(call, {op, "batchmean"}));
}

TEST(Losses, RefuseBadInput) {
  const Tensor x = rand({2, 3});
  EXPECT_TRUE(throws([&] { huber_loss(x, x, {.delta = 0}); }, {"huber_loss", "delta", "0"}));
  EXPECT_TRUE(throws([&] { huber_loss(x, rand({3})); }, {"huber_loss", "[2, 3]", "[3]"}));
  EXPECT_TRUE(throws([&] { kl_div(x, rand({3})); }, {"kl_div", "[2, 3]", "[3]"}));
  EXPECT_TRUE(throws([&] { cross_entropy(x, one_hot(tensor({0, 1}), 3)); }, {"cross_entropy", "floating", "int64"}));
  EXPECT_TRUE(throws([&] { cross_entropy(x, rand({2, 2})); }, {"cross_entropy", "[2, 3]", "[2, 2]"}));
  EXPECT_TRUE(throws([&] { cross_entropy(x, x, {.ignore_index = 0}); }, {"cross_entropy", "ignore_index"}));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(x, rand({4, 3}), x); }, {"linear_cross_entropy", "[2, 4]", "[2, 3]"}));
}

TEST(Losses, KlDivHasAFiniteGradientAtATargetOfZero) {
  const Tensor target = tensor({0.0, 1.0}).set_requires_grad();
  const Tensor loss = kl_div(tensor({-3.0, -0.5}), target, {.reduction = Reduction::sum});
  EXPECT_TRUE(same(grad({loss}, {target})[0], tensor({3.0, 1.5})));
}

// Large tensors on the CPU open a Fusion of their own, unless the caller has chosen.
TEST(Losses, AreTheSameWhenTheyFuseThemselves) {
  const Tensor x = randn({130, 1024}, {.requires_grad = true}), y = rand({130, 1024}, {.requires_grad = true});
  const Tensor head = eye(1024);
  const auto results = [&] {
    const Tensor total = huber_loss(x, y) + kl_div(x, y) + linear_cross_entropy(x, head, y) + sum(normalize(x) * y) +
                         vector_norm(x, 3) + sum(vector_norm(y, INFINITY, 1));
    const Tensors gradients = grad({total}, {x, y});
    return cat({flatten(total), flatten(gradients[0]), flatten(gradients[1])});
  };
  const Tensor fused = results();
  const Fusion off(false);
  EXPECT_TRUE(same_bits(fused, results()));
}

TEST(VectorNorm, RefusesBadInput) {
  EXPECT_TRUE(throws([] { vector_norm(arange(3)); }, {"vector_norm", "int64"}));
  EXPECT_TRUE(throws([] { vector_norm(ones({3}), NAN); }, {"vector_norm", "NaN"}));
  EXPECT_TRUE(throws([] { vector_norm(ones({3}), 2, 1); }, {"vector_norm", "dimension 1"}));
  EXPECT_TRUE(throws([] { vector_norm(ones({3, 0}), INFINITY); }, {"vector_norm", "inf", "[3, 0]"}));
  EXPECT_TRUE(throws([] { vector_norm(ones({3, 0}), -1, 1); }, {"vector_norm", "-1", "[3, 0]"}));
  EXPECT_TRUE(throws([] { normalize(ones({3})); }, {"normalize", "dimension 1"}));
  EXPECT_TRUE(throws([] { normalize(ones({1, 3}), {.eps = -1}); }, {"normalize", "eps"}));
}

FG_DEVICE_SUITE(VectorNormOn);

// A norm grows in step with its vector, and its gradient stays the same.
TEST_P(VectorNormOn, OverflowsOnlyIfItsResultDoes) {
  for (const auto& [dtype, large] : {std::pair(float32, 0x1p120), {float64, 0x1p1000}}) {
    const Tensor x = to(to(tensor({3.0, -4.0, 2.5}), dtype), device());
    for (const double ord : {2.0, 1.5, 50.0, 0.5, -3.0}) {
      const auto results = [&](double scale) {
        const Tensor scaled = (x * scale).set_requires_grad(), length = vector_norm(scaled, ord);
        return cat({flatten(length) / scale, grad({length}, {scaled})[0]});
      };
      for (const double scale : {large, 1 / large}) EXPECT_TRUE(close(results(scale), results(1), 1e-5)) << ord;
    }
  }
}

TEST_P(VectorNormOn, PassesOnInfinityAndNaN) {
  const Tensor x = to(tensor({1.0F, -INFINITY, 1.0F, NAN}, {2, 2}), device());
  for (const double ord : {1.0, 2.0, 3.0, 0.5, HUGE_VAL}) {
    EXPECT_TRUE(same(vector_norm(x, ord, 1), tensor({INFINITY, NAN}), nan_matches)) << ord;
  }
  for (const double ord : {-2.0, -HUGE_VAL}) {
    EXPECT_TRUE(same(vector_norm(x, ord, 1), tensor({1.0F, NAN}), nan_matches)) << ord;
  }
}

TEST_P(VectorNormOn, NormalizesFloat16OfAnyLength) {
  const Tensor x = to(to(tensor({0, 0, 45000, 60000}, {2, 2}), float16), device());
  EXPECT_TRUE(close(normalize(x), tensor({0.0, 0.0, 0.6, 0.8}, {2, 2}), 1e-3));
}

FG_DEVICE_SUITE(SecondOrder);

Tensor plain_cross_entropy(const Tensor& logits, const Tensor& ids) {
  return -mean(gather(log_softmax(to(logits, float64)), 1, unsqueeze(ids, 1)));
}

// A step of MAML: the loss after an inner step of descent, differentiated through that step. The logits are
// temporaries, which `cross_entropy` overwrites.
TEST_P(SecondOrder, DifferentiatesThroughAStepOfTraining) {
  const Tensor points = randn({6, 4}, on(bfloat16)), ids = randint(0, 5, {6}, {.device = device()});
  const Tensor start = randn({5, 4}, on(bfloat16)), gain = randn({8}, on(bfloat16));
  const auto meta_gradient = [&](DType dtype, bool by_hand, bool checkpointed) {
    const Tensors leaves = {clone(to(start, dtype)).set_requires_grad(), clone(to(gain, dtype)).set_requires_grad()};
    const auto loss_of = [&](const Tensors& weights) {
      const Tensor x = transpose(contiguous(transpose(gelu_exact(to(points, dtype) + select(weights[0], 0, 0)))));
      const Tensor scale = slice(weights[1], 0, 0, to_end, 2);
      if (by_hand) return Tensors{cross_entropy(linear(rms_norm(x, scale), weights[0]), ids)};
      return Tensors{plain_cross_entropy(linear(x * rsqrt(mean(x * x, -1, true) + 1e-6) * scale, weights[0]), ids)};
    };
    const Tensors steps =
        grad(checkpointed ? checkpoint(loss_of, leaves) : loss_of(leaves), leaves, {.create_graph = true});
    const Tensors gradients = grad(loss_of({leaves[0] - 0.5 * steps[0], leaves[1] - 0.5 * steps[1]}), leaves);
    return cat({flatten(gradients[0]), gradients[1]});
  };
  const Tensor expected = meta_gradient(float64, false, false);
  for (const auto& [dtype, limit] : {std::pair(float64, 1e-12), {float32, 1e-5}, {bfloat16, 0.04}, {float16, 0.005}}) {
    EXPECT_LT(relative_error(meta_gradient(dtype, true, false), expected), limit) << name(dtype);
  }
  EXPECT_LT(relative_error(meta_gradient(float64, true, true), expected), 1e-12);
}

TEST_P(SecondOrder, CrossEntropyHasAThirdOrderToo) {
  const Tensor x = randn({3, 4}, on(float64, true)), ids = randint(0, 4, {3}, {.device = device()});
  const auto third = [&](Tensor loss) {
    for (int order = 0; order < 3; ++order) loss = sum(square(grad({loss}, {x}, {.create_graph = true})[0]));
    return loss;
  };
  EXPECT_LT(relative_error(third(cross_entropy(x * 2, ids)), third(plain_cross_entropy(x * 2, ids))), 1e-12);
}

TEST_P(SecondOrder, CrossEntropyOutlivesAnOrdinaryBackward) {
  const Tensor x = randn({3, 4}, on(float64, true)), ids = randint(0, 4, {3}, {.device = device()});
  const auto penalty_gradient = [&](const Tensor& loss) {
    const Tensor penalty = sum(square(grad({loss}, {x}, {.create_graph = true})[0]));
    grad({loss * 3}, {x});  // scales the kernel's gradient in place
    return grad({penalty}, {x})[0];
  };
  const Tensor slope = grad({plain_cross_entropy(x, ids)}, {x}, {.create_graph = true})[0];
  EXPECT_TRUE(close(penalty_gradient(cross_entropy(x, ids)), grad({sum(square(slope))}, {x})[0], 1e-12));
}

TEST_P(SecondOrder, AloneNeedsTheTargetsUnchanged) {
  const Tensor x = randn({3, 4}, on(float32, true)), ids = randint(1, 4, {3}, {.device = device()});
  const Tensor expected = grad({cross_entropy(x, ids)}, {x})[0], loss = cross_entropy(x, ids);
  zero_(ids);
  EXPECT_TRUE(throws([&] { grad({loss}, {x}, {.create_graph = true}); }, {"cross_entropy", "changed in place"}));
  EXPECT_TRUE(same(grad({loss}, {x})[0], expected));
}

}  // namespace
}  // namespace flashgrad::test
