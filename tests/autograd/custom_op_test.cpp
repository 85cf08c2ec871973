// What a custom op's backward may read, and when it can be differentiated again.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(CustomOps);

TEST_P(CustomOps, NoticeACapturedTensorThatChanged) {
  const Tensor x = ones({}, on(float32, true)), factor = full({}, 2, on()), calls = zeros({}, on());
  const auto backward = [&](const Backward& pass) {
    add_(calls, 1);
    return Tensors{pass.grad() * factor};
  };
  const auto scale = [&](const Tensor& input) {
    return custom_op(
        "scale", {input}, [&] { return input * factor; }, backward);
  };
  const Tensor twice = scale(scale(x));
  const Tensor recorded = record(x.detach() * factor, {.name = "by_hand", .inputs = {x}, .backward = backward});
  // Neither a tensor that backward itself keeps up nor the incoming gradient has to stay as it was.
  const Tensor incoming = zeros({}, on());
  const Tensor late = scale(x);
  fill_(incoming, 3);
  EXPECT_EQ(grad({twice}, {x}, {.retain_graph = true})[0].item(), 4);
  EXPECT_EQ(grad({late}, {x}, {.grad_outputs = {incoming}})[0].item(), 6);
  EXPECT_EQ(calls.item(), 3);

  fill_(factor, 5);
  EXPECT_TRUE(throws([&] { twice.backward(); }, {"scale", "changed in place"}));
  EXPECT_TRUE(throws([&] { recorded.backward(); }, {"by_hand", "changed in place"}));
}

TEST_P(CustomOps, HaveSecondOrderGradientsIfTheirBackwardIsPlainOps) {
  const Tensor x = randn({4}, on(float64, true)), gain = randn({4}, on(float64));
  const auto backward = [&](const Backward& pass) {
    return Tensors{pass.grad() * gain * pass.saved(1) * cos(pass.saved(0))};
  };
  const Tensor y = custom_op(
      "wave", {x}, [&] { return exp(gain * sin(x)); }, backward);
  const auto curvature = [&](const Tensor& output) {
    return grad({grad({output.sum()}, {x}, {.create_graph = true})[0].sum()}, {x})[0];
  };
  EXPECT_TRUE(close(curvature(y), curvature(exp(gain * sin(x))), 1e-12));
}

TEST(CustomOp, RefuseSecondOrderGradientsThatWouldBeWrong) {
  const Tensor x = full({1}, 2, {.dtype = float64, .requires_grad = true});
  const auto expect_refused = [&](const std::function<Tensor()>& forward, const std::function<Tensor(Tensor)>& slope) {
    const auto backward = [&](const Backward& pass) { return Tensors{pass.grad() * slope(pass.saved(0))}; };
    const Tensor y = custom_op("cube", {x}, forward, backward);
    EXPECT_EQ(grad({y}, {x}, {.retain_graph = true})[0].item(), 12);
    EXPECT_TRUE(throws([&] { grad({y}, {x}, {.create_graph = true}); }, {"cube", "higher-order", "pass.saved"}));
  };
  Tensor squared;
  const auto forward = [&] { return (squared = x * x) * x; };
  expect_refused(forward, [&](const Tensor&) { return 3 * squared; });
  expect_refused(forward, [](const Tensor& input) { return 3 * input * input.item(); });
  expect_refused(forward, [](const Tensor& input) { return 3 * input * input.span<const double>()[0]; });
  expect_refused(forward, [](const Tensor& input) { return 3 * input * input.detach(); });
  expect_refused(forward, [](const Tensor& input) {
    const NoGrad no_grad;
    return 3 * input * input;
  });
}

}  // namespace
}  // namespace flashgrad::test
