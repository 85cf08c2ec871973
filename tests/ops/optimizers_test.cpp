// Eight steps of each optimizer against PyTorch's. tests/fixtures/ops.py has the same problem.
#include "testing.h"

namespace flashgrad::test {
namespace {

using MakeOptimizer = std::function<std::unique_ptr<nn::Optimizer>(const Tensors&)>;

template <class Optimizer>
MakeOptimizer with(const decltype(Optimizer::Group::options)& options) {
  return [=](const Tensors& parameters) { return std::make_unique<Optimizer>(parameters, options); };
}

// Both matrices after training, flattened and joined.
Tensor train(const MakeOptimizer& make_optimizer, DType dtype, double clip_to = 0) {
  const Tensor start = square(arange(24, {float64, DeviceTest::GetParam()}));
  const Tensor tall = to(reshape(sin(start), {6, 4}), dtype).set_requires_grad();
  const Tensor flat = to(reshape(cos(slice(start, 0, 0, 18)), {3, 6}), dtype).set_requires_grad();
  const auto optimizer = make_optimizer({tall, flat});
  for (int i = 0; i < 8; ++i) {
    optimizer->zero_grad();
    backward(mean(square(matmul(flat, tanh(tall)) - i % 3)) + mean(pow(tall, 4)));
    if (clip_to > 0) nn::clip_grad_norm({tall, flat}, clip_to);
    optimizer->step();
  }
  return cat({flatten(tall), flatten(flat)});
}

void expect_fixture(const std::string& name, const MakeOptimizer& make_optimizer, double clip_to = 0) {
  static const StateDict fixtures = load_safetensors(fixture("ops.safetensors")).tensors;
  EXPECT_TRUE(close(train(make_optimizer, float64, clip_to), fixtures.at(name), 1e-11)) << name;
}

FG_DEVICE_SUITE(Optimizers);

TEST_P(Optimizers, SgdMatchesPyTorch) {
  expect_fixture("sgd", with<nn::SGD>({.lr = 0.05}));
  expect_fixture("sgd momentum", with<nn::SGD>({.lr = 0.05, .momentum = 0.9, .weight_decay = 0.1}));
  expect_fixture("sgd nesterov", with<nn::SGD>({.lr = 0.05, .momentum = 0.9, .nesterov = true}));
}

MakeOptimizer adamw_in_two_groups(double max_grad_norm) {
  return [=](const Tensors& parameters) {
    nn::AdamWOptions first = {.lr = 0.01, .beta1 = 0.8, .beta2 = 0.95, .weight_decay = 0.1};
    first.max_grad_norm = max_grad_norm;
    nn::AdamWOptions second = first;
    second.lr = 0.03;
    second.weight_decay = 0;
    return std::make_unique<nn::AdamW>(
        std::vector<nn::AdamW::Group>{{{parameters[0]}, first}, {{parameters[1]}, second}});
  };
}

TEST_P(Optimizers, AdamWMatchesPyTorch) {
  expect_fixture("adamw", with<nn::AdamW>({}));
  expect_fixture("adamw clipped", adamw_in_two_groups(0), 2);
  expect_fixture("adamw clipped", adamw_in_two_groups(2));
  EXPECT_FALSE(close(train(adamw_in_two_groups(0), float64), train(adamw_in_two_groups(2), float64), 1e-4));
  EXPECT_TRUE(close(train(adamw_in_two_groups(2), float32), train(adamw_in_two_groups(2), float64), 1e-5));
}

TEST_P(Optimizers, MuonMatchesPyTorch) {
  const auto muon = [](nn::MuonOptions options, DType dtype = float64) {
    options.dtype = dtype;
    return with<nn::Muon>(options);
  };
  expect_fixture("muon", muon({}));
  expect_fixture("muon plain", muon({.weight_decay = 0.1, .nesterov = false}));
  expect_fixture("muon blocks", muon({.row_blocks = 3}));
  EXPECT_TRUE(close(train(muon({}, float32), float32), train(muon({}), float64), 1e-5));
  EXPECT_TRUE(close(train(muon({}, bfloat16), float32), train(muon({}), float64), 0.01));
  EXPECT_TRUE(close(train(muon({}, float16), float32), train(muon({}), float64), 0.002));
}

// A GPU takes these in packs, the tall ones in transposed squares, but for the last two: one has no whole squares, and
// one ends in a partial pack.
TEST_P(Optimizers, MuonMovesEachElementOfLargerMatrices) {
  const auto change = [](const Shape& shape, int64_t row_blocks, DType iteration, DType dtype, Device device) {
    manual_seed(1);
    const Tensor start = to(to(randn(shape), dtype), device);
    const Tensor weight = clone(start).set_requires_grad();
    nn::Muon muon({weight}, {.lr = 0.5, .weight_decay = 0.1, .row_blocks = row_blocks, .dtype = iteration});
    for (int i = 0; i < 2; ++i) {
      weight.set_grad(to(to(randn(shape), dtype), device));
      muon.step();
    }
    return detach(weight) - start;
  };
  for (const auto& [shape, row_blocks] :
       {std::pair<Shape, int64_t>{{16, 272}, 1}, {{288, 32}, 3}, {{40, 16}, 1}, {{3, 7}, 1}}) {
    const Tensor expected = change(shape, row_blocks, float64, float64, cpu);
    EXPECT_LT(relative_error(change(shape, row_blocks, float32, float32, device()), expected), 1e-5) << shape;
    EXPECT_LT(relative_error(change(shape, row_blocks, bfloat16, float32, device()), expected), 0.05) << shape;
  }
}

}  // namespace
}  // namespace flashgrad::test
