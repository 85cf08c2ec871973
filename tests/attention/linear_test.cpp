// linear_attention against its recurrence, a token at a time.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Linear);

// The inputs are q, k, v, log_decay, beta and the state. The last three may be undefined.

/// Both results, side by side.
Tensor joined(const LinearAttentionResult& result) {
  return cat({flatten(to(result.output, result.state.dtype())), flatten(result.state)});
}

Tensor fused(const Tensors& x) { return joined(linear_attention(x[0], x[1], x[2], {x[3], x[4], x[5]})); }

Tensor token_by_token(const Tensors& x) {
  Tensor state = x[5].defined() ? x[5] : zeros({x[0].size(0), x[0].size(1), x[0].size(3), x[2].size(3)}, like(x[0]));
  Tensors rows;
  for (int64_t t = 0; t < x[0].size(2); ++t) {
    const auto at = [&](int i) {
      return x[i].dim() == 4 ? narrow(x[i], 2, t, 1) : unsqueeze(narrow(x[i], 2, t, 1), -1);
    };
    if (x[3].defined()) state = state * exp(at(3));
    const Tensor write = x[4].defined() ? at(4) * (at(2) - matmul(at(1), state)) : at(2);
    state = state + transpose(at(1)) * write;
    rows.push_back(matmul(at(0), state) / std::sqrt(x[0].size(3)));
  }
  return joined({cat(rows, 2), state});
}

/// Bits 0, 1 and 2 of `options` give log_decay, beta and the state.
Tensors draw_inputs(const Shape& shape, int64_t value_size, int options) {
  const auto draw = [](const Shape& sizes) { return randn(sizes, {float64}); };
  const Shape tokens = shape.sub(0, 3);
  const Tensor k = draw(shape);
  // v is strided, as a layer's is.
  return {draw(shape),
          k / norm(k, -1, true),
          transpose(draw({shape[0], shape[2], shape[1], value_size}), 1, 2),
          (options & 1) != 0 ? -0.2 * abs(draw(tokens)) : Tensor(),
          (options & 2) != 0 ? sigmoid(draw(tokens)) : Tensor(),
          (options & 4) != 0 ? draw({shape[0], shape[1], shape[3], value_size}) : Tensor()};
}

Tensors as_leaves(Tensors inputs, Device device, DType dtype) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined())
      inputs[i] = detach(to(to(inputs[i], i < 3 || dtype == float64 ? dtype : float32), device)).set_requires_grad();
  }
  return inputs;
}

/// The results, and then each input's gradient.
Tensors run_both_ways(Tensor (*function)(const Tensors&), Tensors inputs, const Tensor& incoming) {
  const Tensor result = function(inputs);
  std::erase_if(inputs, [](const Tensor& x) { return !x.defined(); });
  Tensors all = grad({result}, inputs, {.grad_outputs = {to(to(incoming, result.dtype()), result.device())}});
  all.insert(all.begin(), result);
  return all;
}

void expect_as_reference(const Tensors& given, Device device, DType dtype = float64, double tolerance = 1e-12) {
  const Tensors ours = as_leaves(given, device, dtype);
  const Tensors plain = as_leaves(ours, cpu, float64);
  const Tensor incoming = to(to(randn({token_by_token(plain).numel()}), dtype), float64);
  const Tensors expected = run_both_ways(token_by_token, plain, incoming);
  const Tensors actual = run_both_ways(fused, ours, incoming);
  for (size_t i = 0; i < expected.size(); ++i) {
    const double size = norm(expected[i]).item();
    // After a log_decay of -50 a gradient is 1e-22, and its relative error means nothing.
    EXPECT_LE(norm(to(to(actual[i], cpu), float64) - expected[i]).item(), tolerance * std::max(size, 1e-6))
        << "result " << i;
  }
  const NoGrad no_grad;
  EXPECT_LE(relative_error(fused(ours), expected[0]), tolerance);
}

TEST_P(Linear, MatchesTheRecurrenceWithEveryOption) {
  for (int options = 0; options < 8; ++options) {
    for (const int64_t length : {1, 32, 71}) {
      SCOPED_TRACE(testing::Message() << "options " << options << ", length " << length);
      expect_as_reference(draw_inputs({length == 1 ? 2 : 1, 2, length, 5}, 19, options), device());
    }
  }
}

TEST_P(Linear, PassesGradcheckWithEveryOption) {
  for (int options = 0; options < 8; ++options) {
    for (const int64_t length : {1, 34}) {
      const Tensors all = as_leaves(draw_inputs({1, 1, length, 2}, 3, options), device(), float64);
      Tensors given = all;
      std::erase_if(given, [](const Tensor& x) { return !x.defined(); });
      const auto call = [&](const Tensors& defined) {
        Tensors x = all;
        for (size_t i = 0, next = 0; i < x.size(); ++i) x[i] = x[i].defined() ? defined[next++] : x[i];
        return fused(x);
      };
      const GradcheckResult result = gradcheck(call, given, {.quick = device() != cpu});
      EXPECT_TRUE(result.passed) << "options " << options << ", length " << length << ": " << result.message;
    }
  }
}

TEST_P(Linear, TakesAnyDecay) {
  for (const int options : {5, 7}) {
    for (const double decay : {0.0, -50.0, -HUGE_VAL}) {
      for (const int64_t every : {1, 16}) {
        SCOPED_TRACE(testing::Message() << "options " << options << ", " << decay << " every " << every);
        Tensors inputs = draw_inputs({1, 1, 50, 4}, 3, options);
        inputs[3] = masked_fill(inputs[3], arange(50) % every == 0, decay);
        expect_as_reference(inputs, device());
        if (device() == cpu) expect_as_reference(inputs, device(), float32, 1e-5);
      }
    }
  }
}

TEST_P(Linear, ServesEachDtypeAndWideHeads) {
  expect_as_reference(draw_inputs({1, 1, 40, 24}, 40, 7), device(), float32, 1e-5);
  // Its operands are rounded to 8 bits.
  expect_as_reference(draw_inputs({1, 1, 40, 24}, 40, 7), device(), bfloat16, 0x1p-7);
  expect_as_reference(draw_inputs({1, 1, 33, 16}, 80, 7), device(), bfloat16, 0x1p-7);
  expect_as_reference(draw_inputs({1, 1, 40, 24}, 40, 7), device(), float16, 0x1p-10);
  expect_as_reference(draw_inputs({1, 1, 33, 256}, 70, 7), device());
  // Tensor cores do not take these sizes.
  expect_as_reference(draw_inputs({1, 1, 33, 12}, 5, 7), device(), bfloat16, 0x1p-7);
  expect_as_reference(draw_inputs({1, 1, 33, 12}, 5, 7), device(), float16, 0x1p-10);
}

TEST_P(Linear, SixteenBitsTakeEveryOption) {
  for (int options = 0; options < 8; ++options) {
    SCOPED_TRACE(testing::Message() << "options " << options);
    Tensors inputs = draw_inputs({1, 1, 135, 16}, 24, options);
    // The state must outlive a chunk to matter.
    if (inputs[3].defined()) inputs[3] = inputs[3] / 10;
    expect_as_reference(inputs, device(), bfloat16, 0x1p-7);
    if (options % 5 == 2) expect_as_reference(inputs, device(), float16, 0x1p-10);
  }
}

TEST_P(Linear, SixteenBitsTakeEachShape) {
  const std::pair<Shape, int64_t> cases[] = {
      {{2, 2, 1, 8}, 8}, {{2, 3, 64, 64}, 64}, {{1, 2, 70, 128}, 128}, {{1, 1, 65, 72}, 200}, {{1, 1, 130, 256}, 16}};
  for (const auto& [shape, value_size] : cases) {
    SCOPED_TRACE(testing::Message() << "length " << shape[2] << ", sizes " << shape[3] << " and " << value_size);
    Tensors inputs = draw_inputs(shape, value_size, 7);
    inputs[3] = inputs[3] / 10;
    expect_as_reference(inputs, device(), bfloat16, 0x1p-7);
  }
}

TEST_P(Linear, SixteenBitsTakeAnyDecay) {
  for (const double decay : {-50.0, -1e30, -HUGE_VAL}) {
    for (const int64_t every : {3, 37}) {
      SCOPED_TRACE(testing::Message() << decay << " every " << every);
      Tensors inputs = draw_inputs({1, 1, 100, 8}, 8, 7);
      const Tensor forgets = arange(100) % every == 2;
      inputs[3] = masked_fill(inputs[3], forgets, decay);
      expect_as_reference(inputs, device(), float16, 0x1p-10);
      if (decay == -50) continue;
      const Tensors x = as_leaves(inputs, device(), bfloat16);
      const Tensor dlog_decay = to(grad({sum(fused(x))}, {x[3]})[0], cpu);
      EXPECT_TRUE(same(dlog_decay * to(forgets, float32), zeros_like(dlog_decay)));
    }
  }
}

// With similar keys, each write erases nearly all of the one before it, and the sums in the inverse cancel.
TEST_P(Linear, SixteenBitsTakeKeysThatAreAlike) {
  Tensors inputs = draw_inputs({1, 1, 128, 32}, 32, 6);
  const Tensor k = inputs[1] + narrow(inputs[1], 2, 0, 1);
  inputs[1] = k / norm(k, -1, true);
  inputs[4] = 1 - inputs[4] / 10;
  expect_as_reference(inputs, device(), bfloat16, 0x1p-7);
}

TEST_P(Linear, SixteenBitsGiveTheSameBitsInAnyLayout) {
  const Tensors x = as_leaves(draw_inputs({2, 2, 20, 72}, 16, 7), device(), bfloat16);
  const Tensor incoming = randn({2, 2, 20, 16}, on(bfloat16));
  // Rows are `gap` longer than their columns, and time comes before heads.
  const auto run = [&](int64_t gap) {
    const auto spaced = [&](const Tensor& t) {
      const Tensor rows = transpose(t, 1, 2);
      return transpose(narrow(cat({narrow(rows, 3, 0, gap), rows}, 3), 3, gap, t.size(3)), 1, 2);
    };
    const Tensor out = linear_attention(spaced(x[0]), spaced(x[1]), spaced(x[2]), {x[3], x[4], x[5]}).output;
    Tensors all = grad({out}, x, {.grad_outputs = {spaced(incoming)}});
    all.push_back(out);
    return all;
  };
  const Tensors aligned = run(8), unaligned = run(3);
  for (size_t i = 0; i < aligned.size(); ++i) EXPECT_TRUE(same(unaligned[i], aligned[i])) << i;
  EXPECT_TRUE(same(aligned.back(), linear_attention(x[0], x[1], x[2], {x[3], x[4], x[5]}).output));
}

// The benchmark's lengths and sizes, on more blocks than a GPU runs at once. float32 takes the general kernel.
TEST(Linear_cuda_gpu_only, SixteenBitsMatchFloat32AtScale) {
  FG_SKIP_WITHOUT_CUDA();
  for (const Shape& shape : {Shape{4, 12, 1024, 64}, Shape{1, 4, 4096, 128}}) {
    Tensors inputs = draw_inputs(shape, shape[3], 7);
    inputs[3] = inputs[3] / 10;
    for (const auto& [dtype, tolerance] : {std::pair{bfloat16, 0x1p-7}, std::pair{float16, 0x1p-10}}) {
      SCOPED_TRACE(testing::Message() << name(dtype) << ", size " << shape[3]);
      const Tensors ours = as_leaves(inputs, cuda, dtype);
      const Tensor incoming = to(randn({ours[2].numel() + ours[5].numel()}), dtype);
      const Tensors expected = run_both_ways(fused, as_leaves(ours, cuda, float32), incoming);
      const Tensors actual = run_both_ways(fused, ours, incoming), again = run_both_ways(fused, ours, incoming);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << "result " << i;
        EXPECT_TRUE(same(again[i], actual[i])) << "result " << i;
      }
    }
  }
}

TEST_P(Linear, AStateMayLeaveTheRangeOfFloat16) {
  const auto filled = [](int64_t time, double value) { return full({1, 1, time, 16}, value, on(float16)); };
  const Tensor large = linear_attention(filled(1100, 0.01), filled(1100, 8), filled(1100, 8)).output;
  EXPECT_TRUE(same(select(large, 2, -1), full({1, 1, 16}, 2816.0)));
  // Here it is at most 2^-26, which float16 rounds to 0.
  const Tensor small = linear_attention(filled(64, 0x1p15), filled(64, 0x1p-16), filled(64, 0x1p-16)).output;
  EXPECT_TRUE(same(select(small, 2, -1), full({1, 1, 16}, 0x1p-9)));
}

TEST_P(Linear, ASequenceMayBeSplitOverTwoCalls) {
  const Tensors x = as_leaves(draw_inputs({1, 2, 45, 6}, 4, 7), device(), float64);
  const auto in_two = [](const Tensors& all) {
    const auto part = [&](int64_t from, int64_t to, const Tensor& state) {
      const auto cut = [&](int i) { return slice(all[i], 2, from, to); };
      return linear_attention(cut(0), cut(1), cut(2), {cut(3), cut(4), state});
    };
    const LinearAttentionResult first = part(0, 11, all[5]);
    const LinearAttentionResult second = part(11, 45, part(11, 11, first.state).state);
    return joined({cat({first.output, second.output}, 2), second.state});
  };
  const Tensor incoming = randn({fused(x).numel()}, {float64});
  const Tensors whole = run_both_ways(fused, x, incoming);
  const Tensors halves = run_both_ways(in_two, x, incoming);
  for (size_t i = 0; i < whole.size(); ++i) EXPECT_TRUE(close(halves[i], whole[i], 1e-12)) << i;
}

TEST(LinearErrors, NameTheirCause) {
  const Tensor x = zeros({1, 2, 3, 4});
  EXPECT_TRUE(throws([&] { linear_attention(x, zeros({1, 1, 3, 4}), x); }, {"linear_attention", "k [1, 1, 3, 4]"}));
  EXPECT_TRUE(throws([&] { linear_attention(x, x, x, {.beta = zeros({1, 3, 2})}); }, {"beta", "[1, 2, 3]"}));
  EXPECT_TRUE(throws([&] { linear_attention(x, x, x, {.state = x}); }, {"state", "[1, 2, 4, 4]"}));
  EXPECT_TRUE(throws([&] { linear_attention(x, x, to(x, float64)); }, {"dtype"}));
}

}  // namespace
}  // namespace flashgrad::test
