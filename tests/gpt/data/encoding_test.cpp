#include <flashgrad/gpt/data/text.h>
#include <flashgrad/gpt/util/strings.h>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

using namespace std::string_literals;

struct Decoded {
  std::string text;
  std::vector<std::string> notices;
};

Decoded decoded(const std::string& bytes, const std::string& encoding) {
  const ScratchFolder folder;
  write_file(folder / "old.txt", bytes);
  const gpt::Text text = gpt::Text::read({folder / "old.txt"}, {.encoding = encoding});
  Decoded result{.notices = text.notices()};
  text.for_each_piece([&](std::u32string_view piece) { result.text += gpt::detail::to_utf8(piece); });
  return result;
}

TEST(Encodings, AreAnyThatIconvKnows) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"shift_jis", "\x93\xFA\x96\x7B\\~\r\n", "日本\\~\n"},
      {"GBK", "\xD6\xD0\xCE\xC4\r\n", "中文\n"},
      {"koi8-r", "\xCD\xC9\xD2", "мир"},
      {"iso-2022-jp", "\x1B$BF|\x1B(B", "日"},
      {"cp1258", "vi\xEA", "viê"},
      {"utf-32", "\xFF\xFE\0\0z\0\0\0"s, "z"},
      {"utf-16be", "0B0D", "あい"},
      {"utf-16", "B0D0F0", "あいう"},
      {"utf-16", "plain\n", "plain\n"},
      {"auto", "\0\0\xFE\xFF\0\0\0z"s, "z"},
      {"utf-16be", "one line", "one line"},
      {"utf-16le", "中文", "中文"},
      {"utf-32", "été\n", "été\n"},
      {"utf-16", "", ""},
      {"utf-7", "caf+AOk-", "café"},
      {"gbk", "\uFEFF中文", "中文"},
      {"windows-1252", "\x80\x81\x8D\x8F\x90\x9D\xFF", "€\u0081\u008D\u008F\u0090\u009Dÿ"}};
  for (const auto& [encoding, bytes, clean] : cases) {
    const Decoded result = decoded(bytes, encoding);
    EXPECT_EQ(result.text, clean) << encoding;
    EXPECT_TRUE(result.notices.empty()) << encoding;
  }
}

TEST(Encodings, ThatDoNotFitAreRefusedOrDoubted) {
  EXPECT_TRUE(throws([] { decoded("ab\x93", "shift_jis"); }, {"old.txt", "offset 2"}));
  for (const char* name : {"", "gbk//IGNORE", "klingon"})
    EXPECT_TRUE(throws([&] { decoded("a", name); }, {"iconv -l"}));
  const auto notice = [](const std::string& bytes, const char* encoding) {
    return [=] { throw Error(decoded(bytes, encoding).notices.at(0)); };
  };
  EXPECT_TRUE(throws(notice("café été \x92", "windows-1252"), {"old.txt", "UTF-8", "offset 12"}));
  EXPECT_TRUE(throws(notice("a\0\0\0"s, "utf-16"), {"old.txt", "binary", "UTF-16LE"}));
  EXPECT_TRUE(throws([] { decoded("\x1B$BF|\x1B(B", "auto"); }, {"old.txt", "--encoding iso-2022-jp"}));
}

TEST(Encodings, YieldToAFileThatIsValidUtf8) {
  // The ASCII fills more than the first piece, and the next boundary between pieces falls inside a character.
  const std::string text = repeated("plain\n", 12'000) + "a" + repeated("é", 40'000);
  for (const char* encoding : {"gbk", "shift_jis", "koi8-r", "iso-2022-jp"}) {
    const Decoded result = decoded(text, encoding);
    EXPECT_TRUE(result.text == text) << encoding;
    EXPECT_TRUE(mentions(result.notices.at(0), {"old.txt", "valid UTF-8"}));
  }
}

}  // namespace
}  // namespace flashgrad::test
