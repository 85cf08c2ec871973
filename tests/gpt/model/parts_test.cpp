// A part that restates the base's changes nothing, and one that is wrong is refused by name.
#include <flashgrad/gpt/command_line.h>

#include "../../../examples/restated_parts.h"
#include "models.h"

namespace flashgrad::test {
namespace {

using gpt::Architecture;
using gpt::Pass;

const bool has_restatements = restated::register_all();

/// The matrices as they start, end to end, and then the losses of some steps.
std::pair<Tensor, Tensor> start_and_losses(gpt::Overrides changes) {
  changes.insert(
      {{"layers", "2"}, {"dropout", "0.2"}, {"dtype", "float64"}, {"clip", "0.5"}, {"warmup", "2"}, {"bias", "true"}});
  const gpt::Settings settings = settings_for(changes);
  manual_seed(4);
  gpt::Gpt model(settings.model);
  Tensors matrices;
  for (const Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 2) matrices.push_back(clone(flatten(detach(parameter))));
  }
  gpt::Trainer trainer(model, settings, counting_text());
  return {cat(matrices), step_losses(trainer, 6)};
}

TEST(RestatedParts, StartFromTheBasesWeightsAndFollowItsLosses) {
  for (const Architecture architecture : architectures) {
    for (const std::string optimizer : {"adamw", "muon"}) {
      const std::string base = name(architecture);
      const auto [start, losses] = start_and_losses({{"architecture", base}, {"optimizer", optimizer}});
      for (const char* part : {"-mlp", "-attention", "-block", "-stack", "-loss", ""}) {
        SCOPED_TRACE(testing::Message() << base << part << " with " << optimizer);
        const std::string restated = *part == 0 ? "plain-" + optimizer : optimizer;
        const auto [own_start, own_losses] = start_and_losses({{"architecture", base + part}, {"optimizer", restated}});
        EXPECT_TRUE(same(own_start, start));
        EXPECT_TRUE(close(own_losses, losses, 1e-8));
      }
    }
  }
}

TEST(RestatedParts, TakeTheirBasesFlagsAndAttention) {
  const gpt::Overrides flags = {{"qk-norm", "true"},    {"kv-heads", "1"},     {"head-size", "4"},
                                {"tied", "true"},       {"bias", "false"},     {"biases", "attention"},
                                {"attention", "gated"}, {"optimizer", "adamw"}};
  const auto losses = [&](const char* architecture) {
    gpt::Overrides changes = flags;
    changes["architecture"] = architecture;
    return start_and_losses(changes).second;
  };
  EXPECT_TRUE(close(losses("llama-attention"), losses("llama"), 1e-8));
  EXPECT_TRUE(throws([&] { losses("modern-mlp"); }, {"is for --architecture llama, not modern-mlp"}));
}

TEST(Residual, LosesNoBranch) {
  const Tensor one = ones({1, 2, 4});
  gpt::Residual x(one, 0);
  x += 2 * one;
  x += 4 * one;
  EXPECT_TRUE(same(x.value(), 7 * one));
  EXPECT_TRUE(throws([&] { x += ones({4}); }, {"residual stream", "[1, 2, 4]", "[4]"}));
}

/// --fault says what is wrong with it, or only unusual.
struct OddMlp : gpt::FeedForward {
  using FeedForward::FeedForward;
  std::string fault = config.setting<std::string>("fault");
  nn::Linear& router = add_input("router", config.width, 1);
  Tensor undeclared = randn({config.width});
  Tensor& passes = buffer("passes", zeros({}));

  Tensor forward(const Tensor& x, const Pass& pass) const override {
    Tensor y = FeedForward::forward(x, pass);
    const int64_t time = x.size(1);
    if (fault == "counts" && training()) once_per_forward([&] { add_(passes, 1); });
    if (fault == "narrow") return slice(y, -1, 1);
    if (fault == "bad-op") return matmul(y, y);
    if (fault == "vector-loss") gpt::add_loss("size", mean(y, 0));
    if (fault == "expert-choice") {
      const Tensor scores = router(x);
      return y * (scores >= slice(topk(scores, (time + 1) / 2, 1).values, 1, -1));
    }
    if (fault == "forgetful-shift") return y + slice(pad(x, {0, 0, 1, 0}), 1, 0, time);
    if (fault == "far-shift") return y + slice(pad(x, {0, 0, 9, 0}), 1, 0, time);
    if (fault == "undeclared") return y * undeclared;
    if (fault == "reads-weight") return y + matmul(up(x), up.weight);
    const auto shifted = [&](const Tensor& values, int64_t count) {
      return narrow(pad(pass.remember("x", values), {0, 0, 1, 0}), 1, pass.start(), count);
    };
    if (fault == "one-token-shift") return y + shifted(x, pass.decoding() ? 1 : time);
    if (fault == "two-shifts") return shifted(y, time) + shifted(x, time);
    if (fault != "shift") return y;
    gpt::add_loss("constant", full({}, 2.0));
    return y + shifted(x, time);
  }
};

struct OddStack : gpt::Stack {
  using Stack::Stack;
  std::string fault = config.setting<std::string>("fault");

  void forward(gpt::Residual& x, const gpt::Blocks& blocks, const Pass& pass) const override {
    Pass changed = pass;
    if (fault == "wide-values") changed.value_embedding = zeros({1, 1, 3});
    Stack::forward(x, blocks, changed);
    if (fault == "twice") Stack::forward(x, blocks, pass);
    if (fault == "sublayers") {
      const gpt::Block& first = blocks[0];
      first.forward(x, pass);
      x += first.attention(first.norm1(x), pass);
    }
    if (fault == "pooled") x = mean(x.value(), 1, true);
    if (fault == "mean") x = x.value() + mean(x.value(), 1, true);
  }
};

struct OddLoss : gpt::Loss {
  using Loss::Loss;
  Tensor forward(const Tensor& features, const gpt::OutputLayer& output, const gpt::Batch& batch) const override {
    const auto fault = config.setting<std::string>("fault");
    if (fault == "per-token") return output.cross_entropy(features, batch.targets, Reduction::none);
    return Loss::forward(features, output, batch) + (fault == "shifted-loss" ? 1 : 0);
  }
};

struct Unmasked : gpt::Attention {
  using Attention::Attention;
  nn::Linear& mix =
      add_output(config.setting<std::string>("fault") == "clash" ? "down" : "mix", config.width, config.width);

  Tensor forward(const Tensor& x, const Pass& /*pass*/) const override {
    const Tensor head = unsqueeze(x, 1);
    return mix(squeeze(flashgrad::attention(head, head, head), 1));
  }
};

const std::vector<gpt::Setting> fault_setting = {{.name = "fault", .by_default = "none"}};
const bool has_odd = gpt::register_model({.name = "odd",
                                          .base = "modern",
                                          .settings = fault_setting,
                                          .mlp = gpt::make_part<OddMlp>,
                                          .stack = gpt::make_part<OddStack>,
                                          .loss = gpt::make_part<OddLoss>});
const bool has_unmasked = gpt::register_model(
    {.name = "unmasked", .base = "gpt2", .settings = fault_setting, .attention = gpt::make_part<Unmasked>});

gpt::Overrides odd(const std::string& fault, gpt::Overrides more = {}) {
  more.insert({{"architecture", "odd"}, {"fault", fault}, {"context", "32"}});
  return more;
}

TEST(WrongParts, AreRefusedByNameBeforeAnythingIsWritten) {
  Workshop shop;
  const std::vector<std::pair<gpt::Overrides, std::vector<std::string>>> cases = {
      {odd("narrow"), {"--architecture odd: its MLP must give", "[2, 3, 16]", "[2, 3, 15]"}},
      {odd("bad-op"), {"--architecture odd: matmul"}},
      {odd("vector-loss"), {"--architecture odd", "\"size\" must be a floating-point scalar"}},
      {odd("pooled"), {"--architecture odd: its stack must give", "[2, 1, 16]"}},
      {odd("wide-values"), {"--architecture odd: its value embedding", "[1, 1, 3]"}},
      {odd("per-token"), {"--architecture odd: its loss must give a scalar"}},
      {odd("expert-choice"), {"--architecture odd sees the future"}},
      {odd("mean"), {"--architecture odd sees the future"}},
      {odd("forgetful-shift"), {"--architecture odd gives other logits token by token", "pass.remember"}},
      {odd("far-shift"), {"--architecture odd gives other logits token by token"}},
      {odd("one-token-shift"), {"--architecture odd gives other logits token by token"}},
      {odd("undeclared"), {"--architecture odd gives other logits once it is saved", "parameter or buffer"}},
      {{{"architecture", "unmasked"}}, {"--architecture unmasked sees the future"}},
      {{{"architecture", "unmasked"}, {"attention", "alibi"}}, {"unmasked", "--attention alibi would have no effect"}},
      {{{"architecture", "unmasked"}, {"fault", "clash"}}, {"unmasked", "one set of names", "\"down\""}},
  };
  for (const auto& test : cases) EXPECT_TRUE(throws([&] { shop.train("run", test.first); }, test.second));
  EXPECT_FALSE(exists(shop.scratch / "run"));
}

TEST(WrongParts, ThatReadALayersWeightAreRefusedOnlyUnderLora) {
  Workshop shop;
  shop.train("base", odd("reads-weight"));
  const auto tune = [&] {
    shop.train("tuned", odd("reads-weight", {{"lora", "2"}}), {.init_from = shop.scratch / "base"});
  };
  EXPECT_TRUE(throws(tune, {"--architecture odd", "call a layer instead of reading its weight"}));
}

/// Its tensor has the name of the other's, and another shape.
template <int64_t Count>
struct Gains : gpt::Stack {
  using Stack::Stack;
  Tensor& gains = parameter("gains", Count* ones({Count}));
};
const bool has_gains = gpt::register_model({.name = "two-gains", .base = "gpt2", .stack = gpt::make_part<Gains<2>>}) &&
                       gpt::register_model({.name = "four-gains", .base = "gpt2", .stack = gpt::make_part<Gains<4>>});

TEST(UnusualParts, StartAfreshWhereTheSourceHasAnotherShape) {
  Workshop shop;
  shop.train("two", {{"architecture", "two-gains"}});
  shop.train("four", {{"architecture", "four-gains"}}, {.init_from = shop.scratch / "two"});
  EXPECT_NE(shop.notices.find("newly initialised: stack.gains"), std::string::npos);
  EXPECT_TRUE(same(gpt::load_model(shop.last("four")).model.weights().at("stack.gains"), full({4}, 4.0)));
}

TEST(UnusualParts, MayRunAnyPartTwiceOrRememberEarlierTokens) {
  for (const char* fault : {"twice", "sublayers", "shift", "two-shifts"}) {
    const gpt::ModelConfig config = settings_for(odd(fault, {{"context", "8"}, {"layers", "2"}})).model;
    EXPECT_NO_THROW(gpt::detail::check_custom_code(config, cpu)) << fault;
    expect_cache_changes_nothing(noisy_model(config, cpu, float64));
  }
}

TEST(UnusualParts, UpdateABufferOnceThoughBackwardRunsThemAgain) {
  gpt::Gpt model(settings_for(odd("counts")).model);
  model.checkpoint_activations(true);
  const Tensor ids = randint(0, vocabulary, {2, 8});
  backward(model.loss(ids, ids));
  EXPECT_EQ(model.weights().at("blocks.0.passes").item(), 1);
}

TEST(UnusualParts, ThatMixItemsGetThemApartAndAddTheirLossesOnce) {
  const gpt::Gpt model = noisy_model(settings_for(odd("shift")).model, cpu, float64);
  EXPECT_FALSE(model.packs_items());
  const Tensor ids = randint(0, vocabulary, {1, 8});
  const gpt::TrainingLosses losses = model.training_losses({ids, ids, tensor({0, 0, 1, 0, 1, 2, 3, 4}, {1, 8})});
  Tensor expected = zeros({}, {float64});
  for (const Tensor& item : split(ids, {1, 2, 5}, 1)) expected = expected + model.loss(item, item, Reduction::sum) / 8;
  EXPECT_TRUE(close(losses.main, expected, 1e-12));
  EXPECT_NEAR(losses.auxiliary.at("constant").item(), 2, 1e-12);
}

TEST(UnusualParts, ChangeTheTrainingLossButNotTheValidationLoss) {
  Workshop shop;
  const gpt::RunResult plain = shop.train("plain", odd("none"));
  EXPECT_EQ(shop.train("shifted", odd("shifted-loss")).last.val_loss, plain.last.val_loss);
  EXPECT_NEAR(losses_of(shop.scratch / "shifted").back(), losses_of(shop.scratch / "plain").back() + 1, 1e-5);
}

}  // namespace
}  // namespace flashgrad::test
