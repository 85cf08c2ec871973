// The ops on images, beyond their rows in the op table.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

using ImageOp = std::function<Tensor(const Tensors&)>;

/// The output and every gradient, for inputs that bfloat16 holds exactly.
Tensors results_on(const TensorOptions& where, const ImageOp& op, const std::vector<Shape>& shapes) {
  manual_seed(1);
  const auto drawn = [&](const Shape& shape) { return copy_(empty(shape, where), to(randn(shape), bfloat16)); };
  Tensors inputs;
  for (const Shape& shape : shapes) inputs.push_back(drawn(shape).set_requires_grad());
  const Tensor out = op(inputs);
  Tensors results = grad({out}, inputs, {.grad_outputs = {drawn(out.shape())}});
  results.push_back(out);
  return results;
}

void expect_as_on_cpu(const ImageOp& op, const std::vector<Shape>& shapes) {
  const Tensors expected = results_on({float64, cpu}, op, shapes);
  for (const auto& [dtype, tolerance] : {std::pair(float64, 1e-13), {float32, 2e-6}, {bfloat16, 8e-3}}) {
    const Tensors actual = results_on({dtype, cuda}, op, shapes);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LE(relative_error(actual[i], expected[i]), tolerance)
          << "result " << i << " in " << name(dtype) << " on " << to_string(shapes[0]);
    }
  }
}

TEST(ImagesOn_cuda, ConvolveAsTheCpuDoes) {
  FG_SKIP_WITHOUT_CUDA();
  const auto expect = [](const Shape& x, const Shape& weight, const Conv2dOptions& options) {
    expect_as_on_cpu([&](const Tensors& in) { return conv2d(in[0], in[1], in[2], options); }, {x, weight, {weight[0]}});
  };
  expect({3, 1, 9, 16}, {5, 1, 3, 3}, {.padding = 1});                     // one matmul per image
  expect({3, 5, 8, 8}, {2, 5, 3, 3}, {.padding = 1});                      // but not for the weight's gradient
  expect({1, 3, 13, 11}, {2, 3, 7, 5}, {.stride = {2, 3}, .padding = 4});  // threads share the taps
  expect({2, 3, 14, 9}, {6, 1, 2, 3}, {.stride = {4, 2}, .dilation = {6, 3}, .groups = 3});
  expect({2, 3, 7, 5}, {2, 3, 1, 1}, {.stride = 3});           // most pixels are never read
  expect({1, 1, 1, 70}, {2, 1, 1, 37}, {.padding = {0, 40}});  // some windows see only padding
}

TEST(ImagesOn_cuda, PoolAndInterpolateAsTheCpuDoes) {
  FG_SKIP_WITHOUT_CUDA();
  const std::vector<ImageOp> ops = {
      [](const Tensors& in) { return max_pool2d(in[0], 5, {.stride = 1, .padding = 2}); },
      [](const Tensors& in) { return max_pool2d(in[0], 2, {.stride = 3}); },
      [](const Tensors& in) { return avg_pool2d(in[0], 2, {.stride = 3}); },
      [](const Tensors& in) { return adaptive_avg_pool2d(in[0], Size2d(19, 2)); },
      [](const Tensors& in) { return interpolate(in[0], {.scale_factor = Scale2d(0.4, 3.3)}); },
      [](const Tensors& in) { return interpolate(in[0], {.size = 17, .mode = Interpolation::bilinear}); }};
  for (const ImageOp& op : ops) expect_as_on_cpu(op, {{1, 7, 6, 41}});
}

TEST(ImagesOn_cuda, NormalizeAsTheCpuDoes) {
  FG_SKIP_WITHOUT_CUDA();
  // From sets that are less than a warp's work to ones in many unequal pieces, with and without whole packs.
  for (const Shape& x : {Shape{3, 6, 9}, {2, 70, 8}, {3, 2, 2053}, {1, 2, 17000}, {5, 4, 200}}) {
    const std::vector<Shape> shapes = {x, {x[1]}, {x[1]}};
    expect_as_on_cpu([](const Tensors& in) { return batch_norm(in[0], {in[1], in[2]}); }, shapes);
    for (const int64_t groups : {1, 2}) {
      expect_as_on_cpu([&](const Tensors& in) { return group_norm(in[0], groups, in[1], in[2]); }, shapes);
    }
  }
}

TEST(ImagesOn_cuda, HaveTheSecondOrdersOfTheCpu) {
  FG_SKIP_WITHOUT_CUDA();
  const ImageOp gradients = [](const Tensors& in) {
    Tensor x = max_pool2d(batch_norm(conv2d(in[0], in[1], {}, {.padding = 1})), 2);
    x = conv_transpose2d(group_norm(x, 2), in[1], {}, {.stride = 2});
    const Tensors first = grad({sum(sin(interpolate(x, {.size = 5})))}, in, {.create_graph = true});
    return cat({flatten(first[0]), flatten(first[1])});
  };
  const std::vector<Shape> shapes = {{2, 3, 8, 8}, {4, 3, 3, 3}};
  const Tensors expected = results_on({float64, cpu}, gradients, shapes);
  const Tensors actual = results_on({float64, cuda}, gradients, shapes);
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_LE(relative_error(actual[i], expected[i]), 1e-12) << i;
}

FG_DEVICE_SUITE(Images);

TEST_P(Images, AverageMoreThanFloat16CanSum) {
  const Tensor x = full({1, 1, 200, 200}, 100.0, on(float16));
  for (const int size : {1, 2}) EXPECT_TRUE(same(adaptive_avg_pool2d(x, size), full({1, 1, size, size}, 100.0)));
}

TEST_P(Images, KeepAnInfinityOrANanWithinItsWindows) {
  const double nan = std::numeric_limits<double>::quiet_NaN(), inf = std::numeric_limits<double>::infinity();
  const auto row = [](std::initializer_list<double> values) { return tensor(values, {1, 1, 1, -1}, on()); };
  const Tensor x = row({-inf, -inf, 1, nan, 2, 4}).set_requires_grad();
  EXPECT_TRUE(same(avg_pool2d(x, {1, 2}), row({-inf, nan, 3}), nan_matches));
  EXPECT_TRUE(same(interpolate(x, {.size = {1, 3}}), row({-inf, 1, 2})));
  const Tensor largest = max_pool2d(x, {1, 2});
  EXPECT_TRUE(same(largest, row({-inf, nan, 4}), nan_matches));
  EXPECT_TRUE(same(grad({sum(largest)}, {x})[0], row({1, 0, 0, 1, 0, 1})));
}

TEST_P(Images, ConvolveNoChannelsToTheBias) {
  const Tensor bias = tensor({1.0, 2.0}, {2}, on()), expected = expand(reshape(bias, {1, 2, 1, 1}), {1, 2, 2, 2});
  EXPECT_TRUE(same(conv2d(ones({1, 0, 2, 2}, on()), ones({2, 0, 1, 1}, on()), bias), expected));
  EXPECT_TRUE(same(conv_transpose2d(ones({1, 0, 2, 2}, on()), ones({0, 2, 1, 1}, on()), bias), expected));
}

TEST(ImageLayers, HavePyTorchsShapesAndInitialValues) {
  const nn::ConvTranspose2d up(64, 32, {2, 4}, {.stride = 2, .output_padding = 1, .groups = 2});
  EXPECT_EQ(up.state_dict().at("weight").shape(), Shape({64, 16, 2, 4}));
  EXPECT_EQ(up.state_dict().at("bias").shape(), Shape({32}));
  const double bound = 1 / std::sqrt(16.0 * 2 * 4);
  EXPECT_NEAR(max(abs(up.weight)).item(), bound, 0.01 * bound);
  EXPECT_NEAR(max(abs(up.bias)).item(), 0.9 * bound, 0.1 * bound);
  const Tensor x = up(randn({1, 64, 3, 3}));
  EXPECT_EQ(x.shape(), Shape({1, 32, 7, 9}));
  const nn::Sequential there_and_back(nn::Upsample({.scale_factor = 4}), nn::AvgPool2d(2), nn::Identity(),
                                      nn::AdaptiveAvgPool2d({7, 9}));
  EXPECT_TRUE(close(there_and_back(x), x, 1e-6));
}

TEST(ImageErrors, NameTheCause) {
  const Tensor x = ones({1, 2, 3, 3}), weight = ones({2, 4, 2, 2});
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, ones({4, 2, 2, 2})); }, {"conv_transpose2d", "[in, out / groups"}));
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, weight, ones({2})); }, {"bias [2]", "4 channels"}));
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, weight, {}, {.output_padding = 1}); }, {"output padding [1, 1]"}));
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, weight, {}, {.padding = 2}); }, {"no pixels", "[2, 2]"}));
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, weight, {}, {.stride = 1 << 20}); }, {"2^29 pixels"}));
  EXPECT_TRUE(throws([&] { interpolate(x, {}); }, {"interpolate", "size or a scale_factor"}));
  EXPECT_TRUE(throws([&] { interpolate(x, {.size = 2, .scale_factor = 2}); }, {"not both"}));
  EXPECT_TRUE(throws([&] { interpolate(x, {.size = {2, -1}}); }, {"positive", "[2, -1]"}));
  EXPECT_TRUE(throws([&] { interpolate(x, {.scale_factor = 0.1}); }, {"scale_factor 0.1", "side of 0"}));
  EXPECT_TRUE(throws([&] { interpolate(x, {.size = 2, .align_corners = true}); }, {"align_corners", "bilinear"}));
  EXPECT_TRUE(throws([&] { interpolate(ones({2, 3, 3}), {.size = 2}); }, {"[batch, channels", "[2, 3, 3]"}));
  EXPECT_TRUE(throws([&] { adaptive_avg_pool2d(x, 0); }, {"adaptive_avg_pool2d", "positive"}));
  EXPECT_TRUE(throws([&] { adaptive_avg_pool2d(ones({1, 0, 3}), 1); }, {"no pixels"}));
  static_assert(!std::is_convertible_v<double, Size2d>);
}

}  // namespace
}  // namespace flashgrad::test
