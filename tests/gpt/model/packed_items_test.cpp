// An item's loss is the same alone and packed among others.
#include <flashgrad/gpt/attention_registry.h>

#include "models.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(PackedItems);

/// It never looks at the mask.
struct Summing : gpt::LayerAttention {
  Tensor attend(const gpt::AttentionInput& in) const override { return cumsum(gpt::join_heads(in.new_v()), 1); }
};
const bool has_summing = gpt::register_attention(
    {.name = "summing", .help = "recurrent", .make = [](auto&) { return std::make_unique<Summing>(); }});

void expect_as_alone(const gpt::Gpt& model, const std::function<Tensor(Tensor, Tensor, Tensor)>& packed) {
  const std::vector<std::vector<int64_t>> lengths = {{3, 1, 4}, {8}, {2, 6}};
  const TensorOptions on_device{.device = model.device()};
  const Tensor ids = randint(0, vocabulary, {3, 8}, on_device);
  const Tensor targets = randint(0, vocabulary, {3, 8}, on_device);
  Tensors positions;
  Tensors alone;
  int64_t start = 0;
  for (const auto& row : lengths) {
    for (const int64_t length : row) {
      const auto item = [&](const Tensor& x) { return narrow(reshape(x, {1, -1}), 1, start, length); };
      alone.push_back(model.loss(item(ids), item(targets), Reduction::none));
      positions.push_back(arange(length, on_device));
      start += length;
    }
  }
  const Tensor expected = reshape(cat(alone, 1), {3, 8});
  const Tensor actual = packed(ids, targets, reshape(cat(positions), {3, 8}));
  EXPECT_TRUE(close(actual, expected, 1e-10));
  const Tensors gradients = grad({sum(actual)}, model.parameters());
  const Tensors expected_gradients = grad({sum(expected)}, model.parameters());
  for (size_t i = 0; i < gradients.size(); ++i) EXPECT_TRUE(close(gradients[i], expected_gradients[i], 1e-9));
}

TEST_P(PackedItems, HaveTheLossesAndGradientsThatTheyHaveAlone) {
  for (const gpt::Architecture architecture : architectures) {
    for (const gpt::AttentionKind& kind : gpt::attention_kinds()) {
      if (GetParam() != cpu && kind.name != "causal") continue;  // each would be compiled
      if (kind.help.empty()) continue;                           // another test's
      const std::string attention = kind.name + (kind.argument.label.empty() ? "" : ":2");
      SCOPED_TRACE(name(architecture) + (" " + attention));
      const gpt::ModelConfig config =
          settings_for({{"architecture", name(architecture)}, {"attention", attention}, {"layers", "2"}}).model;
      gpt::Gpt model = noisy_model(config, GetParam(), float64);
      model.eval();
      model.checkpoint_activations(architecture == gpt::Architecture::gpt2);
      EXPECT_EQ(model.packs_items(), kind.name != "summing");
      expect_as_alone(model, [&](const Tensor& ids, const Tensor& targets, const Tensor& positions) {
        return model.packs_items() ? model.packed_loss(ids, targets, positions, Reduction::none)
                                   : model.LanguageModel::packed_loss(ids, targets, positions, Reduction::none);
      });
    }
  }
}

}  // namespace
}  // namespace flashgrad::test
