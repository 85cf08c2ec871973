// How tokens are made: rows side by side, a cache that outlives a call, and on a GPU one replay for each.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/data/hash.h>
#include <flashgrad/gpt/model/generation.h>
#include <flashgrad/gpt/model/model_registry.h>

#include <future>
#include <set>

#include "../../emulator/counts.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

using Ids = std::vector<int64_t>;
using Rows = std::vector<Ids>;

/// The default attention, times a factor that depends on the position.
struct Reading : gpt::LayerAttention {
  std::function<Tensor(const gpt::AttentionInput&)> factor;

  Tensor attend(const gpt::AttentionInput& in) const override { return LayerAttention::attend(in) * factor(in); }
};

bool register_reading(const std::string& name, const std::function<Tensor(const gpt::AttentionInput&)>& factor) {
  return gpt::register_attention({.name = name, .make = [factor](const gpt::AttentionSite&) {
                                    auto layer = std::make_unique<Reading>();
                                    layer->factor = factor;
                                    return layer;
                                  }});
}

/// Scales each token's output by its position, which it takes from the device or from the host.
struct Waves : gpt::FeedForward {
  using FeedForward::FeedForward;

  Tensor forward(const Tensor& x, const gpt::Pass& pass) const override {
    const Fusion off(false);
    const Tensor positions = config.setting<bool>("on-host")
                                 ? arange(pass.start(), pass.start() + x.size(1), 1, {.device = x.device()})
                                 : pass.token_positions();
    return FeedForward::forward(x, pass) * unsqueeze(cos(positions), -1) * 4;
  }
};

int64_t tokens_read = 0;

struct Counting : gpt::Stack {
  using Stack::Stack;

  void forward(gpt::Residual& x, const gpt::Blocks& blocks, const gpt::Pass& pass) const override {
    tokens_read += pass.ids.numel();
    Stack::forward(x, blocks, pass);
  }
};

void register_parts() {
  [[maybe_unused]] static const bool registered =
      register_reading("by-query", [](const gpt::AttentionInput& in) { return gpt::join_heads(in.q()); }) &&
      register_reading(
          "by-keys",
          [](const gpt::AttentionInput& in) { return gpt::join_heads(slice(cumsum(in.k(), 2), 2, -in.x.size(1))); }) &&
      register_reading("by-state",
                       [](const gpt::AttentionInput& in) {
                         Tensor& before = in.state()["sum"];
                         Tensor sums = before.defined() ? cumsum(in.x, 1) + before : cumsum(in.x, 1);
                         before = slice(sums, 1, -1);
                         return sums;
                       }) &&
      gpt::register_model({.name = "waves",
                           .base = "modern",
                           .settings = {{.name = "on-host", .help = "", .by_default = false}},
                           .mlp = gpt::make_part<Waves>}) &&
      gpt::register_model({.name = "counting", .base = "modern", .stack = gpt::make_part<Counting>});
}

gpt::ModelConfig config_of(const std::string& architecture, const std::string& attention = "causal") {
  register_parts();
  gpt::ModelConfig config = small_config(23);
  config.set_architecture(architecture);
  config.attention = attention;
  config.context = 32;
  return config;
}

Rows continued(gpt::detail::RowSampler& sampler, const Rows& prompts, const gpt::SampleOptions& options,
               const std::vector<uint64_t>& seeds = {}) {
  Rows rows(prompts.size());
  sampler.generate({prompts, seeds.empty() ? std::vector<uint64_t>(prompts.size()) : seeds}, options,
                   [&](size_t row, int64_t id) {
                     rows[row].push_back(id);
                     return true;
                   });
  return rows;
}

Rows continued(const gpt::LanguageModel& model, const Rows& prompts, const gpt::SampleOptions& options) {
  gpt::detail::RowSampler sampler(model);
  return continued(sampler, prompts, options);
}

/// What the emulated GPU is asked to do between the first row's tokens 6 and 10.
detail::emulator::Counts counts_of_four_tokens(const gpt::LanguageModel& model, size_t rows = 1) {
  std::vector<detail::emulator::Counts> seen;
  gpt::detail::RowSampler(model).generate({Rows(rows, {1, 2}), std::vector<uint64_t>(rows)}, {.tokens = 12, .top_k = 5},
                                          [&](size_t row, int64_t) {
                                            if (row == 0) seen.push_back(*flashgrad_emulator_counts());
                                            return true;
                                          });
  const auto &before = seen.at(5), &after = seen.at(9);
  return {after.launches - before.launches, after.replays - before.replays,
          after.replayed_launches - before.replayed_launches, after.uploads - before.uploads,
          after.synchronizations - before.synchronizations};
}

/// The launches in each token's replay, which must be all that the host does.
int64_t launches_of_a_token(const gpt::LanguageModel& model, size_t rows = 1) {
  const detail::emulator::Counts counts = counts_of_four_tokens(model, rows);
  EXPECT_EQ(counts.replays, 4);
  EXPECT_EQ(counts.launches + counts.uploads + counts.synchronizations, 0);
  return counts.replayed_launches / 4;
}

FG_DEVICE_SUITE(Tokens);

TEST(Replay, cuda_IsAllOfATokenAndHasSevenLaunchesALayer) {
  FG_SKIP_WITHOUT_CUDA();
  if (!emulated()) GTEST_SKIP() << "only the emulator counts launches";
  for (const auto& [architecture, attention, dtype, rows] : {std::tuple("gpt2", "causal", float32, 1),
                                                             {"modern", "causal", float32, 3},
                                                             {"modern", "window:3", float32, 1},
                                                             {"llama", "causal", bfloat16, 1},
                                                             {"llama", "causal", float32, 8}}) {
    SCOPED_TRACE(std::string(architecture) + " " + attention);
    std::vector<int64_t> launches;
    for (const int64_t layers : {1, 2}) {
      gpt::ModelConfig config = config_of(architecture, attention);
      config.layers = layers;
      config.bias = layers == 2;
      gpt::Gpt model = random_model(config, cuda);
      model.to(dtype);
      launches.push_back(launches_of_a_token(model, rows));
    }
    EXPECT_EQ(launches[1] - launches[0], 7);
    EXPECT_LE(launches[0], 7 + 9);
  }
}

TEST_P(Tokens, AreTheSameWithoutTheCacheAndReplayUnlessAPartNeedsTheHost) {
  const Fusion off(false);  // Each fused kernel would be compiled first.
  gpt::ModelConfig on_host = config_of("waves");
  on_host.own_settings["on-host"] = "true";
  const std::vector<std::pair<gpt::ModelConfig, bool>> cases = {{config_of("gpt2"), true},
                                                                {config_of("llama"), true},
                                                                {config_of("waves"), true},
                                                                {config_of("modern", "by-query"), true},
                                                                {on_host, false},
                                                                {config_of("modern", "by-keys"), false},
                                                                {config_of("modern", "by-state"), false},
                                                                {config_of("modern", "forgetting"), false}};
  for (const auto& [config, replays] : cases) {
    SCOPED_TRACE(config.architecture_name() + " " + config.attention);
    const gpt::Gpt model = random_model(config, device());
    // The text outgrows the context, and the penalty keeps it from settling on one token.
    const Rows prompts = {Ids(24, 3)};
    const gpt::SampleOptions options{.tokens = 16, .temperature = 0, .repetition_penalty = 3};
    gpt::SampleOptions uncached = options;
    uncached.cache = false;
    EXPECT_EQ(continued(model, prompts, options), continued(random_model(config), prompts, uncached));
    if (device() == cuda && emulated()) {
      const detail::emulator::Counts counts = counts_of_four_tokens(model);
      EXPECT_EQ(counts.replays, replays ? 4 : 0);
      EXPECT_EQ(counts.synchronizations, 0);
    }
  }
}

TEST_P(Tokens, GoOnWhereTheCacheGrows) {
  gpt::ModelConfig config = config_of("llama");
  config.layers = 1;
  config.context = 300;
  const gpt::Gpt on_cpu = random_model(config);
  const Rows prompts = {Ids(120, 5)};
  const Ids text = continued(random_model(config, device()), prompts, {.tokens = 145, .temperature = 2})[0];
  // Each draw is made again from the whole sequence's logits.
  const NoGrad no_grad;
  const Tensor logits = slice(on_cpu(unsqueeze(cat({tensor(prompts[0]), tensor(text)}), 0))[0], 0, 119, -1);
  const Tensor seeds = arange(145) + static_cast<int64_t>(gpt::detail::scrambled(0));
  EXPECT_EQ(sample_logits(logits, seeds, {2}).to_vector<int64_t>(), text);
}

TEST_P(Tokens, OfARowDoNotDependOnTheOthers) {
  const Fusion off(false);
  gpt::ModelConfig config = config_of("gpt2");
  config.context = 8;
  const gpt::Gpt model = random_model(config, device());
  const Rows prompts = {{1, 2, 3, 4, 5, 6}, {7}, {8, 9}, {10, 11, 12}, {13}};
  const gpt::SampleOptions options{.tokens = 7, .temperature = 2, .repetition_penalty = 1.5};
  gpt::detail::RowSampler sampler(model);
  const Rows together = continued(sampler, prompts, options, {0, 1, 2, 3, 4});
  for (size_t row = 0; row < prompts.size(); ++row) {
    EXPECT_EQ(together[row], continued(sampler, {prompts[row]}, options, {row})[0]) << row;
  }
}

TEST_P(Tokens, AreRefusedIfTheLogitsAreNotFinite) {
  const gpt::Gpt model = random_model(config_of("gpt2"), device());
  const NoGrad no_grad;
  fill_(select(model.weights().at("positions.weight"), 0, 6), NAN);
  EXPECT_EQ(gpt::generate_ids(model, {1}, {.tokens = 6}).size(), 6);
  EXPECT_TRUE(throws([&] { gpt::generate_ids(model, {1}, {.tokens = 9}); }, {"not finite"}));
  EXPECT_NO_THROW(synchronize(device()));
  EXPECT_TRUE(throws([&] { gpt::generate_ids(model, {23}); }, {"id 23", "23 tokens"}));
}

TEST_P(Tokens, OfALaterTurnReadOnlyWhatIsNew) {
  const Fusion off(false);
  const gpt::SampleOptions options{.tokens = 5, .temperature = 2};
  for (const std::string attention : {"causal", "by-state"}) {
    const gpt::Gpt model = random_model(config_of("counting", attention), device());
    gpt::detail::RowSampler sampler(model);
    Ids text = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
    const auto read_in_turn = [&] {
      const Ids expected = continued(model, {text}, options)[0];
      int64_t read = -1;
      tokens_read = 0;
      sampler.generate({{text}, {0}}, {.tokens = 1, .temperature = 2}, [&](size_t, int64_t id) {
        read = tokens_read;
        return id == expected[0];
      });
      text.push_back(expected[0]);
      Ids reply;
      // It stops as at the end of a turn, while a GPU is already making the next token.
      sampler.generate({{text}, {0}}, {.tokens = 9, .temperature = 2}, [&](size_t, int64_t id) {
        reply.push_back(id);
        return reply.size() < 5;
      });
      EXPECT_EQ(reply, continued(model, {text}, options)[0]);
      text.insert(text.end(), reply.begin(), reply.end());
      return read;
    };
    EXPECT_EQ(read_in_turn(), 10);
    text.insert(text.end(), {11, 12});
    EXPECT_EQ(read_in_turn(), device() == cpu ? 3 : 2);
    text[20] = (text[20] + 1) % 23;
    EXPECT_EQ(read_in_turn(), attention == "causal" ? 4 : 24);
  }
}

TEST_P(Tokens, ServeThreadsThatEachHaveTheirOwnGraph) {
  const gpt::Gpt model = random_model(config_of("modern"), device());
  const auto text_of = [&](uint64_t seed) { return gpt::generate_ids(model, {1}, {.tokens = 10, .seed = seed}); };
  std::vector<std::future<Ids>> texts(3);
  for (uint64_t seed = 0; seed < texts.size(); ++seed) texts[seed] = std::async(std::launch::async, text_of, seed);
  for (uint64_t seed = 0; seed < texts.size(); ++seed) EXPECT_EQ(texts[seed].get(), text_of(seed));
}

/// A Gpt that always reads a 9 first, so that its positions are not the cache's.
struct Prefixed : gpt::LanguageModel {
  using LanguageModel::LanguageModel;
  gpt::Gpt& inner = add("inner", random_model(config()));

  Tensor logits(const Tensor& ids) const override { return slice(inner(pad(ids, {1, 0}, 9)), 1, 1); }
  Tensor next_logits(const Tensor& ids, gpt::KvCache* cache) const override {
    if (cache == nullptr) return select(logits(ids), 1, -1);
    const bool is_first = cache->length == 0;
    cache->length += is_first ? 0 : 1;
    Tensor next = inner.next_logits(is_first ? pad(ids, {1, 0}, 9) : ids, cache);
    --cache->length;
    return next;
  }
};

TEST(WholeModel, MayCountPositionsItsOwnWay) {
  Prefixed model(config_of("gpt2"));
  model.eval();
  EXPECT_EQ(gpt::generate_ids(model, {1}, {.tokens = 20}),
            gpt::generate_ids(model, {1}, {.tokens = 20, .cache = false}));
}

TEST(NoCache, HoldsAlsoWithoutAPrompt) {
  const gpt::Gpt model = random_model(config_of("counting"));
  tokens_read = 0;
  gpt::detail::RowSampler(model).generate({.prompts = {{}}, .seeds = {0}, .first_logits = std::vector<float>(23)},
                                          {.tokens = 5, .cache = false}, [](size_t, int64_t) { return true; });
  EXPECT_EQ(tokens_read, 1 + 2 + 3 + 4);
}

TEST(RepetitionPenalty, MovesTheLogitsOfEarlierTokensTowardsMinusInfinity) {
  const gpt::Gpt model = random_model(config_of("gpt2"));
  const NoGrad no_grad;
  Ids text = {1, 2, 3};
  for (int step = 0; step < 28; ++step) {
    std::vector<float> logits = model.next_logits(tensor(text, {1, -1})).to_vector<float>();
    for (const int64_t id : std::set(text.begin(), text.end())) logits[id] *= logits[id] < 0 ? 4 : 0.25F;
    text.push_back(std::ranges::max_element(logits) - logits.begin());
  }
  const Ids expected(text.begin() + 3, text.end());
  EXPECT_EQ(gpt::generate_ids(model, {1, 2, 3}, {.tokens = 28, .temperature = 0, .repetition_penalty = 4}), expected);
  EXPECT_NE(gpt::generate_ids(model, {1, 2, 3}, {.tokens = 28, .temperature = 0}), expected);
}

}  // namespace
}  // namespace flashgrad::test
