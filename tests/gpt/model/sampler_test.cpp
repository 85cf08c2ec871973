#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/util/strings.h>

#include <future>

#include "small_models.h"

namespace flashgrad::test {
namespace {

using gpt::SampleOptions;

FG_DEVICE_SUITE(Cache);

TEST_P(Cache, GivesTheUncachedLogits) {
  const NoGrad no_grad;
  const Tensor ids = to(tensor({3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3}, {2, 8}), device());
  std::vector<std::string> attentions = {"causal", "alibi", "window:3", "softcap:1", "relative:4"};
  if (emulated()) attentions.resize(1);  // each variant would be compiled first
  for (const auto architecture : {gpt::Architecture::gpt2, gpt::Architecture::modern}) {
    for (const std::string& attention : attentions) {
      SCOPED_TRACE(name(architecture) + (" " + attention));
      gpt::ModelConfig config = small_config(10);
      config.architecture = architecture;
      config.attention = attention;
      const gpt::Gpt model = random_model(config, device());
      gpt::KvCache cache;
      Tensors parts;
      for (const Tensor& part : split(ids, {3, 1, 2, 1, 1}, 1)) parts.push_back(model(part, &cache));
      EXPECT_TRUE(close(cat(parts, 1), model(ids), 1e-5));
    }
  }
}

class Sampling : public testing::Test {
 protected:
  std::string generate(const std::string& prompt, const SampleOptions& options, const gpt::TextSink& sink = {}) const {
    return gpt::generate(model, tokenizer, prompt, options, sink);
  }

  gpt::Tokenizer tokenizer = tokenizer_of("abcé漢😀\n");
  gpt::Gpt model = random_model(small_config(tokenizer.size()));
};

TEST_F(Sampling, IsGreedyAtTemperatureZeroAndKeepsTheLatestHalfBeyondTheContext) {
  const NoGrad no_grad;
  const std::vector<int64_t> prompt = {1, 2, 3, 4, 5, 6, 0, 6, 5, 4, 3};
  std::vector<int64_t> text = prompt;
  for (const int64_t seen : {8, 4, 5, 6, 7, 8, 4, 5, 6, 7, 8, 4}) {
    text.push_back(argmax(model.next_logits(tensor(std::span(text).last(seen), {1, -1}))).item<int64_t>());
  }
  const std::vector<int64_t> expected(text.begin() + std::ssize(prompt), text.end());
  for (const bool cache : {true, false}) {
    EXPECT_EQ(gpt::generate_ids(model, prompt, {.tokens = 12, .temperature = 0, .seed = 5, .cache = cache}), expected);
  }
}

TEST_F(Sampling, RepeatsWithASeedWithAndWithoutTheCache) {
  const std::string text = generate("é", {.tokens = 40, .seed = 1});
  EXPECT_EQ(tokenizer.encode(text).size(), 40);
  EXPECT_EQ(generate("é", {.tokens = 40, .seed = 1, .cache = false}), text);
  EXPECT_NE(generate("é", {.tokens = 40, .seed = 2}), text);
  EXPECT_EQ(generate("", {.tokens = 10}), generate("\n", {.tokens = 10}));
  EXPECT_EQ(generate("a", {.tokens = 0}), "");
}

TEST_F(Sampling, DecodesThePromptAsTheTextWas) {
  const gpt::Tokenizer western(gpt::Text::from_string("a\xE9\r\n", "the text", "windows-1252"));
  EXPECT_EQ(western.encode("é\r\n"), (std::vector<int64_t>{2, 0}));
  EXPECT_TRUE(throws([&] { generate("aΩ", {}); }, {"the prompt", "'Ω' (U+03A9)"}));
  EXPECT_TRUE(throws([&] { generate("a\xE9", {}); }, {"the prompt", "UTF-8", "0xE9"}));
}

TEST_F(Sampling, StreamsAndEndsBeforeAStopString) {
  SampleOptions options{.tokens = 60, .temperature = 5};
  std::vector<std::string> pieces;
  const std::string whole = generate("a", options, [&](std::string_view piece) {
    pieces.emplace_back(piece);
    return true;
  });
  ASSERT_EQ(pieces.size(), 60);

  // The second string is begun by the very end of the text, and never completed.
  const std::string stop = pieces[20] + pieces[21] + pieces[22];
  for (const std::string& text : {stop, pieces[59] + "never"}) {
    options.stop = {"absent", text};
    std::string streamed;
    const std::string returned =
        generate("a", options, [&](std::string_view piece) { return !(streamed += piece).empty(); });
    EXPECT_EQ(returned, whole.substr(0, whole.find(text)));
    EXPECT_EQ(streamed, returned);
  }
  options.stop = {};
  EXPECT_EQ(generate("a", options, [](std::string_view) { return false; }), pieces[0]);
}

TEST_F(Sampling, RefusesOptionsOutOfRange) {
  const std::vector<std::pair<SampleOptions, std::string>> cases = {{{.tokens = -1}, "--tokens"},
                                                                    {{.temperature = -1}, "--temperature"},
                                                                    {{.temperature = NAN}, "--temperature"},
                                                                    {{.top_k = -1}, "--top-k"},
                                                                    {{.top_p = 0}, "--top-p"},
                                                                    {{.top_p = 1.5}, "--top-p"},
                                                                    {{.repetition_penalty = 0}, "--repetition-penalty"},
                                                                    {{.stop = {""}}, "--stop"}};
  for (const auto& refused : cases) EXPECT_TRUE(throws([&] { generate("a", refused.first); }, {refused.second}));
  EXPECT_TRUE(throws([&] { gpt::generate(model, gpt::Tokenizer(), "a"); }, {"256", "7"}));
  model.train();
  EXPECT_TRUE(throws([&] { generate("a", {}); }, {"eval()"}));
}

TEST_F(Sampling, ServesThreadsFromOneModel) {
  std::vector<std::future<std::string>> texts(4);
  for (uint64_t seed = 0; seed < texts.size(); ++seed) {
    texts[seed] = std::async(std::launch::async, [this, seed] { return generate("ab", {.tokens = 30, .seed = seed}); });
  }
  for (uint64_t seed = 0; seed < texts.size(); ++seed) {
    EXPECT_EQ(texts[seed].get(), generate("ab", {.tokens = 30, .seed = seed}));
  }
}

TEST(Evaluating, TwiceWithDropoutGivesEqualLosses) {
  const ScratchFolder folder;
  gpt::ModelConfig config = small_config(3);
  config.dropout = config.attention_dropout = 0.2;
  gpt::save_checkpoint(folder / "model", {.tokenizer = tokenizer_of("abc")}, random_model(config));
  const gpt::LoadedModel loaded = gpt::load_model(folder / "model");
  const Tensor tokens = loaded.tokenizer.encode(gpt::Text::from_string(repeated("abcba", 10)));
  EXPECT_EQ(gpt::evaluate(loaded.model, tokens).loss, gpt::evaluate(loaded.model, tokens).loss);
}

}  // namespace
}  // namespace flashgrad::test
