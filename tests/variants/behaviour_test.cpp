// What a variant may read, its awkward values, its errors, and the layers.
#include <flashgrad/kernels/expr/bounds.h>
#include <flashgrad/ops/tracing.h>

#include "references.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Variants);

const Target& exact_on(Device device) { return variant_targets()[device == cpu ? 0 : 3]; }

/// Scores that read table[query - key + shift]. All the uses of it share one kernel.
Tensor by_distance(const Tensors& x, int64_t shift, bool causal) {
  const auto score = [&](const Expr& s, const Position& p) { return s + at(x[3], p.query - p.key + shift); };
  return attention(x[0], x[1], x[2], {.score = score, .causal = causal});
}

TEST_P(Variants, ATableOf130IsNeverReadForPaddingOrMaskedPositions) {
  const Shape sizes = {1, 1, 130, 130};
  const Grid at(sizes);
  // The table is a view with NaN on either side.
  const Function fused = [](Tensors x) {
    x[3] = slice(pad(x[3], {200, 200}, std::numeric_limits<double>::quiet_NaN()), 0, 200, 330);
    return by_distance(x, 0, true);
  };
  expect_agreement(exact_on(device()), attention_inputs(sizes, 8, {exact_randn({130})}), fused, [&](const Tensors& x) {
    const Tensor bias = reshape(index_select(x[3], 0, flatten(abs(at.query - at.key))), {130, 130});
    return mix(weights_of(masked(scaled_scores(x[0], x[1]) + bias, at.key <= at.query)), x[2]);
  });
}

TEST_P(Variants, AnIndexOutOfRangeThrows) {
  const Tensors x = exact_on(device()).place(attention_inputs({1, 1, 10, 10}, 8, {exact_randn({10})}));
  EXPECT_TRUE(throws([&] { by_distance(x, 1, true).to_vector(); }, {"attention", "index 10", "out of range"}));
  EXPECT_TRUE(throws([&] { by_distance(x, 0, false).to_vector(); }, {"attention", "index -", "out of range"}));
  EXPECT_NO_THROW(by_distance(x, 0, true).to_vector());
}

TEST_P(Variants, ACapturedStepSeesNewValuesInACapturedTensor) {
  const Tensors x = exact_on(device()).place(attention_inputs({1, 1, 10, 10}, 8, {exact_randn({10})}));
  const auto table_gradient = [&](const Tensor& q) {
    return grad({sum(square(by_distance({q, x[1], x[2], x[3]}, 0, true)))}, {x[3]})[0];
  };
  CapturedStep step(table_gradient);
  for (int round = 0; round < 4; ++round) {
    copy_(detach(x[3]), exact_randn({10}));
    EXPECT_TRUE(close(step(detach(x[0])), table_gradient(x[0]), 1e-12)) << round;
  }
}

TEST_P(Variants, ABiasOfTheLowestFloatStaysFinite) {
  const Tensor bias = zeros({2, 70, 70}, {float64});
  fill_(slice(bias, 1, 0, 5), std::numeric_limits<float>::lowest());
  fill_(slice(bias, 2, 3, 66), std::numeric_limits<float>::lowest());
  fill_(select(bias, 1, 9), -std::numeric_limits<double>::infinity());
  for (const Target& kernel : variant_targets()) {
    if (kernel.device != device() || !kernel.obstacle().empty() || (emulated() && kernel.dtype == float32)) continue;
    const Tensors x = kernel.place(attention_inputs({1, 2, 70, 70}, 32, {bias}));
    const Tensor out = attention(x[0], x[1], x[2], {.variant = variants::dense_bias(x[3]), .kernel = kernel.kernel});
    for (const Tensor& gradient : grad({sum(out)}, x)) EXPECT_TRUE(all(isfinite(gradient)).item<bool>()) << kernel;
    EXPECT_TRUE(all(isfinite(out)).item<bool>()) << kernel;
    EXPECT_TRUE(all(select(out, 2, 9) == 0).item<bool>()) << kernel;
  }
}

// Each weight of such a row is 1 / keys, though its lse rounds to the bias. The shapes of the bias are those of the
// test above, so that the emulator has these kernels already.
TEST_P(Variants, ARowUnderAHugeBiasKeepsItsWeightsInBackward) {
  for (const Target& kernel : variant_targets()) {
    if (kernel.device != device() || !kernel.obstacle().empty() || (emulated() && kernel.dtype == float32)) continue;
    SCOPED_TRACE(kernel);
    const auto gradients = [&](const Tensors& given, AttentionKernel choice) {
      const Tensors x = kernel.place(given);
      const auto [out, lse] =
          attention_with_lse(x[0], x[1], x[2], {.variant = variants::dense_bias(x[3]), .kernel = choice});
      return grad({sum(out) + sum(lse)}, x);
    };
    for (const auto& [queries, keys] : {std::pair(8, 4), {1, 256}}) {
      // A single query has kernels of its own.
      const AttentionKernel choice = queries == 1 ? AttentionKernel::automatic : kernel.kernel;
      if (queries == 1 && emulated() && kernel.kernel != AttentionKernel::hopper) continue;
      Tensors x = attention_inputs({1, 2, queries, keys}, 32, {zeros({2, queries, keys}, {float64})});
      zero_(select(x[0], 2, 0));
      const Tensors expected = gradients(x, choice);
      for (const double bias : {-1e6, -1e9, double{std::numeric_limits<float>::lowest()}}) {
        fill_(select(x[3], 1, 0), bias);
        const Tensors actual = gradients(x, choice);
        const double tolerance = element_size(kernel.dtype) == 2 ? 1e-2 : 1e-5;
        EXPECT_NEAR(mean(sum(to(actual[2], float64), {1, 2})).item(), 2 * queries, 2 * queries * tolerance) << bias;
        for (size_t i = 0; i < actual.size(); ++i)
          EXPECT_LT(relative_error(actual[i], expected[i]), tolerance) << bias << ", " << i;
      }
    }
  }
}

TEST_P(Variants, ARowWithEveryKeyMaskedHasZeroOutputAndGradients) {
  const Tensors x = exact_on(device()).place(attention_inputs({2, 2, 5, 7}, 8));
  const Variant padding = variants::key_padding(tensor({0, 3}, {2}, {.device = device()}));
  const auto [out, lse] = attention_with_lse(x[0], x[1], x[2], {.variant = padding});
  Tensors results = grad({sum(out) + sum(exp(lse))}, x);
  results.insert(results.end(), {out, exp(lse)});
  for (const Tensor& result : results) {
    EXPECT_TRUE(all(select(result, 0, 0) == 0).item<bool>());
    EXPECT_TRUE(any(select(result, 0, 1) != 0).item<bool>());
  }
}

TEST(Variant, ACapturedTensorMustBeOnTheDevice_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor q = ones({1, 2, 3, 8}, {.device = cuda});
  EXPECT_TRUE(throws([&] { attention(q, q, q, {.variant = variants::alibi(ones({2}))}); },
                     {"attention", "captured tensor of shape [2] is on cpu", "cuda"}));
}

TEST(Variant, ReadsThatAConditionPassesOverMayBeOutOfRange) {
  const Tensor q = randn({1, 1, 9, 4});
  const Tensor near = ones({3});
  const auto distance = [](const Position& p) { return p.query - p.key; };
  const auto inside = [&](const Position& p) { return distance(p) >= 0 && distance(p) < 3; };
  const auto with_mask = [&](const MaskFunction& mask) { return attention(q, q, q, {.mask = mask}); };
  const Tensor window = attention(q, q, q, {.variant = variants::sliding_window(3)});

  EXPECT_TRUE(same(with_mask([&](const Position& p) { return inside(p) && at(near, distance(p)); }), window));
  EXPECT_TRUE(same(with_mask([&](const Position& p) { return !(!inside(p) || !at(near, distance(p))); }), window));
  EXPECT_TRUE(same(with_mask([&](const Position& p) { return where(inside(p), at(near, distance(p)), 0); }), window));
  const ScoreFunction score = [&](const Expr& s, const Position& p) { return s * at(near, distance(p)); };
  EXPECT_TRUE(same(attention(q, q, q, {.score = score, .mask = inside}), window));
  EXPECT_TRUE(throws([&] { with_mask([&](const Position& p) { return at(near, distance(p)) && inside(p); }); },
                     {"out of range for dimension 0", "[3]"}));
}

TEST(Variant, ANanWhereItIsMaskedOrNotChosenDoesNoHarm) {
  const Tensors x = exact_on(cpu).place(attention_inputs({1, 2, 4, 4}, 2, {ones({}, {float64})}));
  const GradcheckResult result = gradcheck(
      [](const Tensors& x) {
        const auto score = [&](const Expr& s, const Position& p) {
          return where(s > 0, sqrt(s), s) * at(x[3]) * log(p.query - p.key + 1);
        };
        return attention(x[0], x[1], x[2], {.score = score, .causal = true});
      },
      x);
  EXPECT_TRUE(result) << result.message;
}

TEST(Variant, CapturesStridedTensorsAndIndexesByTheScore) {
  const Tensors x = exact_on(cpu).place(attention_inputs({1, 2, 4, 5}, 2, {exact_randn({5, 4}), exact_randn({3})}));
  const GradcheckResult result = gradcheck(
      [](const Tensors& x) {
        const auto score = [&](const Expr& s, const Position&) {
          return s * at(x[4], clamp(to_integer(s + 1.51), 0, 2));
        };
        return attention(x[0], x[1], x[2], {.score = score, .variant = variants::dense_bias(transpose(x[3]))});
      },
      x);
  EXPECT_TRUE(result) << result.message;
}

TEST(Variant, ACapturedTensorAloneCanNeedAGradientAndMustNotChange) {
  const Tensor q = randn({1, 2, 5, 4});
  const Tensor slopes = ones({2}).set_requires_grad();
  const Tensor loss = sum(square(attention(q, q, q, {.variant = variants::alibi(slopes)})));
  backward(loss, {.retain_graph = true});
  EXPECT_TRUE(all(slopes.grad() != 0).item<bool>());
  fill_(detach(slopes), 2);
  EXPECT_TRUE(throws([&] { backward(loss); }, {"attention"}));
}

TEST(Variant, UnderAutocastEachGradientHasItsTensorsDtype) {
  const Tensors x = {randn({1, 2, 5, 4}, {float32, cpu, true}), ones({2}, {float64, cpu, true}),
                     randn({5, 5}, {bfloat16, cpu, true})};
  const auto gradients = [&](DType dtype) {
    const Autocast autocast(dtype);
    const Tensor out = attention(x[0], x[0], x[0], {.variant = variants::alibi(x[1]) & variants::dense_bias(x[2])});
    EXPECT_EQ(out.dtype(), dtype);
    return grad({sum(square(out))}, x);
  };
  const Tensors mixed = gradients(bfloat16), full = gradients(float32);
  for (size_t i = 0; i < x.size(); ++i) {
    EXPECT_EQ(mixed[i].dtype(), x[i].dtype());
    EXPECT_TRUE(close(mixed[i], full[i], 5e-2));
  }
}

TEST(Variant, DividesIntegersExactly) {
  const Tensor q = randn({1, 1, 100, 4});
  const auto blocks = [&](const auto& block) {
    return attention(q, q, q, {.mask = [&](const Position& p) { return block(p.query) == block(p.key); }});
  };
  EXPECT_TRUE(same(blocks([](const Expr& i) { return floor(i / 41); }),
                   blocks([](const Expr& i) { return floor_divide(i, 41); })));
}

detail::BoundVariant bound(const Variant& variant, const Shape& sizes) {
  return detail::bind_variant({{.variant = variant}, sizes}, sizes, float32, cpu).variant;
}

TEST(Variant, OtherLengthsAndValuesGiveTheSameSource) {
  const auto source = [](const Shape& sizes, int64_t window, double cap) {
    const Variant variant = variants::sliding_window(window) & variants::soft_cap(cap) &
                            variants::relative_bias(randn({sizes[1], 2 * window + 1}).set_requires_grad()) &
                            variants::documents(zeros({sizes[0], sizes[3]}, {int64}));
    return detail::variant_source(bound(variant, sizes), "Variant");
  };
  EXPECT_EQ(source({2, 4, 128, 128}, 16, 30), source({1, 1, 1, 65536}, 1, 1));
}

TEST(Variant, IntervalsSettleAllTilesButThoseOnAnEdge) {
  const auto count_tiles = [](const Variant& variant, detail::Coverage wanted) {
    const detail::BoundVariant lowered = bound(variant, {1, 1, 1024, 1024});
    detail::Bounds bounds(lowered.program, {lowered.mask}, true);
    int count = 0;
    for (int query = 0; query < 1024; query += 64) {
      for (int key = 0; key < 1024; key += 64) {
        bounds.compute(
            std::vector<detail::Interval>{{0, 0}, {0, 0}, {query + 0.0, query + 63.0}, {key + 0.0, key + 63.0}});
        count += detail::coverage_of(bounds[lowered.mask]) == wanted ? 1 : 0;
      }
    }
    return count;
  };
  EXPECT_EQ(count_tiles(variants::sliding_window(128), detail::Coverage::partial), 16 + 14);
  EXPECT_EQ(count_tiles(variants::sliding_window(128), detail::Coverage::full), 15);
  const Tensor ids = floor_divide(arange(1024), 256);
  EXPECT_EQ(count_tiles(variants::documents(ids), detail::Coverage::empty), 256 - 4 * 16);
}

TEST(Variant, MistakesAreNamed) {
  const Tensor q = ones({1, 2, 3, 4});
  const Tensor table = ones({2, 3});
  const auto refuses = [&](const ScoreFunction& score, const std::vector<std::string>& parts) {
    return throws([&] { attention(q, q, q, {.score = score}); }, parts);
  };
  using S = const Expr&;
  using P = const Position&;
  EXPECT_TRUE(refuses([&](S, P p) { return at(table, p.head); }, {"at", "[2, 3]", "2 indices, not 1"}));
  EXPECT_TRUE(refuses([&](S, P p) { return at(table, p.head, p.key / 2); }, {"index 1", "floor_divide"}));
  EXPECT_TRUE(refuses([&](S, P p) { return at(table, p.key, 0); }, {"index 2", "dimension 0", "[2, 3]"}));
  EXPECT_TRUE(refuses([&](S s, P) { return at(table, 0, to_integer(s)); }, {"depends on the score", "clamped"}));
  EXPECT_TRUE(refuses([&](S, P p) { return at(ones({0}), p.head); }, {"at", "[0]"}));
  EXPECT_TRUE(refuses([&](S, P) { return at(Tensor()); }, {"at", "undefined"}));

  const auto repeated = [](int count, const std::function<Expr(S)>& step) {
    return [=](Expr s, P) {
      for (int i = 0; i < count; ++i) s = step(s);
      return s;
    };
  };
  EXPECT_TRUE(refuses(repeated(200, [](S s) { return s + 1; }), {"captures too much", "128"}));
  EXPECT_TRUE(refuses(repeated(100000, [](S s) { return -s; }), {"nest at most"}));

  std::optional<Expr> kept;
  attention(q, q, q, {.score = [&](S s, P) { return kept.emplace(s); }});
  EXPECT_TRUE(refuses([&](S, P) { return *kept; }, {"kept from another call"}));

  EXPECT_TRUE(throws([] { variants::sliding_window(0); }, {"sliding_window", "0"}));
  EXPECT_TRUE(throws([] { variants::soft_cap(-1); }, {"soft_cap", "-1"}));
  EXPECT_TRUE(throws([] { variants::relative_bias(ones({2, 4})); }, {"relative_bias", "[2, 4]"}));
  for (const Shape& wrong : {Shape{3, 2}, Shape{3, 5}}) {
    EXPECT_TRUE(throws([&] { attention(q, q, q, {.variant = variants::dense_bias(ones(wrong))}); },
                       {"dense_bias", to_string(wrong), "[1, 2, 3, 3]"}));
  }
  EXPECT_TRUE(throws([&] { attention(q, q, q, {.variant = variants::alibi(1)}); }, {"alibi", "1", "2 heads"}));
  EXPECT_TRUE(throws([&] { attention(q, q, q, {.variant = variants::documents(ones({4}))}); }, {"documents", "[4]"}));
}

Tensor split_heads(const Tensor& x, int64_t size) { return transpose(unflatten(x, 2, {-1, size}), 1, 2); }
Tensor join_heads(const Tensor& x) { return flatten(transpose(x, 1, 2), 2); }

TEST(AttentionLayers, SelfAttentionIsItsProjectionsAroundTheOp) {
  nn::SelfAttention layer(16, 4, {.kv_heads = 2, .causal = true, .dropout = 0.5});
  const Tensor x = randn({2, 5, 16});
  const Tensors parts = split(split_heads(layer.qkv(x), 4), {4, 2, 2}, 1);
  const Tensor mixed = attention(parts[0], parts[1], parts[2], {.variant = variants::alibi(4), .causal = true});
  EXPECT_FALSE(close(layer(x, variants::alibi(4)), layer.out(join_heads(mixed)), 1e-3));
  layer.eval();
  EXPECT_TRUE(close(layer(x, variants::alibi(4)), layer.out(join_heads(mixed)), 1e-6));
  EXPECT_TRUE(throws([&] { layer(ones({5, 16})); }, {"SelfAttention", "[5, 16]"}));
  EXPECT_TRUE(throws([] { nn::SelfAttention(10, 4); }, {"SelfAttention", "4 heads", "10"}));
}

TEST(AttentionLayers, CrossAttentionIgnoresPaddedMemoryAndPassesGradcheck) {
  nn::CrossAttention layer(4, 2, {.kv_heads = 1});
  layer.to(float64);
  Tensors inputs = {randn({1, 3, 4}, {float64, cpu, true}), randn({1, 5, 4}, {float64, cpu, true})};
  EXPECT_TRUE(close(layer(inputs[0], inputs[1], variants::key_padding(tensor({2}))),
                    layer(inputs[0], slice(inputs[1], 1, 0, 2)), 1e-12));
  for (const Tensor& parameter : layer.parameters()) inputs.push_back(parameter);
  const GradcheckResult result = gradcheck([&](const Tensors& x) { return layer(x[0], x[1]); }, inputs);
  EXPECT_TRUE(result) << result.message;
}

}  // namespace
}  // namespace flashgrad::test
