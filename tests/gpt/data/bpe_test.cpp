#include <flashgrad/gpt/data/bpe.h>
#include <flashgrad/gpt/data/token_encoder.h>

#include <random>

#include "small_models.h"
#include "small_runs.h"

namespace flashgrad::test {
namespace {

using gpt::detail::train_bpe;

/// Counts all pairs afresh for each merge. The words stand on lines of their own.
std::vector<std::string> plain_merges(const std::string& word, size_t size) {
  std::vector<std::string> tokens;
  tokens.reserve(size);
  for (int byte = 0; byte < 256; ++byte) tokens.push_back(gpt::detail::spell_byte(byte));
  std::vector<int64_t> ids(word.begin(), word.end());
  std::vector<std::string> merges;
  while (tokens.size() < size) {
    std::map<std::pair<int64_t, int64_t>, int> counts;
    for (size_t i = 1; i < ids.size(); ++i) {
      if (ids[i - 1] != '\n' && ids[i] != '\n') ++counts[{ids[i - 1], ids[i]}];
    }
    const auto best = std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; });
    if (best == counts.end() || best->second < 2) break;
    const auto [left, right] = best->first;
    merges.push_back(tokens[left] + " " + tokens[right]);
    const int64_t result = std::ranges::find(tokens, tokens[left] + tokens[right]) - tokens.begin();
    if (result == std::ssize(tokens)) tokens.push_back(tokens[left] + tokens[right]);
    for (int64_t i = 0; i + 1 < std::ssize(ids); ++i) {
      if (ids[i] == left && ids[i + 1] == right) *ids.erase(ids.begin() + i) = result;
    }
  }
  return merges;
}

TEST(BpeTraining, MergesAsThePlainAlgorithmDoes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 40; ++trial) {
    std::string word(300, 'a');
    for (char& letter : word) letter = "aabc"[random() % (2 + trial % 3)];
    for (size_t end = 2; trial % 2 == 1 && end < word.size(); end += 2 + random() % 6) word[end] = '\n';
    ASSERT_EQ(train_bpe(gpt::Text::from_string(word), 290).merges, plain_merges(word, 290)) << word;
  }
}

TEST(BpeTraining, RefusesByNameMoreDifferentWordsThanFit) {
  std::string numbers;
  for (int number = 1000; number < 2000; ++number) numbers += " " + std::to_string(number);
  const int64_t memory = 10'000;
  EXPECT_TRUE(throws([&] { train_bpe(gpt::Text::from_string(numbers, "numbers.txt"), 300, {}, {}, memory); },
                     {"--tokenizer", "numbers.txt", "10000 bytes"}));
  EXPECT_EQ(train_bpe(gpt::Text::from_string(repeated(" 1000", 1000)), 300, {}, {}, memory).tokens.size(), 260);
}

TEST(BpeTraining, NeverSeesTheValidationPart) {
  Workshop shop(prose(1800) + std::string(200, 'z'));
  shop.train("run", {{"tokenizer", "bpe:270"}, {"split", "last"}});
  const gpt::Tokenizer tokenizer = gpt::read_checkpoint_info(shop.last("run")).tokenizer;
  EXPECT_EQ(tokenizer.size(), 270);
  EXPECT_EQ(tokenizer.encode("zz").size(), 2);
  EXPECT_EQ(shop.outline.val_tokens, 200);
  const gpt::Metric last = gpt::read_metrics(shop.scratch / "run").back();
  EXPECT_NEAR(*last.val_bits_per_byte, *last.val_loss / std::log(2.0), 1e-9);

  shop.train("items", {{"tokenizer", "bpe:270"}, {"items", "lines"}});
  EXPECT_EQ(shop.outline.settings.model.vocabulary, 270);
  shop.train("short", {{"tokenizer", "bpe:5000"}});
  EXPECT_NE(shop.notices.find("stops at"), std::string::npos);
  EXPECT_TRUE(throws([&] { shop.train("bad", {{"tokenizer", "bpe:100"}}); }, {"--tokenizer", "257"}));
}

TEST(BpeTraining, AnyBytesSurvive) {
  std::mt19937 random(1);
  const auto noise = [&] {
    std::string bytes;
    while (bytes.size() < 70'000) bytes += random() % 3 == 0 ? "é \r\n" : std::string(1, static_cast<char>(random()));
    return bytes;
  };
  const gpt::Tokenizer trained(train_bpe(gpt::Text::from_string(noise(), "noise", "bytes"), 400));
  const gpt::Tokenizer stored = gpt::Tokenizer::deserialize(trained.serialize());
  const std::string other = noise();
  const std::vector<int64_t> ids = stored.encode(other);
  EXPECT_LT(ids.size(), 0.7 * other.size());
  EXPECT_TRUE(stored.decode(ids) == other);
}

TEST(Bpe, FindsThousandsOfAddedTokens) {
  gpt::BpeVocabulary bpe = train_bpe(gpt::Text::from_string("a"), 256);
  for (int i = 0; i < 3000; ++i) bpe.tokens.push_back(bpe.added.emplace_back("<reserved token " + std::to_string(i)));
  EXPECT_EQ(gpt::Tokenizer(bpe).encode("a<reserved token 29999<reserved token 7<"),
            (std::vector<int64_t>{'a', 256 + 2999, '9', 256 + 7, '<'}));
}

}  // namespace
}  // namespace flashgrad::test
