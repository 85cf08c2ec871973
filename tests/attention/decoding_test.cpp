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

TEST_P(OneQuery, MatchesItsTwinInEveryDtype) {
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

std::shared_ptr<detail::KeptResult> map_of(const Variant& variant, bool causal = false) {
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
