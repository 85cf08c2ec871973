// One query against many keys, and the tile maps that masks keep.
#include <flashgrad/ops/tracing.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(OneQuery);

void expect_as_weights(const TensorOptions& on, const Shape& keys, int64_t value_size,
                       const std::function<Variant(Device)>& variant) {
  const Tensor q = randn({keys[0], 3 * keys[1], 1, keys[3]}, on);
  const Tensor k = narrow(randn({keys[0], keys[1], keys[2] + 5, keys[3]}, on), 2, 0, keys[2]);
  const Tensor v = randn({keys[0], keys[1], keys[2], value_size}, on);
  const auto exact = [](const Tensor& x) { return to(to(x, cpu), float64); };
  const AttentionOptions plain{.variant = variant(cpu), .causal = true};
  const Tensor expected = matmul(attention_weights(exact(q), exact(k), plain), repeat_interleave(exact(v), 3, 1));
  const AttentionResult twice = attention_with_lse(repeat(exact(q), {1, 1, 2, 1}), exact(k), exact(v), plain);

  const AttentionOptions options{.variant = variant(q.device()), .causal = true};
  const auto [output, lse] = attention_with_lse(q, k, v, options);
  EXPECT_TRUE(close(output, expected, q.dtype() == float64 ? 1e-12 : q.dtype() == float32 ? 1e-5 : 0x1p-8));
  EXPECT_TRUE(close(lse, slice(twice.lse, 2, 1), q.dtype() == float64 ? 1e-12 : 1e-5));
  EXPECT_TRUE(same(attention(q, k, v, options), output));
}

TEST_P(OneQuery, MatchesTheReferenceInEveryDtype) {
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    SCOPED_TRACE(name(dtype));
    expect_as_weights(on(dtype), {1, 1, 1000, 64}, 64, [](Device) { return Variant{}; });
    expect_as_weights(on(dtype), {1, 3, 257, 19}, 70, [](Device) { return Variant{}; });
  }
}

TEST_P(OneQuery, ServesVariantsAndRowsWithNoKey) {
  expect_as_weights(on(float64), {3, 1, 700, 8}, 8, [](Device device) {
    return variants::alibi(3) & variants::sliding_window(300) &
           variants::key_padding(to(tensor({700, 500, 0}), device));
  });
}

FG_DEVICE_SUITE(CachedAttention);

/// The output and the cache's keys and values up to the position, from separate ops on the CPU.
Tensors by_separate_ops(const Tensor& qkv, int64_t heads, const Tensor& cache, int64_t position,
                        const AttentionOptions& options, std::optional<RotaryOptions> rope) {
  const int64_t kv_heads = cache.size(2);
  Tensor rotated = to(qkv, cpu);
  if (rope) {
    rope->offset = position;
    rope->heads = heads + kv_heads;
    rotated = rotary(rotated, *rope);
  }
  const Tensors given = split(transpose(to(rotated, float64), 1, 2), {heads, kv_heads, kv_heads}, 1);
  const Tensor filled = cat({to(to(narrow(cache, 3, 0, position), cpu), float64), stack({given[1], given[2]})}, 3);
  const Tensor weights = attention_weights(given[0], filled[0], options);
  return {transpose(matmul(weights, repeat_interleave(filled[1], heads / kv_heads, 1)), 1, 2), filled};
}

TEST_P(CachedAttention, MatchesSeparateOpsAndTouchesOnlyItsPosition) {
  manual_seed(0);
  const std::vector<std::tuple<int64_t, int64_t, std::optional<RotaryOptions>>> cases = {
      {64, 0, RotaryOptions{}}, {19, 127, {}}, {256, 128, RotaryOptions{.normalize = true}}, {6, 299, RotaryOptions{}}};
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    const double tolerance = dtype == float64 ? 1e-12 : dtype == float32 ? 1e-5 : 0x1p-7;
    for (const auto& [size, position, rope] : cases) {
      SCOPED_TRACE(testing::Message() << dtype << " at " << position);
      const Tensor qkv = randn({2, 1, 4, size}, on(dtype)), cache = randn({2, 2, 1, 300, size}, on(dtype));
      fill_(slice(cache, 3, position), NAN);
      const Tensors expected = by_separate_ops(qkv, 2, cache, position, {}, rope);
      const Tensor output = cached_attention(qkv, 2, cache, full({}, position, on(int64)), {}, rope);
      EXPECT_TRUE(close(output, expected[0], tolerance));
      EXPECT_TRUE(close(narrow(cache, 3, 0, position + 1), expected[1], tolerance));
      EXPECT_TRUE(all(isnan(slice(cache, 3, position + 1))).item<bool>());
    }
  }
}

TEST_P(CachedAttention, FollowsThePositionInACapturedStepWithAnyVariant) {
  const Tensor qkv = randn({1, 1, 4, 8}, on(float64)), cache = randn({2, 1, 1, 200, 8}, on(float64));
  const Tensor table = randn({140}, {float64}), table_here = to(table, device());
  const auto all_variants = [](const Tensor& biases) {
    const auto by_length = [](const Expr& s, const Position& p) { return p.sizes[3] / 100 == 1 ? 2 * s : s; };
    const auto by_table = [biases](const Expr& s, const Position& p) { return s + at(biases, p.query - p.key); };
    return std::vector<Variant>{variants::alibi(2) & variants::sliding_window(40), {by_length}, {by_table}};
  };
  for (size_t i = 0; i < 3; ++i) {
    int calls = 0;
    const auto attend = [&](const Tensor& position) {
      ++calls;
      return cached_attention(qkv, 2, cache, position, {.variant = all_variants(table_here)[i]});
    };
    CapturedStep step(attend, {.falls_back = true});
    for (const int64_t position : {3, 50, 139, 0}) {
      const Tensor expected = by_separate_ops(qkv, 2, cache, position, {.variant = all_variants(table)[i]}, {})[0];
      EXPECT_TRUE(close(step(full({1}, position, on(int64))), expected, 1e-12)) << i << " at " << position;
    }
    EXPECT_EQ(calls, device() == cuda && i == 0 ? 2 : 4);
  }
}

TEST_P(CachedAttention, RefusesWhatDoesNotFit) {
  const Tensor qkv = zeros({1, 1, 4, 8}, on()), cache = zeros({2, 1, 1, 5, 8}, on()), first = zeros({1}, on(int64));
  EXPECT_TRUE(throws([&] { cached_attention(qkv, 2, cache, first + 5).to_vector(); }, {"index 5", "size 5"}));
  EXPECT_TRUE(throws([&] { cached_attention(qkv, 3, cache, first); }, {"[1, 1, 4, 8] with 3 heads"}));
  EXPECT_TRUE(throws([&] { cached_attention(qkv, 2, cache[0], first); }, {"[1, 1, 5, 8]"}));
  EXPECT_TRUE(throws([&] { cached_attention(qkv, 2, cache, zeros({2}, on(int64))); }, {"one integer"}));
  EXPECT_TRUE(throws([&] { cached_attention(qkv, 2, cache, first, {}, RotaryOptions{.offset = 1}); }, {"offset"}));
  EXPECT_TRUE(throws([&] { cached_attention(clone(qkv).set_requires_grad(), 2, cache, first); }, {"NoGrad"}));
}

std::shared_ptr<detail::CachedBuffer> map_of(const Variant& variant, bool causal = false) {
  const Shape sizes = {1, 1, 130, 130};
  return bind_variant(detail::TracedVariant({.variant = variant, .causal = causal}, sizes), sizes, float32, cuda)
      .variant.mask_map;
}

TEST(MaskMaps, cuda_AreSharedOnlyWhileTheMaskAndItsTensorsStay) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor ids = zeros({131}, {int64, cuda});
  const auto documents = [&](int64_t from) { return variants::documents(narrow(ids, 0, from, 130)); };
  const auto first = map_of(documents(0));
  EXPECT_EQ(map_of(documents(0)), first);
  EXPECT_NE(map_of(documents(1)), map_of(documents(0)));
  EXPECT_NE(map_of(documents(0), true), map_of(documents(0)));
  EXPECT_NE(map_of(documents(0) & variants::sliding_window(3)), map_of(documents(0) & variants::sliding_window(4)));
  const auto before = map_of(documents(0));
  add_(ids, 1);
  EXPECT_NE(map_of(documents(0)), before);

  int fills = 0;
  for (int i = 0; i < 2; ++i) first->get(8, [&](void*) { ++fills; });
  EXPECT_EQ(fills, 1);
}

TEST(MaskMaps, cuda_FollowTheirTensorsAlsoInACapturedStep) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor x = randn({1, 1, 130, 4}, {float32, cuda, true});
  const Tensor ids = zeros({130}, {int64, cuda});
  const auto two_layers = [](const Tensor& input, const Tensor& documents) {
    const AttentionOptions options{.variant = variants::documents(documents)};
    const Tensor y = attention(input, input, input, options);
    return grad({sum(square(attention(y, y, y, options)))}, {input})[0];
  };
  CapturedStep step([&] { return two_layers(x, ids); }, {.device = cuda});
  for (const int64_t length : {64, 64, 64, 130, 7}) {
    copy_(ids, floor_divide(arange(130, {.device = cuda}), length));
    const Tensor expected = two_layers(detach(to(x, cpu)).set_requires_grad(), to(ids, cpu));
    EXPECT_TRUE(close(two_layers(x, ids), expected, 1e-4)) << length;
    EXPECT_TRUE(close(step(), expected, 1e-4)) << length;
  }
}

}  // namespace
}  // namespace flashgrad::test
