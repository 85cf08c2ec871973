#include <flashgrad/nn/recurrent.h>

#include <cmath>
#include <limits>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(RecurrentLayers);

constexpr nn::RecurrentOptions two_ways = {.num_layers = 2, .bidirectional = true};

Tensors results_of(const nn::LSTM& lstm, const Tensor& x, const nn::LSTMInputs& inputs) {
  const auto [output, h, c] = lstm(x, inputs);
  return {output, h, c};
}

Tensors results_of(const nn::GRU& gru, const Tensor& x, const nn::LSTMInputs& inputs) {
  const auto [output, h] = gru(x, {.lengths = inputs.lengths, .h = inputs.h});
  return {output, h};
}

Tensor joined_flat(Tensors parts) {
  for (Tensor& part : parts) part = flatten(part);
  return cat(parts);
}

/// A case of tests/fixtures/recurrent.py, with NaN in the padding of the input and of the output's gradient.
template <class Layer>
struct StoredCase {
  StoredCase(bool full, DType dtype, Device device)
      : layer(2, 3, full ? two_ways : nn::RecurrentOptions{.bias = false}) {
    const std::string prefix =
        std::string(std::is_same_v<Layer, nn::LSTM> ? "LSTM" : "GRU") + (full ? ".full." : ".bare.");
    StateDict weights;
    for (const auto& [key, value] : load_safetensors(fixture("recurrent.safetensors")).tensors) {
      if (key.starts_with(prefix)) theirs[key.substr(prefix.size())] = value;
      if (key.starts_with(prefix + "weight.")) weights[key.substr(key.rfind('.') + 1)] = value;
    }
    layer.to(dtype);
    layer.to(device);
    layer.load_state_dict(weights);
    if (full) {
      inputs.lengths = to(theirs.at("lengths"), device);
      const Tensor padding = unsqueeze(arange(5) >= unsqueeze(theirs.at("lengths"), 1), 2);
      for (const char* key : {"input.x", "incoming.output"}) {
        theirs[key] = masked_fill(theirs.at(key), padding, std::numeric_limits<double>::quiet_NaN());
      }
    }
    const auto placed = [&](const std::string& key) { return to(to(theirs.at(key), dtype), device); };
    for (const auto& [key, leaf] : {std::pair{"input.x", &x}, {"input.h", &inputs.h}, {"input.c", &inputs.c}}) {
      if (theirs.contains(key)) leaves.push_back(*leaf = placed(key).set_requires_grad());
    }
    for (const Tensor& parameter : layer.parameters()) leaves.push_back(parameter);
    for (const std::string key : {"output", "h", "c"}) {
      if (!theirs.contains("result." + key)) continue;
      expected.push_back(theirs.at("result." + key));
      incoming.push_back(placed("incoming." + key));
    }
  }

  /// Checks the results and their gradients, and returns the gradients.
  Tensor check(DType dtype, double tolerance, bool create_graph = false) const {
    const Tensors results = results_of(layer, x, inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(results[i].dtype(), dtype);
      EXPECT_TRUE(close(results[i], expected[i], tolerance)) << "result " << i;
    }
    Tensor first = joined_flat(grad(results, leaves, {.grad_outputs = incoming, .create_graph = create_graph}));
    EXPECT_TRUE(close(first, theirs.at("first"), tolerance));
    return first;
  }

  Layer layer;
  StateDict theirs;
  Tensor x;
  nn::LSTMInputs inputs;
  Tensors leaves, expected, incoming;
};

/// Calls `test.template operator()<Layer>()` for both layers.
template <class Test>
void for_both_layers(Test test) {
  {
    SCOPED_TRACE("LSTM");
    test.template operator()<nn::LSTM>();
  }
  SCOPED_TRACE("GRU");
  test.template operator()<nn::GRU>();
}

TEST_P(RecurrentLayers, GivePyTorchsValuesAndGradientsInEveryDtype) {
  // Fused kernels give the same bits, and the emulator would compile each for each dtype.
  const Fusion fusion(!emulated());
  for_both_layers([&]<class Layer>() {
    for (const auto& [dtype, tolerance] :
         {std::pair{float64, 1e-12}, {float32, 2e-6}, {float16, 4e-3}, {bfloat16, 3e-2}}) {
      SCOPED_TRACE(name(dtype));
      for (const bool full : {true, false}) StoredCase<Layer>(full, dtype, device()).check(dtype, tolerance);
      if (dtype != float16 && dtype != bfloat16) continue;
      const StoredCase<Layer> mixed(true, float32, device());
      const Autocast autocast(dtype);
      EXPECT_EQ(mixed.check(dtype, tolerance).dtype(), float32);
    }
  });
}

TEST_P(RecurrentLayers, GivePyTorchsGradientsOfGradients) {
  const Fusion fusion(!emulated());
  for_both_layers([&]<class Layer>() {
    for (const bool full : {true, false}) {
      const StoredCase<Layer> stored(full, float64, device());
      const Tensor penalty = sum(square(stored.check(float64, 1e-12, true)));
      EXPECT_TRUE(close(joined_flat(grad({penalty}, stored.leaves)), stored.theirs.at("second"), 1e-11));
    }
  });
}

TEST_P(RecurrentLayers, TakeNewLengthsInEachReplay) {
  for_both_layers([&]<class Layer>() {
    Layer layer(2, 3, {.bidirectional = true});
    layer.to(device());
    const auto run = [&](const Tensor& x, const Tensor& lengths) {
      const Tensor results = joined_flat(results_of(layer, x, {.lengths = lengths}));
      return cat({results, joined_flat(grad({sum(square(results))}, layer.parameters()))});
    };
    CapturedStep step(run);
    for (int i = 0; i < 4; ++i) {
      const Tensor x = randn({3, 3, 2}, on()), lengths = randint(1, 4, {3}, on(int32));
      EXPECT_TRUE(same(step(x, lengths), run(x, lengths)));
    }
  });
}

TEST_P(RecurrentLayers, RefuseABadLength) {
  const Fusion fusion(!emulated());
  nn::GRU gru(2, 3);
  gru.to(device());
  const Tensor x = randn({2, 3, 2}, on());
  for (const int bad : {0, -1, 4}) {
    EXPECT_TRUE(throws([&] { gru(x, {.lengths = tensor({3, bad})}); }, {"GRU", "from 1 to the 3 steps"}));
    if (device() == cpu) continue;
    gru(x, {.lengths = tensor({3, bad}, {-1}, on(int64))});
    EXPECT_TRUE(throws([&] { synchronize(device()); }, {"GRU", "length", "out of range"}));
  }
  EXPECT_TRUE(same(gru(x, {.lengths = tensor({3, 3})}).output, gru(x).output));
}

TEST_P(RecurrentLayers, TakeAnEmptyBatch) {
  const Fusion fusion(!emulated());
  nn::LSTM lstm(2, 3, two_ways);
  lstm.to(device());
  const auto [output, h, c] = lstm(zeros({0, 2, 2}, on()), {.lengths = zeros({0}, on(int64))});
  EXPECT_EQ(output.shape(), Shape({0, 2, 6}));
  EXPECT_EQ(c.shape(), Shape({4, 0, 3}));
  EXPECT_EQ(norm(joined_flat(grad({sum(output)}, lstm.parameters()))).item(), 0);
}

// A backward pass that is itself recorded takes the composed form.
TEST(Recurrent, TheCpuKernelAgreesWithTheComposedFormAtAnySizeAndThreadCount) {
  const int threads_before = num_threads();
  for_both_layers([&]<class Layer>() {
    for (const auto& [batch, steps, hidden, threads] :
         {std::array{101, 3, 5, 1}, {7, 6, 37, 3}, {9, 3, 80, 4}, {2, 3, 210, 3}}) {
      set_num_threads(threads);
      const Layer layer(3, hidden, {.bidirectional = true});
      const Tensor x = randn({batch, steps, 3}, {.requires_grad = true}), lengths = randint(1, steps + 1, {batch});
      const Tensors results = results_of(layer, x, {.lengths = lengths});
      Tensors leaves = layer.parameters(), incoming;
      leaves.push_back(x);
      for (const Tensor& result : results) incoming.push_back(randn(result.shape()));
      const Tensor composed = joined_flat(grad(results, leaves, {.grad_outputs = incoming, .create_graph = true}));
      for (const bool retain_graph : {true, false}) {
        EXPECT_TRUE(close(joined_flat(grad(results, leaves, {.grad_outputs = incoming, .retain_graph = retain_graph})),
                          composed, 1e-5));
      }
      const NoGrad no_grad;
      EXPECT_TRUE(same(joined_flat(results_of(layer, x, {.lengths = lengths})), joined_flat(results)));
    }
  });
  set_num_threads(threads_before);
}

TEST(Recurrent, GivesTheGradientsOfOneResultForSomeInputsUnderCheckpoint) {
  for_both_layers([&]<class Layer>() {
    Layer layer(2, 3, {.bidirectional = true});
    layer.to(float64);
    for (const int frozen : {0, 2, 5, 7}) layer.parameters()[frozen].set_requires_grad(false);
    const auto last_h = [&](const Tensors& in) {
      return Tensors{results_of(layer, in[0], {.lengths = tensor({3, 1})})[1]};
    };
    const GradcheckResult result =
        gradcheck(layer, [&](const Tensors& in) { return checkpoint(last_h, in)[0]; }, {randn({2, 3, 2}, {float64})});
    EXPECT_TRUE(result) << result.message;
  });
}

TEST(Recurrent, GoesOnFromItsStatesAStepAtATime) {
  for_both_layers([&]<class Layer>() {
    const Layer layer(3, 37, {.num_layers = 2});
    const Tensor x = randn({5, 4, 3});
    const Tensors whole = results_of(layer, x, {});
    Tensors step(3);
    for (int t = 0; t < 4; ++t) {
      step = results_of(layer, narrow(x, 1, t, 1), {.h = step[1], .c = step.back()});
      EXPECT_TRUE(close(step[0], narrow(whole[0], 1, t, 1), 1e-6));
    }
    EXPECT_TRUE(close(step.back(), whole.back(), 1e-6));
  });
}

TEST(Recurrent, StartsUniformWithinTheInverseRootOfItsHiddenSize) {
  const nn::LSTM lstm(100, 64, two_ways);
  for (const auto& [key, value] : lstm.named_parameters()) {
    EXPECT_LE(max(abs(value)).item(), 0.125) << key;
    EXPECT_NEAR(stddev(value).item(), 0.125 / std::sqrt(3), 0.01) << key;
  }
}

TEST(Recurrent, TakesTimeFirstIfAsked) {
  const nn::LSTM by_batch(2, 3, {.batch_first = true, .bidirectional = true});
  nn::LSTM by_time(2, 3, {.batch_first = false, .bidirectional = true});
  by_time.load_state_dict(by_batch.state_dict());
  const Tensor x = randn({2, 4, 2}), lengths = tensor({4, 2});
  const nn::LSTMResult expected = by_batch(x, {.lengths = lengths});
  const nn::LSTMResult actual = by_time(transpose(x, 0, 1), {.lengths = lengths});
  EXPECT_TRUE(same(transpose(actual.output, 0, 1), expected.output));
  EXPECT_TRUE(same(actual.c, expected.c));
}

TEST(Recurrent, DropsOutOnlyBetweenLayersAndInTraining) {
  nn::GRU deep(2, 3, {.num_layers = 2, .dropout = 1});
  const Tensor x = randn({2, 4, 2});
  const auto [output, h] = deep(x);
  EXPECT_TRUE(all(output != 0).item<bool>());
  EXPECT_TRUE(same(deep(x + 1).output, output));
  deep.eval();
  EXPECT_TRUE(same(select(deep(x).h, 0, 0), select(h, 0, 0)));
  EXPECT_FALSE(same(deep(x).output, output));
}

TEST(Recurrent, RefusesBadArguments) {
  EXPECT_TRUE(throws([] { nn::LSTM(2, 0); }, {"LSTM", "positive"}));
  EXPECT_TRUE(throws([] { nn::GRU(2, 3, {.num_layers = 0}); }, {"GRU", "num_layers"}));
  EXPECT_TRUE(throws([] { nn::GRU(2, 3, {.dropout = 2}); }, {"GRU", "dropout"}));
  const nn::LSTM lstm(2, 3);
  const Tensor x = zeros({4, 5, 2}), h = zeros({1, 4, 3});
  for (const Shape& shape : {Shape{5, 2}, Shape{4, 5, 3}, Shape{4, 0, 2}}) {
    EXPECT_TRUE(throws([&] { lstm(zeros(shape)); }, {"LSTM", "[batch, time, 2]"}));
  }
  EXPECT_TRUE(throws([&] { lstm(to(x, float64)); }, {"LSTM", "dtypes differ"}));
  EXPECT_TRUE(throws([&] { lstm(x, {h, h}); }, {"LSTM", "lengths must be integers [4]", "{.h = h}"}));
  EXPECT_TRUE(throws([&] { lstm(x, {.lengths = tensor({1, 2})}); }, {"LSTM", "lengths must be integers [4]"}));
  EXPECT_TRUE(throws([&] { lstm(x, {.c = zeros({4, 3})}); }, {"LSTM", "c must be [1, 4, 3]"}));
  EXPECT_TRUE(throws([&] { lstm(x, {.h = to(h, float64)}); }, {"LSTM", "h is float64"}));
}

}  // namespace
}  // namespace flashgrad::test
