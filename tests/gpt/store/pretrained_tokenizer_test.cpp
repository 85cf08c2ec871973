// Tokenizers' files as people have them, made by changing the folders under tests/fixtures/llama/.
#include <flashgrad/gpt/checkpoint.h>

#include <nlohmann/json.hpp>

#include "small_models.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

class PretrainedTokenizer : public testing::Test {
 protected:
  /// As a checkpoint gives it back. `patches` holds a JSON Patch for each file that changes.
  static gpt::Tokenizer patched(const std::string& base, const json& patches) {
    const ScratchFolder folder;
    fs::copy(fixture("llama/" + base), folder.path());
    for (const auto& [file, patch] : patches.items())
      write_file(folder / file, json::parse(read_file(folder / file)).patch(patch).dump());
    return gpt::Tokenizer::deserialize(gpt::load_model(folder.path()).tokenizer.serialize());
  }
  static gpt::Tokenizer with_field(const std::string& base, const char* file, const char* path, const json& value) {
    return patched(base, {{file, json::array({{{"op", "add"}, {"path", path}, {"value", value}}})}});
  }
  static gpt::Tokenizer split_by(const std::string& pattern) {
    return with_field("llama3", "tokenizer.json", "/pre_tokenizer/pretokenizers/0/pattern/Regex", pattern);
  }
};

TEST_F(PretrainedTokenizer, GivesTheIdsOfTransformers) {
  for (const json& each : json::parse(read_file(fixture("llama_edits.json")))) {
    const gpt::Tokenizer tokenizer = patched(each["base"], each["patches"]);
    EXPECT_EQ(json(tokenizer.encode(each["text"].get<std::string>())), each["ids"]) << each["name"];
  }
}

TEST_F(PretrainedTokenizer, RefusesByNameWhatPcre2WouldReadDifferently) {
  const std::pair<std::string, std::string> cases[] = {{R"(\p{N}{,3})", "the empty text"},
                                                       {R"(\p{Han}+)", R"(\p{Han})"},
                                                       {R"(\pL)", R"(\p,)"},
                                                       {R"(\xE9)", R"(\xE9)"},
                                                       {R"(\Qa\E)", R"(\Q,)"},
                                                       {"(?m:.)", "(?m,"},
                                                       {"a(?i)b|c", "(?i,"},
                                                       {"(?i:ss)", "ss under"},
                                                       {"[a", "unfinished"},
                                                       {std::string(10'000, '('), "deep"}};
  for (const auto& each : cases) EXPECT_TRUE(throws([&] { split_by(each.first); }, {"pattern", each.second}));
}

TEST_F(PretrainedTokenizer, RepeatsAGroupOverALongWord) {
  const gpt::Tokenizer tokenizer = split_by(R"(\p{N}{1,3}+)");
  const std::string number(30'000, '7');
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(number)) == "<s>" + number);
}

TEST_F(PretrainedTokenizer, LeavesAByteItsMeaningWhenATokenIsSpelledLikeIt) {
  const gpt::Tokenizer tokenizer =
      with_field("llama3", "tokenizer_config.json", "/extra_special_tokens", {"é", "Ġthe", "café"});
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("長 the café")), "<s>長 the café");
}

TEST_F(PretrainedTokenizer, NamesWhatTheModelHasNoRowForOnlyIfTheTextHoldsIt) {
  const gpt::Tokenizer padded =
      with_field("llama3", "tokenizer_config.json", "/extra_special_tokens", {"<a>", "<b>", "[PAD]"});
  EXPECT_EQ(padded.encode("<b>"), (std::vector<int64_t>{1, 330}));
  EXPECT_TRUE(throws([&] { padded.encode("a[PAD]"); }, {"\"[PAD]\"", "no row"}));

  gpt::BpeVocabulary bpe = *patched("smol", json::object()).bpe_vocabulary();
  bpe.unknown = "<unk>";
  EXPECT_EQ(gpt::Tokenizer(bpe).encode("a").size(), 1);
  EXPECT_TRUE(throws([&] { gpt::Tokenizer(bpe).encode("a\x01"); }, {"0x01", "<unk>"}));
}

// A sort that takes quadratic time needs most of a minute for these.
TEST_F(PretrainedTokenizer, PutsALongRunOfMarksInOrder) {
  const gpt::Tokenizer tokenizer = patched("qwen2", json::object());
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode("q" + repeated("\u0301\u0323", 60'000))) ==
              "q" + repeated("\u0323", 60'000) + repeated("\u0301", 60'000));
}

}  // namespace
}  // namespace flashgrad::test
