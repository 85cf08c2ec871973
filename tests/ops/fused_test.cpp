// Each fused op against its reference, which is composed of plain ops.
#include <cmath>
#include <numbers>

#include "testing.h"

namespace flashgrad::test {
namespace {

using Function = std::function<Tensor(const Tensors&)>;

Tensor composed_rms_norm(const Tensor& x, double eps) { return x * rsqrt(mean(x * x, -1, true) + eps); }
Tensor composed_layer_norm(const Tensor& x) { return composed_rms_norm(x - mean(x, -1, true), 1e-5); }

Tensor composed_gelu(const Tensor& x) {
  return 0.5 * x * (1 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Tensor composed_rotary(const Tensor& x, int64_t offset) {
  const Tensor times = reshape(arange(offset, offset + x.size(1), 1, like(x)), {-1, 1, 1});
  const Tensor angle = times * pow(10000, arange(0, x.size(3), 2, like(x)) / -x.size(3));
  const Tensors halves = chunk(x, 2, -1);
  return cat({halves[0] * cos(angle) - halves[1] * sin(angle), halves[0] * sin(angle) + halves[1] * cos(angle)}, -1);
}

// The output, then the gradient of each input. Every call draws the same random numbers.
Tensors evaluate(const Function& function, Tensors inputs, DType dtype, Device device) {
  for (Tensor& input : inputs) input = clone(to(to(input, dtype), device)).set_requires_grad();
  manual_seed(1);
  const Tensor output = function(inputs);
  // Drawn on the CPU, because a GPU's normal numbers may differ in the last bit.
  const Tensor weights = to(to(randn(output.shape(), {bfloat16}), output.dtype()), device);
  Tensors results = grad({output}, inputs, {.grad_outputs = {weights}});
  results.insert(results.begin(), output);
  return results;
}

// The reference runs on the CPU in float64, from inputs that bfloat16 holds exactly.
void expect_same_as_reference(Device device, const std::vector<Shape>& shapes, const Function& fused,
                              const Function& reference) {
  Tensors values;
  values.reserve(shapes.size());
  for (const Shape& shape : shapes) values.push_back(randn(shape, {bfloat16}));
  const Tensors expected = evaluate(reference, values, float64, cpu);
  for (const auto& [dtype, limit] : {std::pair(float64, 1e-12), {float32, 1e-5}, {bfloat16, 0.02}, {float16, 0.0025}}) {
    const Tensors actual = evaluate(fused, values, dtype, device);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LT(relative_error(actual[i], expected[i]), limit)
          << "result " << i << " on " << shapes[0] << " in " << name(dtype);
    }
  }
}

// Widths below, at and past whole vectors and warps, and enough rows for several threads.
constexpr std::pair<int64_t, int64_t> row_sizes[] = {{3, 7}, {5, 64}, {257, 131}, {9, 4099}};

FG_DEVICE_SUITE(FusedOp);

TEST_P(FusedOp, Norms) {
  for (const auto& [rows, width] : row_sizes) {
    expect_same_as_reference(
        device(), {{rows, width}, {width}, {width}}, [](const Tensors& x) { return layer_norm(x[0], x[1], x[2]); },
        [](const Tensors& x) { return composed_layer_norm(x[0]) * x[1] + x[2]; });
    expect_same_as_reference(
        device(), {{rows, width}, {width}}, [](const Tensors& x) { return rms_norm(x[0], x[1]); },
        [](const Tensors& x) { return composed_rms_norm(x[0], 1e-6) * x[1]; });
  }
}

TEST_P(FusedOp, LayerNormKeepsItsDigitsFarFromZero) {
  const Tensor x = randn({3, 200}, on()) + 1000;
  EXPECT_TRUE(close(layer_norm(x), composed_layer_norm(to(x, float64)), 1e-3));
}

TEST_P(FusedOp, AddNormWithDropout) {
  for (const auto& [rows, width] : row_sizes) {
    for (const bool rms : {false, true}) {
      const auto fused = [=](const Tensors& x) {
        const AddNormResult result = add_norm(x[0], x[1], {.weight = x[2], .rms = rms, .dropout = 0.25});
        return stack({result.sum, result.normalized});
      };
      const auto reference = [=](const Tensors& x) {
        const Tensor total = x[0] + x[1] * dropout(ones_like(x[1]), 0.25);
        return stack({total, (rms ? composed_rms_norm(total, 1e-5) : composed_layer_norm(total)) * x[2]});
      };
      expect_same_as_reference(device(), {{rows, width}, {rows, width}, {width}}, fused, reference);
    }
  }
}

// Columns that share a register, fill it or spill over; lines that end inside one, or are summed in several stretches.
TEST_P(FusedOp, SoftmaxDownColumns) {
  const auto reference = [](const Tensors& x) { return exp(x[0]) / sum(exp(x[0]), 1, true); };
  for (const int64_t width : {1, 2, 3, 4, 5, 8, 17, 35}) {
    for (const int64_t length : {3, 17, width < 5 ? 515 : 32}) {
      expect_same_as_reference(
          device(), {{2, length, width}}, [](const Tensors& x) { return softmax(x[0], 1); }, reference);
      expect_same_as_reference(
          device(), {{2, length, width}}, [](const Tensors& x) { return log_softmax(x[0], 1); },
          [&](const Tensors& x) { return log(reference(x)); });
    }
  }
}

TEST_P(FusedOp, SoftmaxKeepsNarrowColumnsApart) {
  const Tensor levels = tensor({1e4F, -1e4F, NAN, 0.0F}, {1, 4});
  const Tensor weights = softmax(to(levels + zeros({37, 4}), device()), 0);
  for (const int64_t column : {0, 1, 3})
    EXPECT_TRUE(close(select(weights, 1, column), full({37}, 1.0 / 37, {float32, device()}), 1e-6)) << column;
  EXPECT_TRUE(all(isnan(select(weights, 1, 2))).item<bool>());
}

TEST_P(FusedOp, CrossEntropy) {
  for (const auto& [rows, width] : row_sizes) {
    const int64_t classes = width - 2;
    const Tensor targets = randint(0, classes, {rows});
    const Tensor ignored = arange(rows) % 3 == 1;
    const auto fused = [&](const Tensors& x) {
      return cross_entropy(x[0], to(masked_fill(targets, ignored, -100), device()),
                           {.label_smoothing = 0.1, .classes = classes});
    };
    const auto reference = [&](const Tensors& x) {
      const Tensor wanted = 0.9 * to(one_hot(targets, classes), float64) + 0.1 / static_cast<double>(classes);
      const Tensor losses = -sum(wanted * log_softmax(narrow(x[0], 1, 0, classes)), 1);
      return sum(masked_fill(losses, ignored, 0)) / sum(!ignored);
    };
    expect_same_as_reference(device(), {{rows, width}}, fused, reference);
  }
}

TEST_P(FusedOp, CrossEntropyOverwritesOnlyLogitsThatNobodyHolds) {
  const Tensor x = randn({64, 1000}, {float32, device(), true});
  const Tensor targets = randint(0, 990, {64}, {.device = device()});
  fill_(select(targets, 0, 3), -100);
  const auto loss_of = [&](Tensor logits) { return cross_entropy(std::move(logits), targets, {.classes = 990}); };

  const Tensor held = x * 2;
  const Tensor expected = grad({loss_of(held)}, {x})[0];
  EXPECT_TRUE(close(held, x * 2, 0));

  const int64_t before = memory_stats(device()).used_bytes;
  reset_peak_memory(device());
  const Tensor loss = loss_of(x * 2);
  EXPECT_LT(memory_stats(device()).peak_bytes - before, 6 * x.numel());
  EXPECT_TRUE(close(grad({loss}, {x})[0], expected, 0));
}

// The Hopper matmul kernel takes 128 rows or more in bfloat16. The last case gives each of its consumers several tiles.
TEST_P(FusedOp, FeedForward) {
  const int64_t many_rows = device() == cuda && !emulated() ? 40001 : 1100;
  // Hopper's own kernel takes only a matmul with enough tiles for the GPU.
  const int64_t deep_rows = device() == cuda && !emulated() ? 4483 : 131;
  for (const auto& [rows, width, hidden] :
       std::vector<std::array<int64_t, 3>>{{5, 7, 13}, {256, 8, 8}, {deep_rows, 392, 264}, {many_rows, 72, 200}}) {
    const std::vector<Shape> shapes = {{rows, width}, {hidden, width}, {width, hidden}, {hidden}, {width}};
    // It keeps the hidden values near 1, and so the weights' gradients of many rows within float16's range.
    const double scale = std::exp2(-std::round(std::log2(width) / 2));
    expect_same_as_reference(
        device(), shapes,
        [=](const Tensors& x) {
          return feed_forward(x[0] * scale, x[1], x[2], {Activation::gelu, x[3], x[4]});
        },
        [=](const Tensors& x) {
          return matmul(composed_gelu(matmul(x[0] * scale, transpose(x[1])) + x[3]), transpose(x[2])) + x[4];
        });
    expect_same_as_reference(
        device(), {shapes.begin(), shapes.begin() + 3},
        [=](const Tensors& x) { return feed_forward(x[0] * scale, x[1], x[2], {Activation::relu_squared}); },
        [=](const Tensors& x) { return matmul(pow(relu(matmul(x[0] * scale, transpose(x[1]))), 2), transpose(x[2])); });
  }
}

TEST_P(FusedOp, LinearWithActivations) {
  const auto affine = [](const Tensors& x) { return sum(unsqueeze(x[0], -2) * x[1], -1) + x[2]; };
  for (const auto& [rows, width] : row_sizes) {
    const std::vector<Shape> shapes = {{rows, 3}, {width, 3}, {width}};
    expect_same_as_reference(
        device(), shapes, [](const Tensors& x) { return linear(x[0], x[1], x[2], Activation::gelu); },
        [&](const Tensors& x) { return composed_gelu(affine(x)); });
    expect_same_as_reference(
        device(), shapes, [](const Tensors& x) { return linear(x[0], x[1], x[2], Activation::relu_squared); },
        [&](const Tensors& x) { return square(maximum(affine(x), 0)); });
  }
}

TEST_P(FusedOp, Embedding) {
  for (const auto& [rows, width] : row_sizes) {
    const Tensor ids = randint(0, 5, {rows});
    expect_same_as_reference(
        device(), {{5, width}}, [&](const Tensors& x) { return embedding(to(ids, device()), x[0]); },
        [&](const Tensors& x) { return matmul(to(one_hot(ids, 5), float64), x[0]); });
  }
}

TEST_P(FusedOp, Rotary) {
  for (const int64_t size : {6, 48, 64, 166, 528}) {
    const Shape shape = {2, size < 512 ? 45 : 2, 3, size};
    expect_same_as_reference(
        device(), {shape}, [](const Tensors& x) { return rotary(x[0], {.offset = 5000}); },
        [](const Tensors& x) { return composed_rotary(x[0], 5000); });
    expect_same_as_reference(
        device(), {shape}, [](const Tensors& x) { return rotary(x[0], {.normalize = true, .heads = 2}); },
        [](const Tensors& x) {
          return cat({composed_rotary(composed_rms_norm(slice(x[0], 2, 0, 2), 1e-6), 0), slice(x[0], 2, 2)}, 2);
        });
  }
}

}  // namespace
}  // namespace flashgrad::test
