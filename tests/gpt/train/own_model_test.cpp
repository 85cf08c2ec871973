// Runs of what a program registers: whole models, layers, and their settings.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/model/model_registry.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/trainer.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

/// Supplies its logits and nothing more. --fault spoils them.
struct Bigrams : gpt::LanguageModel {
  using LanguageModel::LanguageModel;
  int64_t rank = config().setting<int64_t>("rank");
  nn::Embedding& tokens = add("tokens", nn::Embedding(config().vocabulary, config().width));
  nn::Linear& middle = add("middle", nn::Linear(config().width, rank));
  Tensor& head = parameter("head", 0.1 * randn({rank, config().vocabulary}));

  Tensor logits(const Tensor& ids) const override {
    Tensor result = matmul(dropout(middle(tokens(ids)), config().dropout, training()), head);
    const auto fault = config().setting<std::string>("fault");
    if (fault == "swapped") return transpose(result, 0, 1);
    if (fault == "flat") return flatten(result, 0, 1);
    return fault == "wide" ? pad(result, {0, 1}) : result;
  }
};

const gpt::ModelKind bigrams = {
    .name = "bigrams",
    .settings = {{.name = "rank", .by_default = 6, .least = 1}, {.name = "fault", .by_default = "none"}},
    .make = [](const gpt::ModelConfig& config) { return std::make_unique<Bigrams>(config); }};

struct Unmerged : gpt::LayerAttention {
  Tensor attend(const gpt::AttentionInput& in) const override { return attention(in.qkv, in.heads, in.options); }
};

const bool bigrams_registered = gpt::register_model(bigrams);
const bool unmerged_registered =
    gpt::register_attention({.name = "unmerged", .make = [](auto&) { return std::make_unique<Unmerged>(); }});
const bool cooled_registered = gpt::register_attention(
    {.name = "cooled",
     .make =
         [](const gpt::AttentionSite& site) {
           const auto heat = site.config.setting<double>("heat");
           return gpt::fixed_attention({[heat](const Expr& s, const Position&) { return s / heat; }});
         },
     .settings = {{.name = "heat", .by_default = 1.0, .least = 0.1, .fixed = gpt::Fixed::never}}});

FG_DEVICE_SUITE(OwnModel);

TEST_P(OwnModel, ThatHasOnlyLogitsLearnsResumesAndSamples) {
  for (const std::string preset : {"auto", "tiny", "tiny-fast"}) {
    SCOPED_TRACE(preset);
    Workshop shop(prose(400));
    const gpt::Overrides settings = {{"architecture", "bigrams"}, {"rank", "5"},  {"preset", preset},
                                     {"dropout", "0.1"},          {"lr", "0.03"}, {"device", name(device())},
                                     {"deterministic", "true"}};
    const gpt::RunResult result = shop.train("whole", settings);
    EXPECT_LT(result.last.val_loss.value_or(9), losses_of(shop.scratch / "whole").front());
    shop.train("broken", settings, {.stop_after = 5});
    shop.resume("broken");
    EXPECT_TRUE(same_tensors(shop.last("broken"), shop.last("whole")));
    EXPECT_EQ(shop.notices, "");
    EXPECT_NE(read_file(shop.scratch / "whole/report.html").find("<td>--rank</td><td>5</td>"), std::string::npos);

    const gpt::LoadedAnyModel loaded = gpt::load_any_model(shop.scratch / "whole");
    EXPECT_EQ(shop.outline.parameters, loaded.model->parameter_count());
    EXPECT_EQ(gpt::generate(*loaded.model, loaded.tokenizer, "the", {.tokens = 20}),
              gpt::generate(*loaded.model, loaded.tokenizer, "the", {.tokens = 20, .cache = false}));
    EXPECT_TRUE(throws([&] { gpt::load_model(shop.scratch / "whole"); }, {"bigrams", "load_any_model"}));
  }
}

TEST(OwnRuns, HaveRolesByShapeAndSizesByCounting) {
  gpt::Settings settings{.model = {.vocabulary = 9, .width = 4}, .batch = 2, .optimizer = "muon"};
  gpt::apply_overrides({{"architecture", "bigrams"}}, settings);
  const Generator::State before = default_generator().state();
  EXPECT_EQ(gpt::model_size(settings.model).parameters, 9 * 4 + 4 * 6 + 6 + 6 * 9);
  EXPECT_EQ(default_generator().state().draws, before.draws);

  const auto model = gpt::make_model(settings.model);
  std::vector<gpt::Role::Kind> kinds;
  for (const Tensor& parameter : model->parameters()) kinds.push_back(model->role(parameter).kind);
  EXPECT_EQ(kinds, (std::vector{gpt::Role::embedding, gpt::Role::embedding, gpt::Role::matrix, gpt::Role::other}));
}

TEST(OwnRuns, AreFineTunedWithNewTokensAndInFloat64) {
  Workshop shop;
  shop.train("old", {{"architecture", "bigrams"}, {"rank", "3"}, {"dtype", "float64"}});
  const gpt::LoadedAnyModel old = gpt::load_any_model(shop.scratch / "old");
  const Tensor head = old.model->weights().at("head");
  EXPECT_EQ(head.dtype(), float64);

  write_file(shop.text(), prose(2000) + "!");
  const gpt::RunOptions from_old = {.init_from = shop.scratch / "old"};
  EXPECT_TRUE(throws([&] { shop.train("new", {{"rank", "4"}}, from_old); }, {"--rank 4", "has 3"}));
  shop.train("new", {{"lr", "0"}}, from_old);
  const Tensor tuned = gpt::load_any_model(shop.scratch / "new").model->weights().at("head");
  EXPECT_TRUE(same(slice(tuned, 1, 0, -1), to(head, float32)));
}

TEST(OwnRuns, TakeAnAttentionsSettings) {
  Workshop shop;
  shop.train("plain");
  shop.train("same", {{"attention", "cooled"}});
  shop.train("hot", {{"attention", "cooled"}, {"heat", "4.0"}}, {.stop_after = 8});
  EXPECT_TRUE(close(tensor(losses_of(shop.scratch / "same")), tensor(losses_of(shop.scratch / "plain")), 1e-5));
  EXPECT_NE(losses_of(shop.scratch / "hot").at(7), losses_of(shop.scratch / "same").at(7));
  EXPECT_EQ(gpt::read_checkpoint_info(shop.last("same")).settings.model.own_settings.at("heat"), "1");

  shop.resume("hot", {{"heat", "2"}});
  EXPECT_EQ(shop.notices, "--heat changes from 4 to 2\n");
  shop.train("back", {{"attention", "causal"}}, {.init_from = shop.scratch / "hot"});
  EXPECT_TRUE(gpt::read_checkpoint_info(shop.last("back")).settings.model.own_settings.empty());
}

TEST(OwnRuns, AreRefusedBeforeAnythingIsWritten) {
  Workshop shop;
  const std::vector<std::pair<gpt::Overrides, std::vector<std::string>>> cases = {
      {{{"architecture", "bigrams"}, {"fault", "swapped"}}, {"bigrams", "[2, 3, 16]", "[3, 2, 16]"}},
      {{{"architecture", "bigrams"}, {"fault", "flat"}}, {"[batch, time, vocabulary]", "[6, 16]"}},
      {{{"architecture", "bigrams"}, {"fault", "wide"}}, {"[2, 3, 17]"}},
      {{{"architecture", "bigrams"}, {"rank", "0"}}, {"--rank", "at least 1"}},
      {{{"architecture", "bigrams"}, {"rank", "many"}}, {"--rank", "many"}},
      {{{"architecture", "trigrams"}}, {"trigrams", "gpt2|modern|llama|", "|bigrams"}},
      {{{"rank", "2"}}, {"--rank", "--architecture modern"}},
      {{{"attention", "unmerged"}}, {"unmerged", "[2, 3, 16]", "[2, 3, 2, 8]"}},
  };
  for (const auto& test : cases) EXPECT_TRUE(throws([&] { shop.train("run", test.first); }, test.second));
  EXPECT_FALSE(exists(shop.scratch / "run"));
}

TEST(Registering, TakesEachNameOnce) {
  const auto with = [](const std::string& name, const std::string& setting) {
    return [=] { gpt::register_model({.name = name, .settings = {{.name = setting}}, .make = bigrams.make}); };
  };
  EXPECT_TRUE(bigrams_registered && unmerged_registered && cooled_registered);
  EXPECT_TRUE(throws(with("bigrams", "a"), {"bigrams", "taken"}));
  EXPECT_TRUE(throws(with("modern", "a"), {"modern", "taken"}));
  EXPECT_TRUE(throws(with("new", "two words"), {"two words"}));
  EXPECT_TRUE(throws([] { gpt::register_model({.name = "new"}); }, {"make"}));
  EXPECT_TRUE(throws([] { gpt::register_model({.name = "new", .base = "bigrams"}); }, {"gpt2, modern or llama"}));
  EXPECT_TRUE(throws([] { gpt::register_model({.name = "new", .base = "gpt2", .make = bigrams.make}); }, {"base"}));
  EXPECT_TRUE(throws([] { gpt::register_optimizer({.name = "new"}); }, {"make"}));
  const auto plain = [](auto&) { return gpt::fixed_attention({}); };
  EXPECT_TRUE(throws([&] { gpt::register_attention({.name = "cooled", .make = plain}); }, {"cooled", "taken"}));

  Workshop shop;
  for (const std::string flag : {"lr", "out"}) {
    with("with-" + flag, flag)();
    EXPECT_TRUE(throws([&] { shop.train("run", {{"architecture", "with-" + flag}}); }, {"--" + flag, "taken"}));
  }
}

TEST(Registering, ReplacesAnyBuiltInAttentionButNotInItsRuns) {
  for (const std::string name : {"sinks", "relative"}) {
    Workshop shop;
    shop.train("ours", {{"attention", name}});
    const gpt::AttentionKind own = {.name = name, .make = [](auto&) { return gpt::fixed_attention({}); }};
    gpt::register_attention(own);
    shop.train("theirs", {{"attention", name}});
    EXPECT_EQ(gpt::load_model(shop.scratch / "theirs").model.weights().size(), 6);
    EXPECT_TRUE(throws([&] { gpt::load_model(shop.scratch / "ours"); }, {"the built-in --attention " + name}));
    EXPECT_TRUE(throws([&] { gpt::register_attention(own); }, {"taken"}));
  }
}

}  // namespace
}  // namespace flashgrad::test
