// Against what transformers gave for the folders under tests/fixtures/llama/.
#include <flashgrad/gpt/run.h>

#include <set>

#include "agreement.h"
#include "small_runs.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

class Families : public testing::TestWithParam<std::string> {
 protected:
  fs::path source = fixture("llama/" + GetParam());
  fs::path reference = fixture("llama/" + GetParam() + ".safetensors");
};
INSTANTIATE_TEST_SUITE_P(Llama, Families,
                         testing::Values("smol", "llama3", "biased", "qwen2", "qwen3", "uneven", "nanochat"),
                         [](const auto& each) { return each.param; });

TEST_P(Families, AgreeWithTransformersAlsoAfterACheckpointAndAnExport) {
  expect_agreement(source, reference, false);
  const ScratchFolder folder;
  const gpt::LoadedModel loaded = gpt::load_model(source);
  gpt::save_checkpoint(folder / "stored", {loaded.settings, loaded.tokenizer}, loaded.model);
  const gpt::LoadedModel stored = gpt::load_model(folder / "stored");
  gpt::export_hugging_face(stored.model, stored.tokenizer, folder / "exported");
  expect_agreement(folder / "exported", reference, false);
  for (const char* file : {"tokenizer.json", "tokenizer_config.json", "vocab.json", "generation_config.json"}) {
    EXPECT_EQ(exists(folder / "exported" / file), exists(source / file)) << file;
    EXPECT_TRUE(!exists(source / file) || read_file(folder / "exported" / file) == read_file(source / file)) << file;
  }
  EXPECT_EQ(gpt::load_model(folder / "exported").tokenizer.end_of_text(), 2);
}

TEST_P(Families, EncodeALongTextAsTheyDoItsParts) {
  const gpt::Tokenizer tokenizer = gpt::load_model(source).tokenizer;
  gpt::BpeVocabulary unframed = *tokenizer.bpe_vocabulary();
  unframed.first = unframed.last = std::nullopt;
  const gpt::Tokenizer plain(unframed);
  const std::string part = "the  12345 e\u0301 \n" + std::string(40, ' ') + "\n  漢 it's</s>";
  EXPECT_TRUE(same(tensor(plain.encode(repeated(part, 9'000))), repeat(tensor(plain.encode(part)), {9'000})));
}

TEST(Llama, StopsAtEachOfItsEndTokens) {
  const gpt::LoadedModel loaded = gpt::load_model(fixture("llama/llama3"));
  std::set<int64_t> ends;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const gpt::SampleOptions options{.tokens = 5000, .temperature = 50, .seed = seed};
    std::vector<int64_t> ids =
        gpt::generate_ids(loaded.model, {1}, options, [](int64_t id) { return id != 2 && id != 3; });
    ends.insert(ids.back());
    ids.pop_back();
    EXPECT_EQ(gpt::generate(loaded.model, loaded.tokenizer, "", options), loaded.tokenizer.decode(ids));
  }
  EXPECT_EQ(ends.size(), 2);
}

TEST(Llama, KeepsBfloat16OnlyIfAsked) {
  const NoGrad no_grad;
  const gpt::LoadedModel wide = gpt::load_model(fixture("llama/smol"));
  const gpt::LoadedModel narrow = gpt::load_model(fixture("llama/smol"), {.keep_bfloat16 = true});
  for (const Tensor& weight : wide.model.parameters()) EXPECT_EQ(weight.dtype(), float32);
  for (const Tensor& weight : narrow.model.parameters()) EXPECT_EQ(weight.dtype(), bfloat16);
  const Tensor ids = randint(0, 300, {1, 9});
  EXPECT_LT(relative_error(narrow.model(ids), wide.model(ids)), 0.05);
}

TEST(Llama, RefusesByNameWhatWouldChangeTheResult) {
  const std::array<const char*, 4> edits[] = {
      {"llama3/config.json", "\"llama3\"", "\"longrope\"", "longrope"},
      {"llama3/config.json", "silu", "gelu", "hidden_act"},
      {"llama3/config.json", "{", "{\"partial_rotary_factor\": 0.5,", "partial_rotary_factor"},
      {"llama3/config.json", "{", "{\"quantization_config\": {},", "quantization_config"},
      {"llama3/config.json", "{", R"({"transformers_weights": "other.safetensors",)", "transformers_weights"},
      {"llama3/config.json", "{", R"({"flashgrad_items": "words",)", "flashgrad_items"},
      {"llama3/model.safetensors.index.json", "\"model-", "\"../model-", "outside the folder"},
      {"llama3/tokenizer.json", "Isolated", "Removed", "pre_tokenizer"},
      {"llama3/tokenizer.json", "\"normalizer\":null", "\"normalizer\":{\"type\":\"Lowercase\"}", "Lowercase"},
      {"llama3/tokenizer.json", "\"byte_fallback\":false", "\"byte_fallback\":true", "byte_fallback"},
      {"llama3/tokenizer.json", "(?i:", "^(?i:", "anchor"},
      {"llama3/tokenizer_config.json", "PreTrainedTokenizerFast", "BertTokenizer", "tokenizer_class"},
      {"qwen2/config.json", "full_attention", "sliding_attention", "layer_types"},
      {"smol/config.json", "\"tie_word_embeddings\": true", "\"tie_word_embeddings\": false", "lacks lm_head.weight"},
      {"nanochat/config.json", "\"final_logit_softcapping\": null,", "", "final_logit_softcapping"}};
  for (const auto& [file, from, to, reason] : edits) {
    const ScratchFolder folder;
    const fs::path original = fixture("llama") / file;
    fs::copy(original.parent_path(), folder.path());
    write_file(folder / original.filename(), replaced(read_file(original), from, to));
    EXPECT_TRUE(throws([&] { gpt::load_model(folder.path()); }, {reason}));
  }
}

TEST(Llama, LoraChangesOnlyItsOwnWeightsResumesAndStandsAlone) {
  for (const std::string dtype : {"bfloat16", "float32"}) {
    Workshop shop(made_up_names(200));
    fs::copy(fixture("llama/smol"), shop.scratch / "base");
    gpt::RunOptions options{
        .folder = shop.scratch / "whole", .data = {shop.text()}, .init_from = shop.scratch / "base"};
    options.overrides = {{"lora", "2"},     {"steps", "30"},    {"lr", "0.02"}, {"dtype", dtype},
                         {"device", "cpu"}, {"items", "lines"}, {"batch", "4"}, {"eval-every", "30"}};
    gpt::train(options, shop);
    options.folder = shop.scratch / "run";
    options.stop_after = 13;
    gpt::train(options, shop);
    fs::remove_all(shop.scratch / "base");
    shop.resume("run");
    EXPECT_TRUE(same_tensors(shop.last("run"), shop.last("whole")));
    EXPECT_LT(losses_of(shop.scratch / "run").back(), std::log(331)) << "no better than guessing";
    EXPECT_FALSE(contains(shop.notices, "no sample") || contains(shop.notices, "not refreshed")) << shop.notices;

    const gpt::LoadedModel tuned = gpt::load_model(shop.last("run"), {.keep_bfloat16 = true});
    EXPECT_EQ(tuned.tokenizer.end_of_text(), 2);
    for (const auto& [name, weight] : gpt::load_model(fixture("llama/smol")).model.weights()) {
      EXPECT_EQ(flashgrad::name(tuned.model.weights().at(name).dtype()), dtype);
      EXPECT_TRUE(same(to(tuned.model.weights().at(name), float32), weight)) << name;
    }
  }
  Workshop shop;
  EXPECT_TRUE(throws([&] { shop.train("alone", {{"lora", "2"}}); }, {"--lora needs --init-from"}));
  shop.train("base");
  write_file(shop.text(), prose(2000) + "z");
  EXPECT_TRUE(throws(
      [&] {
        shop.train("new", {{"lora", "2"}}, {.init_from = shop.scratch / "base"});
      },
      {"--lora", "1 token"}));
}

}  // namespace
}  // namespace flashgrad::test
