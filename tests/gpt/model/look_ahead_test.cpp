// Models and layers that see the future are refused, and those that only seem to are not.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/command_line.h>
#include <flashgrad/gpt/model/code_checks.h>

#include "models.h"

namespace flashgrad::test {
namespace {

/// Each token of x [batch, time, width] with a mean of those that `sees(query, key)`.
Tensor mean_over(const Tensor& x, const std::function<Tensor(const Tensor&, const Tensor&)>& sees) {
  const Tensor key = arange(x.size(1), {.device = x.device()});
  const Tensor seen = to(sees(unsqueeze(key, 1), key), x.dtype());
  return matmul(seen / sum(seen, 1, true), x);
}

/// Causal, unless `trait` names a leak.
Tensor mixed_by(const std::string& trait, const Tensor& x, bool training) {
  const Tensor past = mean_over(x, [&](const Tensor& query, const Tensor& key) {
    if (trait == "no-mask" || (trait == "in-training" && training)) return key >= query * 0;
    if (trait == "next-token") return key <= query + 1;
    if (trait == "in-block") return floor_divide(key, 16) <= floor_divide(query, 16);
    if (trait == "block-edge") return key <= where(query % 16 == 15, query + 1, query);
    if (trait == "late") return key <= where(query > 40, query + 1, query);
    return key <= query;
  });
  if (trait == "faint-mean") return past + 0.01 * mean(x, 1, true);
  return trait == "next-row" ? past + flip(x, 0) : past;
}

bool has(const std::string& traits, const std::string& trait) { return traits.find(trait) != std::string::npos; }

/// Its projection starts at zero, so that at first no token sees any other. --traits is "leak+more+more".
struct Mixer : gpt::LanguageModel {
  using LanguageModel::LanguageModel;
  std::string traits = config().setting<std::string>("traits");
  nn::Embedding& tokens = add("tokens", nn::Embedding(config().vocabulary, config().width));
  Tensor& projection = parameter("projection", zeros({config().width, config().width}));
  nn::BatchNorm* norm = has(traits, "batch-norm") ? &add("norm", nn::BatchNorm(config().width)) : nullptr;
  nn::Linear& head = add("head", nn::Linear(config().width, config().vocabulary));
  Generator own_generator{5};

  Tensor logits_by(const std::string& leak, Tensor x) const {
    x = dropout(x, has(traits, "fixed-dropout") ? 0.3 : config().dropout, training());
    if (has(traits, "own-noise")) x = x + 0.1 * randn(x.shape(), like(x), own_generator);
    if (norm != nullptr) x = transpose((*norm)(transpose(x)));
    const Autocast autocast(has(traits, "bfloat16") ? bfloat16 : float32);
    return flashgrad::to(head(x + linear(mixed_by(leak, x, training()), projection)), float32);
  }
  Tensor logits(const Tensor& ids) const override { return logits_by(traits.substr(0, traits.find('+')), tokens(ids)); }

  Tensor loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const override {
    if (has(traits, "wrong-targets")) return cross_entropy(logits(ids), ids, {.reduction = reduction});
    const bool leaks = has(traits, "in-loss") || (has(traits, "in-mean-loss") && reduction == Reduction::mean);
    const Tensor z = has(traits, "reads-targets") ? logits(ids) + head(tokens(targets))
                     : leaks                      ? logits_by("next-token", tokens(ids))
                                                  : logits(ids);
    if (!has(traits, "penalty")) return cross_entropy(z, targets, {.reduction = reduction});
    return cross_entropy(z, targets, {.label_smoothing = 0.1, .reduction = reduction}) + mean(square(z));
  }

  bool packs_items() const override { return has(traits, "packs"); }
  Tensor packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                     Reduction reduction) const override {
    if (has(traits, "packs-well")) return LanguageModel::packed_loss(ids, targets, positions, reduction);
    const Tensor z = logits_by(has(traits, "packs-ahead") ? "no-mask" : "", tokens(ids));
    return cross_entropy(z, targets, {.reduction = reduction});
  }
};

/// Only the last layer leaks, behind a gain that starts at zero.
struct MixingLayer : gpt::LayerAttention {
  explicit MixingLayer(const gpt::AttentionSite& site)
      : leak(site.layer + 1 == site.config.layers ? site.config.setting<std::string>("leak") : "none") {}
  std::string leak;
  Tensor& gain = parameter("gain", zeros({1}));

  Tensor attend(const gpt::AttentionInput& in) const override {
    return LayerAttention::attend(in) + gain * mixed_by(leak, in.x, training());
  }
};

const bool has_mixer =
    gpt::register_model({.name = "mixer",
                         .settings = {{.name = "traits", .by_default = "none"}},
                         .make = [](const gpt::ModelConfig& config) { return std::make_unique<Mixer>(config); }});
const bool has_mixing = gpt::register_attention({.name = "mixing",
                                                 .make = [](auto& site) { return std::make_unique<MixingLayer>(site); },
                                                 .settings = {{.name = "leak", .by_default = "none"}}});

FG_DEVICE_SUITE(LookAhead);

gpt::Overrides mixer(const std::string& traits, gpt::Overrides more = {}) {
  more.insert({{"architecture", "mixer"}, {"traits", traits}, {"context", "64"}, {"steps", "1"}, {"dropout", "0.1"}});
  return more;
}

TEST(SeeingTheFuture, IsRefusedByNameBeforeAnythingIsWritten) {
  Workshop shop;
  for (const std::string leak :
       {"no-mask", "next-token", "in-block", "block-edge", "late", "faint-mean", "next-row", "in-training"}) {
    SCOPED_TRACE(leak);
    const std::string sees = leak == "in-training" ? " sees the future in training mode" : " sees the future:";
    EXPECT_TRUE(throws([&] { shop.train("run", mixer(leak)); }, {"--architecture mixer" + sees}));
    const gpt::Overrides layer = {{"attention", "mixing"}, {"leak", leak}, {"layers", "2"}, {"context", "64"}};
    EXPECT_TRUE(throws([&] { shop.train("run", layer); }, {"--attention mixing" + sees}));
  }
  for (const auto& [traits, part] : {std::pair{"in-loss", "changes its loss"},
                                     {"in-loss+penalty", "changes its loss"},
                                     {"in-mean-loss", "in training mode"},
                                     {"packs-ahead", "changes its packed_loss"},
                                     {"reads-targets", "is not the cross-entropy"},
                                     {"wrong-targets", "is not the cross-entropy"},
                                     {"packs", "another loss than it has alone"},
                                     {"next-token+bfloat16", "sees the future"},
                                     {"next-token+batch-norm", "sees the future"},
                                     {"in-training+batch-norm", "in training mode"},
                                     {"in-training+fixed-dropout", "in training mode"}}) {
    const gpt::Overrides settings = mixer(traits);
    EXPECT_TRUE(throws([&] { shop.train("run", settings); }, {"--architecture mixer", part})) << traits;
  }
  EXPECT_FALSE(exists(shop.scratch / "run"));
}

TEST(SeeingTheFuture, StopsASweepBeforeItsFirstRun) {
  const Workshop shop;
  std::vector<std::string> words = {
      "own-gpt",  "sweep",  "--data", shop.text(), "--out", shop.scratch / "all", "--vary", "architecture=modern,mixer",
      "--traits", "no-mask"};
  for (const auto& [name, value] : small()) words.insert(words.end(), {"--" + name, value});
  std::vector<char*> arguments;
  arguments.reserve(words.size());
  for (std::string& word : words) arguments.push_back(word.data());
  testing::internal::CaptureStderr();
  EXPECT_EQ(gpt::command_line(static_cast<int>(arguments.size()), arguments.data()), 1);
  EXPECT_TRUE(has(testing::internal::GetCapturedStderr(), "--architecture mixer sees the future"));
  EXPECT_FALSE(exists(shop.scratch / "all"));
}

TEST(SeeingTheFuture, IsNotSuspectedOfNoiseStatisticsOrPenalties) {
  for (const std::string traits : {"none", "batch-norm", "batch-norm+fixed-dropout", "batch-norm+bfloat16", "own-noise",
                                   "penalty", "packs-well"}) {
    for (const std::string context : {"1", "2", "33"}) {
      const gpt::ModelConfig config = settings_for(mixer(traits, {{"context", context}})).model;
      EXPECT_NO_THROW(gpt::detail::check_custom_code(config, cpu)) << traits << " at " << context;
    }
  }
}

TEST_P(LookAhead, IsCheckedWithoutChangingWeightsBuffersOrDraws) {
  const auto model =
      gpt::make_model(settings_for(mixer("batch-norm", {{"context", "3"}, {"width", "4"}})).model, device());
  StateDict before = model->state_dict();
  for (auto& [name, value] : before) value = clone(detach(value));
  const Generator::State draws = default_generator().state();
  gpt::detail::check_custom_code(model->config(), device());
  for (const auto& [name, value] : model->state_dict()) EXPECT_TRUE(same(value, before.at(name))) << name;
  EXPECT_EQ(default_generator().state().seed, draws.seed);
  EXPECT_EQ(default_generator().state().draws, draws.draws);
  EXPECT_TRUE(model->training());
}

TEST(TestedAttentions, PassTheChecksThatTheirRunsSkip) {
  int tested = 0;
  for (const gpt::AttentionKind& kind : gpt::attention_kinds()) {
    const std::string attention = kind.name + (kind.argument.label.empty() ? "" : ":2");
    if (gpt::detail::has_own_code({.attention = attention})) continue;
    ++tested;
    const gpt::ModelConfig config =
        settings_for({{"attention", attention}, {"layers", "2"}, {"context", "20"}, {"dropout", "0.1"}}).model;
    EXPECT_NO_THROW(gpt::detail::check_no_look_ahead(config, cpu)) << attention;
    EXPECT_TRUE(gpt::detail::keeps_items_apart(config, cpu)) << attention;
  }
  EXPECT_EQ(tested, 11);
}

TEST(BatchNormModel, TrainsOnItems) {
  Workshop shop(made_up_names(200));
  const gpt::Overrides settings = {
      {"items", "lines"}, {"context", "16"}, {"steps", "60"}, {"lr", "0.03"}, {"warmup", "0"}};
  const auto val_loss = [&](const std::string& traits) {
    return shop.train(traits, mixer(traits, settings)).last.val_loss.value_or(9);
  };
  EXPECT_LT(val_loss("batch-norm"), 1.1 * val_loss("none"));

  // One token, alone in its batch.
  const auto model = gpt::make_model(settings_for(mixer("batch-norm")).model);
  const Tensor zero = zeros({1, 1}, {int64});
  EXPECT_GT(model->LanguageModel::packed_loss(zero, zero, zero).item(), 0);
}

}  // namespace
}  // namespace flashgrad::test
