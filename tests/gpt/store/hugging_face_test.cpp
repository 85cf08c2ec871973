// Against what transformers gave for the models under tests/fixtures/gpt2/. tests/fixtures/check_hugging_face.py runs
// the first test on a real model.
#include <flashgrad/gpt/util/strings.h>

#include "agreement.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

class HuggingFace : public testing::Test {
 protected:
  HuggingFace() { fs::copy(fixture("gpt2/bpe"), folder.path()); }

  void edit(const std::string& file, const std::string& from, const std::string& to) const {
    write_file(folder / file, replaced(read_file(fixture("gpt2/bpe/" + file)), from, to));
  }
  testing::AssertionResult is_refused(const std::string& reason) const {
    return throws([&] { gpt::load_model(folder.path()); }, {folder.path(), reason});
  }

  ScratchFolder folder;
  fs::path reference = fixture("gpt2/bpe.safetensors");
};

TEST_F(HuggingFace, AgreesWithTransformers) {
  const char* other_model = std::getenv("FLASHGRAD_MODEL");
  const char* other_reference = std::getenv("FLASHGRAD_MODEL_REFERENCE");
  if (other_model != nullptr && other_reference != nullptr)
    return expect_agreement(other_model, other_reference, false);
  expect_agreement(folder.path(), reference);
}

TEST_F(HuggingFace, ReadsTheOriginalLayoutWithItsMaskBuffers) {
  fs::remove(folder / "tokenizer.json");
  Safetensors old;
  for (const auto& [name, weight] : load_safetensors(folder / "model.safetensors").tensors) {
    old.tensors[replaced(name, "transformer.", "")] = weight;
  }
  old.tensors["h.0.attn.bias"] = tril(ones({1, 1, 64, 64}));
  old.tensors["h.0.attn.masked_bias"] = full({}, -1e4);
  old.tensors["lm_head.weight"] = old.tensors.at("wte.weight");
  save_safetensors(folder / "model.safetensors", old);
  expect_agreement(folder.path(), reference);

  old.tensors["lm_head.weight"] = 2 * old.tensors.at("wte.weight");
  save_safetensors(folder / "model.safetensors", old);
  EXPECT_TRUE(is_refused("not tied"));
}

TEST_F(HuggingFace, RefusesOtherModelsWithTheReason) {
  const std::vector<std::array<const char*, 3>> edits = {
      {"\"gpt2\"", "\"bert\"", "model_type is \"bert\""}, {"gelu_new", "relu", "activation_function"},
      {"1e-05", "1e-06", "layer_norm_epsilon"},           {"\"n_layer\": 2", "\"n_layer\": 3", "h.2."},
      {"\"n_layer\": 2", "\"n_layer\": 1", "h.1."},       {"\"n_embd\": 16", "\"n_embd\": 32", "wte.weight"},
      {"\"n_embd\": 16", "\"n_embd\": []", "JSON"},       {"{", "", "config.json is damaged"}};
  for (const auto& [from, to, reason] : edits) {
    edit("config.json", from, to);
    EXPECT_TRUE(is_refused(reason));
  }
  edit("config.json", "{", "{");
  edit("tokenizer.json", "\"lstrip\": false", "\"lstrip\": true");
  EXPECT_TRUE(is_refused("lstrip"));
  fs::remove(folder / "model.safetensors");
  EXPECT_TRUE(is_refused("no model.safetensors"));
}

TEST_F(HuggingFace, RefusesAnAdapterWithOrWithoutItsBase) {
  write_file(folder / "adapter_config.json", "{}");
  EXPECT_TRUE(is_refused("PEFT adapter (adapter_config.json)"));
  fs::remove(folder / "config.json");
  EXPECT_TRUE(is_refused("PEFT adapter (adapter_config.json)"));
}

TEST_F(HuggingFace, PrefersTheCommonNamesOfSizes) {
  edit("config.json", R"("n_head": 2)", R"("n_head": 4, "num_attention_heads": 2)");
  expect_agreement(folder.path(), reference);
}

TEST_F(HuggingFace, ReadsTheNamesOfACompiledModel) {
  Safetensors compiled;
  for (const auto& [name, weight] : load_safetensors(folder / "model.safetensors").tensors)
    compiled.tensors["_orig_mod." + name] = weight;
  save_safetensors(folder / "model.safetensors", compiled);
  expect_agreement(folder.path(), reference);
}

TEST_F(HuggingFace, EncodesLongTextsAsItDoesTheirParts) {
  const gpt::Tokenizer tokenizer = gpt::Tokenizer::deserialize(gpt::load_model(folder.path()).tokenizer.serialize());
  const std::string part = "the model'll  read 漢 \n\n<|endoftext|>";
  const Tensor expected = repeat(tensor(tokenizer.encode(part)), {12'000});
  EXPECT_TRUE(same(tensor(tokenizer.encode(repeated(part, 12'000))), expected));
  const std::string endless_word = repeated("the", 50'000) + std::string(70'000, ' ') + "x";
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(endless_word)) == endless_word);
}

TEST_F(HuggingFace, StreamsWholeCharactersAndStopsAtTheEndOfText) {
  const gpt::LoadedModel loaded = gpt::load_model(folder.path());
  const gpt::SampleOptions options{.tokens = 5000, .temperature = 50};
  const std::string text = gpt::generate(loaded.model, loaded.tokenizer, "the", options, [](std::string_view piece) {
    EXPECT_EQ(gpt::detail::repair_utf8(piece), piece);
    return true;
  });
  std::vector<int64_t> ids = gpt::generate_ids(loaded.model, loaded.tokenizer.encode("the"), options,
                                               [&](int64_t id) { return id != loaded.tokenizer.end_of_text(); });
  ASSERT_EQ(ids.back(), loaded.tokenizer.end_of_text());
  ids.pop_back();
  EXPECT_EQ(text, loaded.tokenizer.decode(ids));
}

TEST_F(HuggingFace, ExportsTheTensorsThatTransformersSaves) {
  const gpt::LoadedModel loaded = gpt::load_model(folder.path());
  EXPECT_TRUE(
      throws([&] { gpt::export_hugging_face(loaded.model, loaded.tokenizer, folder.path()); }, {"--overwrite"}));
  gpt::export_hugging_face(loaded.model, loaded.tokenizer, folder.path(), {.overwrite = true});
  const StateDict ours = load_safetensors(folder / "model.safetensors").tensors;
  const StateDict theirs = load_safetensors(fixture("gpt2/bpe/model.safetensors")).tensors;
  ASSERT_EQ(ours.size(), theirs.size());
  for (const auto& [name, weight] : theirs) EXPECT_TRUE(same(ours.at(name), weight)) << name;
  expect_agreement(folder.path(), reference);
}

TEST(Export, WritesTheFilesThatTransformersRead) {
  const ScratchFolder folder;
  const fs::path exported = fixture("gpt2/characters");
  expect_agreement(exported, fixture("gpt2/characters.safetensors"));
  const gpt::LoadedModel loaded = gpt::load_model(exported);
  gpt::export_hugging_face(loaded.model, loaded.tokenizer, folder.path());
  for (const char* file : {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}) {
    EXPECT_TRUE(read_file(folder / file) == read_file(exported / file)) << file;
  }
}

TEST(Export, KeepsAModelOfBytesWithNoBiases) {
  const NoGrad no_grad;
  const ScratchFolder folder;
  const gpt::Gpt model = random_model(small_config(256));
  gpt::export_hugging_face(model, gpt::Tokenizer(), folder / "new/folder");
  const gpt::LoadedModel loaded = gpt::load_model(folder / "new/folder");
  const std::vector<int64_t> ids = loaded.tokenizer.encode("é a\n");
  EXPECT_EQ(ids, gpt::Tokenizer().encode("é a\n"));
  EXPECT_TRUE(close(loaded.model(tensor(ids, {1, -1})), model(tensor(ids, {1, -1})), 1e-5));
}

TEST(Export, LeavesTheEndTokensNameAsTextToAModelOfBytes) {
  const ScratchFolder folder;
  const gpt::Tokenizer bytes = gpt::Tokenizer().for_items();
  gpt::export_hugging_face(random_model(small_config(257)), bytes, folder.path());
  std::vector<int64_t> expected = bytes.encode("a<|endoftext|>");
  expected.insert(expected.begin(), 256);
  EXPECT_EQ(gpt::load_model(folder.path()).tokenizer.encode("a<|endoftext|>"), expected);
}

TEST(Export, GivesTheSameLogitsForEveryArchitectureAndShape) {
  const std::vector<gpt::Overrides> shapes = {
      {{"kv-heads", "1"}, {"bias", "true"}, {"mlp-width", "20"}},
      {{"lora", "2"}},
      {{"architecture", "modern"}, {"kv-heads", "1"}},
      {{"architecture", "llama"}, {"lora", "3"}, {"biases", "qkv"}, {"rope-scaling", "llama3:8:1:4:4"}},
      {{"architecture", "llama"},
       {"tied", "true"},
       {"qk-norm", "true"},
       {"head-size", "6"},
       {"rope-scaling", "yarn:2:4:8:1:1.1"}}};
  const NoGrad no_grad;
  for (const gpt::Overrides& shape : shapes) {
    const ScratchFolder folder;
    gpt::Settings settings{.model = small_config(3)};
    gpt::apply_overrides(shape, settings);
    const gpt::Gpt model = random_model(settings.model);
    gpt::export_hugging_face(model, tokenizer_of("ab").for_items(), folder.path());
    const gpt::LoadedModel loaded = gpt::load_model(folder.path());
    const Tensor ids = randint(0, 3, {2, 8});
    EXPECT_TRUE(close(loaded.model(ids), model(ids), 1e-4)) << gpt::to_json(settings);
    EXPECT_EQ(loaded.tokenizer.serialize(), tokenizer_of("ab").for_items().serialize());
  }
}

TEST(Export, RefusesWhatNoLayoutCanExpress) {
  const ScratchFolder folder;
  const std::pair<gpt::Overrides, std::string> cases[] = {
      {{{"attention", "alibi"}}, "--attention alibi"},
      {{{"architecture", "llama"}, {"heads", "3"}, {"head-size", "4"}}, "do not divide"},
      {{{"architecture", "modern"}, {"bias", "true"}}, "modern with --bias"},
      {{{"architecture", "llama"}, {"qk-norm", "true"}, {"bias", "true"}}, "--qk-norm with --bias"}};
  for (const auto& [shape, reason] : cases) {
    gpt::Settings settings{.model = small_config(256)};
    gpt::apply_overrides(shape, settings);
    EXPECT_TRUE(throws([&] { gpt::export_hugging_face(gpt::Gpt(settings.model), gpt::Tokenizer(), folder / "out"); },
                       {reason}));
    EXPECT_FALSE(fs::exists(folder / "out"));
  }
}

}  // namespace
}  // namespace flashgrad::test
