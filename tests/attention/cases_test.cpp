// One table of cases, run on every kernel against composed float64 attention.
#include <cmath>

#include "targets.h"

namespace flashgrad::test {
namespace {

/// How the inputs and the output's gradient lie in memory.
enum class Layout : unsigned char { contiguous, time_major, column_major, sliced, broadcast };

struct Case {
  const char* name;
  int64_t queries, keys;
  int64_t size = 64;
  int64_t value_size = 0;  ///< 0 for `size`
  int64_t batch = 1;
  int64_t heads = 2;
  int64_t kv_heads = 0;  ///< 0 for `heads`
  bool causal = false;
  double dropout = 0;
  std::optional<double> scale;
  Layout layout = Layout::contiguous;
  bool through_lse = false;
  bool deterministic = false;
};

std::ostream& operator<<(std::ostream& out, const Case& c) { return out << c.name; }

// CMakeLists.txt runs the "wide" ones again on GPUs with less shared memory.
const std::vector<Case>& cases() {
  static const std::vector<Case> all = {
      {.name = "length_1", .queries = 1, .keys = 1, .causal = true},
      {.name = "length_31", .queries = 31, .keys = 31, .batch = 2, .causal = true},
      {.name = "length_129", .queries = 129, .keys = 129, .causal = true},
      {.name = "length_129_full", .queries = 129, .keys = 129},
      {.name = "length_256", .queries = 256, .keys = 256, .causal = true},
      {.name = "length_1025", .queries = 1025, .keys = 1025, .heads = 1, .causal = true},
      {.name = "113_by_203", .queries = 113, .keys = 203},
      {.name = "113_by_203_causal", .queries = 113, .keys = 203, .causal = true},
      {.name = "512_by_256", .queries = 512, .keys = 256, .heads = 1},
      {.name = "512_by_256_causal", .queries = 512, .keys = 256, .heads = 1, .causal = true},
      {.name = "1_by_239", .queries = 1, .keys = 239, .causal = true},
      {.name = "799_by_3", .queries = 799, .keys = 3, .heads = 1},
      {.name = "799_by_3_causal", .queries = 799, .keys = 3, .causal = true},
      {.name = "2_by_5_causal", .queries = 2, .keys = 5, .heads = 4, .causal = true},
      {.name = "5_by_2_causal", .queries = 5, .keys = 2, .heads = 4, .causal = true},
      {.name = "size_1", .queries = 70, .keys = 70, .size = 1},
      {.name = "size_8", .queries = 70, .keys = 70, .size = 8, .causal = true},
      {.name = "size_32", .queries = 200, .keys = 200, .size = 32, .causal = true},
      {.name = "size_40", .queries = 70, .keys = 70, .size = 40},
      {.name = "size_59", .queries = 70, .keys = 70, .size = 59, .causal = true},
      {.name = "wide_96", .queries = 70, .keys = 70, .size = 96},
      {.name = "wide_128", .queries = 270, .keys = 270, .size = 128, .heads = 1, .causal = true},
      {.name = "wide_128_dropout", .queries = 70, .keys = 150, .size = 128, .kv_heads = 1, .dropout = 0.25},
      {.name = "wide_256", .queries = 90, .keys = 140, .size = 256, .heads = 1, .causal = true},
      {.name = "wide_keys", .queries = 40, .keys = 70, .size = 192, .value_size = 24},
      {.name = "wide_values", .queries = 40, .keys = 70, .size = 64, .value_size = 128, .causal = true},
      {.name = "odd_values", .queries = 40, .keys = 70, .size = 32, .value_size = 5},
      {.name = "grouped", .queries = 70, .keys = 140, .batch = 2, .heads = 6, .kv_heads = 2, .causal = true},
      {.name = "dropout_65", .queries = 65, .keys = 65, .batch = 2, .causal = true, .dropout = 0.25},
      {.name = "dropout_grouped", .queries = 150, .keys = 203, .heads = 4, .kv_heads = 2, .dropout = 0.5},
      {.name = "small_scale", .queries = 70, .keys = 70, .scale = 0.01},
      {.name = "zero_scale", .queries = 70, .keys = 70, .causal = true, .scale = 0},
      {.name = "negative_scale", .queries = 70, .keys = 70, .causal = true, .scale = -0.125},
      {.name = "time_major", .queries = 50, .keys = 70, .batch = 2, .causal = true, .layout = Layout::time_major},
      {.name = "column_major", .queries = 50, .keys = 70, .layout = Layout::column_major},
      {.name = "sliced", .queries = 50, .keys = 70, .batch = 2, .layout = Layout::sliced},
      {.name = "broadcast", .queries = 50, .keys = 70, .batch = 2, .layout = Layout::broadcast},
      {.name = "lse", .queries = 150, .keys = 100, .causal = true, .dropout = 0.25, .through_lse = true},
      {.name = "deterministic", .queries = 300, .keys = 400, .heads = 3, .causal = true, .deterministic = true},
      {.name = "deterministic_128", .queries = 140, .keys = 520, .size = 128, .heads = 3, .deterministic = true},
      {.name = "short_128", .queries = 128, .keys = 200, .size = 128, .causal = true, .dropout = 0.25},
      {.name = "wide_deterministic", .queries = 40, .keys = 300, .size = 256, .heads = 3, .deterministic = true},
  };
  return all;
}

/// The same values, laid out otherwise. For `broadcast`, they are equal across the batch.
Tensor laid_out(const Tensor& x, Layout layout) {
  switch (layout) {
    case Layout::time_major:
      return transpose(contiguous(transpose(x, 1, 2)), 1, 2);
    case Layout::column_major:
      return transpose(contiguous(transpose(x)));
    case Layout::sliced: {  // rows start at odd addresses, and NaN lies between them
      const Tensor padded = pad(repeat_interleave(x, 2, 2), {1, 2, 1, 0}, NAN);
      return narrow(slice(padded, 2, 1, to_end, 2), 3, 1, x.size(3));
    }
    case Layout::broadcast:
      return expand(narrow(x, 0, 0, 1), x.shape());
    default:
      return x;
  }
}

struct Inputs {
  Tensor q, k, v, dout, dlse;
};

constexpr std::array<const char*, 5> result_names = {"output", "dq", "dk", "dv", "lse"};

template <class Attend>
Tensors results(const Case& c, const Inputs& inputs, const Target& target, Attend attend) {
  const auto place = [&](const Tensor& x) { return detach(laid_out(target.leaf(x), c.layout)); };
  const Tensors qkv = {place(inputs.q).set_requires_grad(), place(inputs.k).set_requires_grad(),
                       place(inputs.v).set_requires_grad()};
  const AttentionResult result = attend(qkv[0], qkv[1], qkv[2]);
  Tensors outputs = {result.output};
  Tensors given = {place(inputs.dout)};
  if (c.through_lse) {
    outputs.push_back(result.lse);
    given.push_back(to(to(inputs.dlse, result.lse.dtype()), target.device));
  }
  const Tensors grads = grad(outputs, qkv, {.grad_outputs = given});
  return {detach(result.output), grads[0], grads[1], grads[2], detach(result.lse)};
}

double rms(const Tensor& x) { return std::sqrt(mean(square(x)).item()); }
double rms_error(const Tensor& actual, const Tensor& exact) { return rms(to(to(actual, cpu), float64) - exact); }

using AttentionCases = testing::TestWithParam<std::tuple<Target, Case>>;

TEST_P(AttentionCases, MatchComposedAttention) {
  const Target& target = std::get<0>(GetParam());
  const Case& c = std::get<1>(GetParam());
  FG_SKIP_UNLESS_RUNS(target);
  set_deterministic(c.deterministic);
  const int64_t kv_heads = c.kv_heads != 0 ? c.kv_heads : c.heads;
  const int64_t value_size = c.value_size != 0 ? c.value_size : c.size;
  const Inputs inputs = {
      exact_randn({c.batch, c.heads, c.queries, c.size}), exact_randn({c.batch, kv_heads, c.keys, c.size}),
      exact_randn({c.batch, kv_heads, c.keys, value_size}), exact_randn({c.batch, c.heads, c.queries, value_size}),
      exact_randn({c.batch, c.heads, c.queries})};

  // The reference takes its dropout mask from the CPU, so every kernel must draw that one, forward and backward.
  constexpr uint64_t seed = 7;
  const Target exact_target = {"", cpu, AttentionKernel::cpu, float64};
  Composition how = {.causal = c.causal, .scale = c.scale};
  if (c.dropout > 0) how.keep = dropout_factors(exact_target, {c.batch, c.heads, c.queries, c.keys}, c.dropout, seed);
  const auto compose = [&](const Tensor& q, const Tensor& k, const Tensor& v) {
    return composed_attention(q, k, v, how);
  };
  const Tensors exact = results(c, inputs, exact_target, compose);

  const AttentionOptions options = {.causal = c.causal,
                                    .dropout = c.dropout,
                                    .scale = c.scale,
                                    .kernel = target.kernel,
                                    .generator = Generator(seed)};
  const Tensors fused = results(c, inputs, target, [&](const Tensor& q, const Tensor& k, const Tensor& v) {
    return attention_with_lse(q, k, v, options);
  });

  const double tolerance = target.dtype == float64 ? 1e-12 : 2e-5;
  EXPECT_TRUE(close(fused[4], exact[4], tolerance)) << "lse";
  if (!detail::is_half(target.dtype)) {
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(close(fused[i], exact[i], tolerance)) << result_names[i];
    return;
  }
  // The last term is float32's rounding, which is all that is left where the composed result is exact.
  const Tensors composed = results(c, inputs, {"", cpu, AttentionKernel::cpu, target.dtype}, compose);
  for (int i = 0; i < 4; ++i) {
    const double allowed = (i == 0 || target.dtype == float16 ? 2 : 3) * rms_error(composed[i], exact[i]) + 1e-6;
    EXPECT_LE(rms_error(fused[i], exact[i]), allowed) << result_names[i];
  }
}

std::vector<std::tuple<Target, Case>> served_cases() {
  // These differ from their bfloat16 forms in their numbers alone, so the other tests leave them out.
  std::vector<Target> all = {{"cuda_simple_float16", cuda, AttentionKernel::simple, float16},
                             {"cuda_tensor_core_float16", cuda, AttentionKernel::tensor_core, float16},
                             {"cuda_hopper_float16", cuda, AttentionKernel::hopper, float16}};
  all.insert(all.end(), targets().begin(), targets().end());
  std::vector<std::tuple<Target, Case>> served;
  for (const Target& target : all) {
    for (const Case& c : cases()) {
      if (std::max(c.size, c.value_size) <= target.widest_head()) served.emplace_back(target, c);
    }
  }
  return served;
}

INSTANTIATE_TEST_SUITE_P(, AttentionCases, testing::ValuesIn(served_cases()), [](const auto& instance) {
  return std::get<0>(instance.param).name + "_" + std::get<1>(instance.param).name;
});

}  // namespace
}  // namespace flashgrad::test
