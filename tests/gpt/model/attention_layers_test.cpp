// The layers that override `attend`: ours, and what a user may write.
#include <flashgrad/gpt/attention_registry.h>

#include "models.h"

namespace flashgrad::test {
namespace {

using gpt::Gpt;

const std::vector<std::string> layer_names = {"gated", "sinks", "forgetting", "differential"};

FG_DEVICE_SUITE(Layers);

/// Each layer as its paper writes it, with whole matrices of scores. `heads` are [batch, 2, time, 4].
Tensor plain_layer(const std::string& layer, const StateDict& own, const Tensor& x, const Tensors& heads) {
  const int64_t time = x.size(1);
  const Tensor mask = log(tril(ones({time, time}, like(x))));
  const auto scores = [&](const Tensor& q, const Tensor& k) {
    return matmul(q, transpose(k)) / std::sqrt(q.size(-1)) + mask;
  };
  const auto mixed = [&](const Tensor& weights) { return matmul(weights, heads[2]); };
  const Tensor s = scores(heads[0], heads[1]);
  if (layer == "gated") return gpt::join_heads(mixed(softmax(s))) * sigmoid(linear(x, own.at("gate.weight")));
  if (layer == "sinks") {
    const Tensor sinks = expand(reshape(own.at("sinks"), {2, 1, 1}), {x.size(0), 2, time, 1});
    return gpt::join_heads(mixed(slice(softmax(cat({s, sinks}, -1)), -1, 0, time)));
  }
  if (layer == "forgetting") {
    const Tensor gates = transpose(log(sigmoid(linear(x, own.at("gate.weight"), own.at("gate.bias")))));
    // At [query, key]: the sum of the gates after the key, up to the query's.
    return gpt::join_heads(mixed(softmax(s + cumsum(tril(expand(unsqueeze(gates, -1), s.shape()), -1), -2))));
  }
  const auto map = [&](int64_t first) {
    const Tensor chosen = tensor({first, first + 2}, {-1}, {.device = x.device()});
    return softmax(scores(index_select(heads[0], -1, chosen), index_select(heads[1], -1, chosen)));
  };
  return gpt::join_heads(0.8 * rms_norm(mixed(map(0) - own.at("lambda") * map(1))));
}

TEST_P(Layers, FollowTheirFormulasAndPassGradcheck) {
  for (const std::string& name : layer_names) {
    SCOPED_TRACE(name);
    const auto layer = gpt::make_attention(settings_for({{"attention", name}, {"width", "8"}}).model, 0);
    layer->to(device());
    layer->to(float64);
    for (const Tensor& parameter : layer->parameters()) nn::init::normal_(parameter, 0, 0.5);
    // Both query heads share one head of keys and values.
    Tensors inputs = {randn({1, 3, 8}, on(float64, true)), randn({1, 3, 4, 4}, on(float64, true))};
    const auto attend = [&](const Tensors& in) {
      return layer->attend({in[0], in[1], 2, {.causal = true}, any_pass()});
    };

    const Tensor qkv = transpose(inputs[1], 1, 2);
    const Tensors heads = {slice(qkv, 1, 0, 2), slice(qkv, 1, 2, 3), slice(qkv, 1, 3)};
    EXPECT_TRUE(close(attend(inputs), plain_layer(name, layer->state_dict(), inputs[0], heads), 1e-10));

    for (const Tensor& parameter : layer->parameters()) inputs.push_back(parameter);
    const GradcheckResult result = gradcheck(attend, inputs);
    EXPECT_TRUE(result) << result.message;
  }
}

TEST_P(Layers, DecodeFromACacheToTheSameLogits) {
  for (const std::string& layer : layer_names) {
    for (const gpt::Architecture architecture : architectures) {
      SCOPED_TRACE(layer + " in " + name(architecture));
      const gpt::Overrides changes = {
          {"attention", layer}, {"architecture", name(architecture)}, {"layers", "2"}, {"kv-heads", "1"}};
      expect_cache_changes_nothing(noisy_model(settings_for(changes).model, device(), float64));
    }
  }
}

TEST_P(Layers, DeltaDecodesFromAStateOfFixedSize) {
  for (const std::string layer : {"delta", "hybrid:2"}) {
    const gpt::ModelConfig config = settings_for({{"attention", layer}, {"layers", "2"}, {"kv-heads", "1"}}).model;
    expect_cache_changes_nothing(noisy_model(config, device(), float64));

    const NoGrad no_grad;
    gpt::KvCache cache;
    noisy_model(config, device(), float32)(zeros({3, 5}, {int64, device()}), &cache);
    EXPECT_FALSE(cache.layers[0].defined());
    EXPECT_EQ(cache.states[0].at("state").shape(), (Shape{3, 2, 8, 8}));
    EXPECT_EQ(cache.layers[1].defined(), layer != "delta");
  }
}

TEST_P(Layers, TrainAsACapturedStep) {
  set_deterministic(true);
  for (const std::string layer : {"gated", "sinks", "forgetting", "differential", "delta"}) {
    for (const std::string dtype : {"float32", "bfloat16"}) {
      SCOPED_TRACE(testing::Message() << layer << " in " << dtype);
      const gpt::Settings settings = settings_for({{"attention", layer}, {"dropout", "0.1"}, {"dtype", dtype}});
      Gpt model = noisy_model(settings.model, device(), float32);
      gpt::Trainer captured(model, settings, counting_text());
      const Tensor losses = step_losses(captured, 4);
      EXPECT_LT(select(losses, 0, 3).item(), select(losses, 0, 0).item());

      Gpt reference = noisy_model(settings.model, device(), float32);
      for (const auto& [name, first] : reference.weights()) EXPECT_FALSE(same(model.weights().at(name), first)) << name;
      gpt::Trainer plain(reference, settings, counting_text());
      for (int step = 0; step < 4; ++step) EXPECT_TRUE(same(select(losses, 0, step), plain.uncaptured_step())) << step;
    }
  }
}

TEST(LayerMemory, IsLinearInTheContext) {
  for (const std::string& layer : layer_names) {
    const auto peak = [&](int64_t context) {
      const Gpt model(settings_for({{"attention", layer}, {"context", std::to_string(context)}}).model);
      const Tensor ids = randint(0, vocabulary, {1, context});
      reset_peak_memory(cpu);
      const int64_t before = memory_stats(cpu).used_bytes;
      backward(model.loss(ids, ids));
      return memory_stats(cpu).peak_bytes - before;
    };
    EXPECT_LT(peak(1024), 4.4 * peak(256)) << layer;
  }
}

TEST(LayerMaps, AreCausalAndSinksTakeTheirShare) {
  for (const std::string& layer : layer_names) {
    const Gpt model = noisy_model(settings_for({{"attention", layer}}).model, cpu, float64);
    const Tensor map = model.attention_weights(randint(0, vocabulary, {1, 8})).at(0);
    EXPECT_TRUE(same(map, tril(map))) << layer;
    const bool sums_to_one = close(sum(map, -1), ones({1, 2, 8}), 1e-12);
    EXPECT_EQ(sums_to_one, layer == "gated" || layer == "forgetting") << layer;
  }
}

/// The mean of the values so far: a recurrent layer, with a state of fixed size.
struct RunningMean : gpt::LayerAttention {
  Tensor attend(const gpt::AttentionInput& in) const override {
    Tensor sums = cumsum(gpt::join_heads(in.new_v()), 1);
    if (in.state().contains("sum")) sums = sums + in.state().at("sum");
    in.state()["sum"] = slice(sums, 1, -1);
    return sums / unsqueeze(arange(in.start() + 1, in.start() + 1 + in.x.size(1), 1, like(sums)), 1);
  }
};

TEST(OwnLayer, KeepsItsOwnStateAndNoKeys) {
  gpt::register_attention({.name = "mean", .make = [](auto&) { return std::make_unique<RunningMean>(); }});
  const gpt::ModelConfig config = settings_for({{"attention", "mean"}, {"layers", "2"}}).model;
  expect_cache_changes_nothing(noisy_model(config, cpu, float64));

  const Gpt model = noisy_model(config, cpu, float64);
  const NoGrad no_grad;
  const Tensor ids = randint(0, vocabulary, {1, 4});
  gpt::KvCache cache;
  const Tensor first = model(ids, &cache);
  EXPECT_FALSE(cache.layers.at(0).defined());
  EXPECT_FALSE(model.attention_weights(ids).at(0).defined());
  cache.length = 0;
  EXPECT_TRUE(same(model(ids, &cache), first));
}

TEST(OwnLayer, CannotUseACacheOfAnotherBatch) {
  const Gpt model(settings_for({}).model);
  const NoGrad no_grad;
  gpt::KvCache cache;
  model(zeros({2, 3}, {int64}), &cache);
  EXPECT_TRUE(throws([&] { model(zeros({1, 1}, {int64}), &cache); }, {"batch of 1"}));
  EXPECT_EQ(cache.length, 3);
}

}  // namespace
}  // namespace flashgrad::test
