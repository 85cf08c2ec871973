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

/// What --quirk does ties a token's result to its place in the row, or to tokens that the mask does not hide.
struct Quirky : gpt::LayerAttention {
  explicit Quirky(const gpt::ModelConfig& config) : quirk(config.setting<std::string>("quirk")) {}
  std::string quirk;
  Tensor& gain = parameter("gain", zeros({1}));

  Variant variant() const override {
    if (!quirk.starts_with("block")) return {};
    return {
        .mask = [size = std::stoi(quirk.substr(5))](const Position& p) { return p.key >= p.query - p.query % size; }};
  }
  Tensor attend(const gpt::AttentionInput& in) const override {
    Tensor result = LayerAttention::attend(in);
    const int64_t time = in.x.size(1);
    if (quirk == "rotated-queries") return result * sigmoid(gpt::join_heads(in.q()));
    if (quirk == "row-length") return result * std::log(time + 1);
    if (quirk == "far-back") return result + gain * slice(pad(in.x, {0, 0, 50, 0}), 1, 0, time);
    return quirk == "in-training" && training() ? result + cumsum(in.x, 1) : result;
  }
};
const bool has_quirky =
    gpt::register_attention({.name = "quirky",
                             .make = [](auto& site) { return std::make_unique<Quirky>(site.config); },
                             .settings = {{.name = "quirk", .by_default = "none"}}});

gpt::Gpt quirky_model(const std::string& quirk, const std::string& context = "80") {
  gpt::Gpt model =
      noisy_model(settings_for({{"attention", "quirky"}, {"quirk", quirk}, {"context", context}}).model, cpu, float64);
  model.eval();
  return model;
}

TEST(ItemsOfOwnLayers, ScoreTheSameAloneWhateverTheLayerDoes) {
  const Tensor ids = randint(0, vocabulary, {1, 80});
  const Tensor targets = randint(0, vocabulary, {1, 80});
  const std::vector<int64_t> lengths = {12, 7, 6, 55};
  Tensors counts;
  for (const int64_t length : lengths) counts.push_back(unsqueeze(arange(length), 0));
  for (const std::string quirk :
       {"none", "block16", "block64", "rotated-queries", "row-length", "far-back", "in-training"}) {
    const gpt::Gpt model = quirky_model(quirk);
    EXPECT_EQ(model.packs_items(), quirk == "none") << quirk;
    const auto losses = [&](const Tensor& x, const Tensor& y, const Tensor& positions) {
      return model.packs_items() ? model.packed_loss(x, y, positions, Reduction::none)
                                 : model.LanguageModel::packed_loss(x, y, positions, Reduction::none);
    };
    const Tensors packed = split(losses(ids, targets, cat(counts, 1)), lengths, 1);
    for (size_t i = 0; i < lengths.size(); ++i) {
      const Tensor alone = losses(split(ids, lengths, 1)[i], split(targets, lengths, 1)[i], counts[i]);
      EXPECT_TRUE(close(packed[i], alone, 1e-10)) << quirk << ", item " << i;
    }
  }
}

TEST(ItemsOfOwnLayers, AreNotPackedInAContextThatIsTooLongToCheck) {
  EXPECT_FALSE(quirky_model("block4096", "8192").packs_items());
  EXPECT_TRUE(gpt::Gpt(settings_for({{"attention", "gated"}, {"context", "8192"}}).model).packs_items());
}

TEST(SeparateItems, LeavePaddingOutOfTheirMean) {
  const gpt::Gpt model = quirky_model("block16");
  const Tensor ids = randint(0, vocabulary, {2, 5});
  const Tensor targets = tensor({1, 2, 3, -100, -100, -100, -100, -100, -100, -100}, {2, 5});
  const Tensor positions = tensor({0, 1, 2, 0, 1, 0, 1, 2, 3, 4}, {2, 5});
  const auto item = [](const Tensor& x) { return slice(slice(x, 0, 0, 1), 1, 0, 3); };
  for (const Reduction reduction : {Reduction::mean, Reduction::sum}) {
    EXPECT_TRUE(close(model.LanguageModel::packed_loss(ids, targets, positions, reduction),
                      model.loss(item(ids), item(targets), reduction), 1e-12));
  }
  const Tensor nothing =
      model.LanguageModel::packed_loss(slice(ids, 0, 1), slice(targets, 0, 1), slice(positions, 0, 1), Reduction::sum);
  EXPECT_EQ(nothing.item(), 0);
  EXPECT_TRUE(nothing.requires_grad());
}

}  // namespace
}  // namespace flashgrad::test
