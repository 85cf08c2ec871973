// Reading text, and turning it into tokens.
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/run.h>
#include <flashgrad/gpt/util/strings.h>
#include <sys/stat.h>

#include <thread>

#include "small_models.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using gpt::Text;
using gpt::Tokenizer;

std::string utf16(const std::u16string& text, bool big_endian = false) {
  std::string bytes;
  for (const char16_t unit : text) {
    for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(unit >> shift);
  }
  return bytes;
}

std::string content_of(const Text& text) {
  std::string content;
  text.for_each_piece([&](std::u32string_view piece) { content += gpt::detail::to_utf8(piece); });
  return content;
}

std::string characters_from(char32_t first, char32_t count) {
  std::u32string text;
  for (char32_t i = 0; i < count; ++i) text += first + i;
  return gpt::detail::to_utf8(text);
}

class Reading : public testing::Test {
 protected:
  fs::path file(const std::string& name, const std::string& bytes) const {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, bytes);
    return folder / name;
  }
  Text read(const std::string& bytes, const std::string& encoding = "auto") const {
    return Text::read({file("my book.txt", bytes)}, {.encoding = encoding});
  }
  void train_on(const fs::path& data) const {
    gpt::RunObserver quiet;
    gpt::train({.folder = folder / "run", .data = {data}, .overrides = {{"context", "64"}, {"device", "cpu"}}}, quiet);
  }

  ScratchFolder folder;
};

TEST_F(Reading, GivesTheCleanFilesVocabularyAndLossForEveryResaving) {
  const std::string clean = "It’s a café\n\nfor 5 €\n";
  const Text expected = Text::from_string(clean);
  const Tokenizer tokenizer(expected);
  const gpt::Gpt model = random_model(small_config(tokenizer.size()));
  const double loss = gpt::evaluate(model, tokenizer.encode(expected)).loss;

  const std::u16string wide = u"It’s a café\r\n\r\nfor 5 €\r\n";
  const std::vector<std::pair<std::string, std::string>> resavings = {
      {"\uFEFF" + clean, "auto"},
      {"\uFEFFIt’s a café\n\n\uFEFFfor 5 €\n", "auto"},
      {"It’s a café\r\n\r\nfor 5 €\r\n", "auto"},
      {"It’s a café\r\rfor 5 €\r", "auto"},
      {utf16(u"\uFEFF" + wide), "auto"},
      {utf16(u"\uFEFF" + wide, true), "auto"},
      {utf16(wide), "utf-16"},
      {utf16(u"\uFEFF" + wide, true), "utf-16"},
      {"It\x92s a caf\xE9\r\n\r\nfor 5 \x80\r\n", "windows-1252"},
      {clean, "windows-1252"},
      {clean, "utf-16"},
      {utf16(u"\uFEFF" + wide), "utf-8"}};
  for (const auto& [bytes, encoding] : resavings) {
    SCOPED_TRACE(testing::PrintToString(bytes) + " as " + testing::PrintToString(encoding));
    const Text text = read(bytes, encoding);
    EXPECT_EQ(content_of(text), clean);
    EXPECT_EQ(text.fingerprint(), expected.fingerprint());
    EXPECT_EQ(Tokenizer(text).serialize(), tokenizer.serialize());
    EXPECT_EQ(gpt::evaluate(model, tokenizer.encode(text)).loss, loss);
  }
  EXPECT_NE(read(replaced(clean, "a café", "café a")).fingerprint(), expected.fingerprint());
}

TEST_F(Reading, KeepsCharactersAndLineEndsThatStraddlePieces) {
  // An odd period puts the end of a piece at every place within it.
  EXPECT_TRUE(content_of(read(repeated("😀a\r\n", 70'000))) == repeated("😀a\n", 70'000));
  EXPECT_TRUE(content_of(read("\xFF\xFE" + repeated(utf16(u"😀a\r\n"), 35'000))) == repeated("😀a\n", 35'000));
}

TEST_F(Reading, NamesTheFileTheOffsetAndTheWayOut) {
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {"It\x92s", {"0x92", "offset 2", "--encoding windows-1252"}},
      {std::string(100'000, 'a') + "caf\xE9", {"0xE9", "offset 100003", "--encoding windows-1252"}},
      {"é and half of one: \xC3", {"offset 20", "cut short", "--encoding bytes"}},
      {"overlong \xC0\xAF", {"offset 9"}},
      {"surrogate \xED\xA0\x80", {"offset 10"}},
      {"beyond \xF4\x90\x80\x80", {"offset 7"}},
      {"\xFF\xFEz\0\x3D\xD8z\0"s, {"UTF-16", "offset 4"}},
      {"\xFF\xFEz\0z"s, {"UTF-16", "offset 4"}},
      {"\xFF\xFE\0\0z\0\0"s, {"UTF-32", "offset 4"}},
      {utf16(u"Привет, мир\n"), {"--encoding utf-16"}},
      {"%PDF-1.7\n", {"PDF"}},
      {"\x1F\x8B\x08\0"s, {"gzip"}},
      {"\0\0\x01\x02"s, {"binary", "--encoding bytes"}}};
  for (auto [bytes, parts] : cases) {
    parts.emplace_back("my book.txt");
    EXPECT_TRUE(throws([this, &content = bytes] { read(content); }, parts));
  }
  EXPECT_EQ(content_of(read(utf16(u"Привет, мир\n"), "utf-16")), "Привет, мир\n");
  EXPECT_EQ(gpt::parse_encoding("CP1252"), gpt::parse_encoding("latin-1"));
  EXPECT_TRUE(throws([] { gpt::parse_encoding("ebcdic"); }, {"ebcdic", "windows-1252"}));
}

TEST_F(Reading, RefusesUnmarkedUtf16UntilItsByteOrderIsNamed) {
  // All but the last are valid UTF-8 too, and the kana have hardly a zero byte.
  for (const std::u16string& text : {u"plain text\r\n"s, u"word"s, std::u16string(99, u'あ') + u"\n", u"中文，😀\n"s}) {
    const std::string clean = content_of(read(utf16(u"\uFEFF" + text)));
    for (const bool big_endian : {false, true}) {
      const std::string right = big_endian ? "utf-16be" : "utf-16le";
      const fs::path texts = file("texts/wide.txt", utf16(text, big_endian)).parent_path();
      const auto read_as = [&](const std::string& name) { return content_of(Text::read({texts}, {.encoding = name})); };
      EXPECT_EQ(read_as(right), clean);
      for (const char* wrong : {"auto", "utf-8", "windows-1252", "gbk", big_endian ? "utf-16" : "utf-16be"}) {
        EXPECT_TRUE(throws([&] { read_as(wrong); }, {"wide.txt", "--encoding " + right})) << clean << wrong;
      }
    }
  }
}

TEST_F(Reading, TakesTextWithAStrayZeroByteForText) {
  const std::string log = repeated("started\n", 10) + '\0' + "stopped\n";
  for (const std::string& text : {log, " " + log}) {
    EXPECT_EQ(content_of(read(text)), text);
    EXPECT_EQ(content_of(read(text, "utf-16")), text);
  }
}

TEST_F(Reading, SaysWhatIsMissingBeforeTraining) {
  EXPECT_TRUE(throws([&] { train_on(file("short.txt", "0123456789")); }, {"short.txt", "10 characters", "641"}));
  EXPECT_TRUE(throws([&] { train_on(file("empty.txt", "")); }, {"empty.txt", "0 characters", "641"}));
  EXPECT_TRUE(throws([&] { train_on(folder / "missing.txt"); }, {"missing.txt", "No such file"}));
  EXPECT_TRUE(
      throws([&] { train_on(file("pictures/a.png", "\x89PNG\0\0\0"s).parent_path()); }, {"no text file", "a.png"}));
}

TEST_F(Reading, TakesFoldersInOrderAndNamesWhatItSkips) {
  for (const std::string name : {"b", "c d/e", "a", "B", ".hidden", "out/x", "run/last.safetensors"}) {
    file("my texts/" + name, name + ";");
  }
  file("my texts/picture", "\x89PNG\r\n\x1A\n\0\0\0\rIHDR"s);
  file("my texts/tokens", utf16(std::u16string(99, 5000) + u" \x12"));  // 16-bit ids, which also decode as UTF-16
  fs::create_directory_symlink(folder / "my texts", folder / "my texts/loop");
  const Text text = Text::read({file("z", "z;"), folder / "my texts"}, {.exclude = folder / "my texts/out"});
  EXPECT_EQ(content_of(text), "z;B;a;b;c d/e;");
  EXPECT_EQ(text.files().size(), 5);

  std::map<std::string, std::string> skipped;
  for (const gpt::SkippedFile& entry : text.skipped()) skipped[entry.path.filename()] = entry.reason;
  const std::map<std::string, std::string> expected = {{".hidden", "hidden"},        {"loop", "a link to a folder"},
                                                       {"out", "a run's folder"},    {"run", "a run's folder"},
                                                       {"picture", "a binary file"}, {"tokens", "a binary file"}};
  EXPECT_EQ(skipped, expected);
}

TEST_F(Reading, SkipsValidationTextInsideAFolder) {
  const fs::path held = file("notes/held", "held;");
  file("notes/held~", "held;");
  file("notes/same size", "kept;");
  fs::create_symlink(held, folder / "notes/link");
  // Nothing writes to this pipe, so reading it would never end.
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  const gpt::TextOptions options{.held_out = {folder / "pipe", held}};
  const Text text = Text::read({folder / "notes"}, options);
  EXPECT_EQ(content_of(text), "kept;");
  ASSERT_EQ(text.skipped().size(), 3);
  for (const gpt::SkippedFile& entry : text.skipped()) EXPECT_EQ(entry.reason, "it is validation text");
  EXPECT_EQ(content_of(Text::read({held}, options)), "held;");
}

TEST_F(Reading, TakesAPipe) {
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  const std::jthread writer([&] { write_file(folder / "pipe", "one\r\ntwo"); });
  EXPECT_EQ(content_of(Text::read({folder / "pipe"})), "one\ntwo");
}

TEST_F(Reading, RefusesBeyondTheLimitsBeforeReadingOn) {
  // Reading through would meet the bad byte first.
  const fs::path huge = file("huge.txt", std::string(10'000, 'a') + "\xFF");
  fs::resize_file(huge, int64_t{5} << 30);
  EXPECT_TRUE(
      throws([&] { Text::read({huge}, {.max_bytes = int64_t{1} << 32}); }, {"huge.txt", "5368709120", "4294967296"}));
  EXPECT_TRUE(throws([&] { tokenizer_of(characters_from(0x10000, 65'537)); }, {"65537", "65536"}));
}

TEST_F(Reading, NoticesAFileThatChanges) {
  const Text text = read("abc");
  for (const char* changed : {"acb", "ab", "abcé"}) {
    file("my book.txt", changed);
    EXPECT_TRUE(throws([&] { Tokenizer(text).encode(text); }, {"my book.txt", "changed"}));
  }
}

TEST_F(Reading, TakesAnyBytesAsTheyAre) {
  const std::string bytes = "\xFF\xFE\0\r\n\x92"s;
  const Text text = read(bytes, "bytes");
  const Tokenizer tokenizer = Tokenizer::deserialize(Tokenizer(text).serialize());
  const std::vector<int64_t> ids = {255, 254, 0, 13, 10, 146};
  EXPECT_EQ(tokenizer.encode(text).to_vector<int64_t>(), ids);
  EXPECT_EQ(tokenizer.decode(ids), bytes);
  EXPECT_EQ(tokenizer.encode("é"), (std::vector<int64_t>{0xC3, 0xA9}));
  EXPECT_TRUE(throws([&] { tokenizer_of("a").encode(text); }, {"--encoding bytes"}));
}

TEST(Utf8, ReplacesEachLongestInvalidPartOnce) {
  using gpt::detail::from_utf8;
  EXPECT_EQ(from_utf8("\xF0\x9F\x98z\xE2\x82"), U"\uFFFDz\uFFFD");
  // An overlong form, a surrogate and a code beyond U+10FFFF are wrong from their second byte on.
  for (const char* bytes : {"\xE0\x80\xAF", "\xED\xA0\x80", "\xF4\x90\x80"}) {
    EXPECT_EQ(from_utf8(bytes), U"\uFFFD\uFFFD\uFFFD");
    EXPECT_EQ(gpt::detail::unfinished_utf8({bytes, 2}), 0);
  }
  for (const std::string start : {"\xC3", "\xE0", "\xED", "\xF4\x8F", "\xF0\x9F\x98"})
    EXPECT_EQ(gpt::detail::unfinished_utf8("é" + start), start.size());
}

TEST(Characters, AreOneTokenACodePoint) {
  const Tokenizer tokenizer = Tokenizer::deserialize(tokenizer_of("😀漢é\"a\n").serialize());
  const std::vector<int64_t> ids = {2, 3, 4, 5, 0, 1};
  EXPECT_EQ(tokenizer.encode("aé漢😀\r\n\""), ids);
  EXPECT_EQ(tokenizer.decode(ids), "aé漢😀\n\"");
  EXPECT_TRUE(throws([&] { tokenizer.token(6); }, {"6"}));
}

TEST(Characters, TakeTheNarrowestDtypeAndNoOtherTensor) {
  for (const auto& [count, dtype] : {std::pair{256, uint8}, {257, uint16}, {65'536, uint16}}) {
    const Text text = Text::from_string(characters_from(0x10000, count));
    const Tokenizer tokenizer(text);
    reset_peak_memory(cpu);
    const Tensor tokens = tokenizer.encode(text);
    EXPECT_EQ(memory_stats(cpu).peak_bytes, memory_stats(cpu).used_bytes);
    EXPECT_EQ(tokens.dtype(), dtype);
    EXPECT_TRUE(same(tokens, arange(count)));
  }
}

TEST(Characters, OfAStringAreNeverTakenForUtf16) {
  EXPECT_EQ(tokenizer_of("aa\0"s).encode("a\0"s), (std::vector<int64_t>{1, 0}));
}

TEST(Characters, KeepTheirIdsWhenExtended) {
  const Tokenizer tokenizer = tokenizer_of("abc").extended(Text::from_string("bcdA"));
  EXPECT_EQ(tokenizer.encode("abcAd"), (std::vector<int64_t>{0, 1, 2, 3, 4}));
}

TEST(Characters, ThatAreUnseenAreNamedCountedOrReplaced) {
  const Tokenizer tokenizer = tokenizer_of("?ab");
  const Text text = Text::from_string("aéb✓é\x1B", "other.txt");
  EXPECT_TRUE(
      throws([&] { tokenizer.encode(text); },
             {"other.txt", "'é' (U+00E9) 2 times, U+001B once, '✓' (U+2713) once (4 in all)", "--replace-unseen"}));
  EXPECT_TRUE(throws([&] { tokenizer.encode("a\u0301\u00A0"); }, {"accent stored apart", "no-break space"}));
  EXPECT_TRUE(same(tokenizer.encode(text, {.replacement = "?"}), tensor({1, 0, 2, 0, 0, 0})));
  EXPECT_TRUE(throws([&] { tokenizer.encode(text, {.replacement = "ab"}); }, {"one character", "\"ab\""}));
}

TEST(Characters, AreRefusedFromADamagedVocabulary) {
  for (const char* json :
       {"", "[]", R"({"kind":"words"})", R"({"kind":"characters","tokens":["a","a"]})",
        R"({"kind":"characters","tokens":["ab"]})", R"({"kind":"bpe","tokens":[],"merges":[],"added":[]})"}) {
    EXPECT_TRUE(throws([&] { Tokenizer::deserialize(json); }, {"vocabulary"})) << json;
  }
}

}  // namespace
}  // namespace flashgrad::test
