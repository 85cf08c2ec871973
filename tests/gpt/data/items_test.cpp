// --items: what a file's items are, however it was saved.
#include <flashgrad/gpt/data/items.h>
#include <flashgrad/gpt/data/tokenizer.h>

#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

using Strings = std::vector<std::string>;

class ItemFiles : public testing::Test {
 protected:
  gpt::Text read(const std::string& content, const std::string& rule) const {
    write_file(scratch / "list.jsonl", content);
    return gpt::Text::read({scratch / "list.jsonl"}, {.items = rule});
  }
  static Strings items_of(const gpt::Text& text) {
    Strings items;
    text.for_each_piece([&](std::u32string_view item) { items.push_back(gpt::detail::bytes_of(item, false)); });
    EXPECT_EQ(text.item_count(), std::ssize(items));
    return items;
  }

  ScratchFolder scratch;
};

TEST_F(ItemFiles, EachRuleGivesTheCleanFilesItemsHoweverItIsSaved) {
  const std::tuple<std::string, std::string, Strings> cases[] = {
      {"lines", "ann\n bo b\nzoë", {"ann", " bo b", "zoë"}},
      {"paragraphs", "a\nb\n\n c\n \t\n\nd", {"a\nb", " c", "d"}},
      {"files", "a\n\n b", {"a\n\n b"}},
      {"separator:%", "%\na\nb\n%\n\nc%d\n%", {"a\nb", "c", "d"}},
      {"separator:\n%\n", "%\n50% of a\n%\nb\n%", {"50% of a", "b"}},
      {"jsonl:text", "{\"text\": \"\\u300aa\\n\", \"n\": 1}\n{\"text\":\"\"}\n\n{\"text\": \"é\"}", {"《a\n", "é"}}};
  for (const auto& [rule, clean, expected] : cases) {
    std::string windows = "\xEF\xBB\xBF";
    for (const char byte : clean + "\n") windows += byte == '\n' ? "\r\n" : std::string(1, byte);
    const std::string fingerprint = read(clean, rule).fingerprint();
    for (const std::string& saved : {clean, clean + "\n", clean + " \t", windows, "\n \n" + clean + "\n\n\n"}) {
      const gpt::Text text = read(saved, rule);
      EXPECT_EQ(items_of(text), expected) << rule << " on " << saved;
      EXPECT_EQ(text.fingerprint(), fingerprint) << rule << " on " << saved;
    }
  }
  EXPECT_NE(read("ab\nc", "lines").fingerprint(), read("a\nbc", "lines").fingerprint());
}

TEST_F(ItemFiles, ASeparatorsLineMayRepeatAndEndInBlanks) {
  for (const char* rule : {"separator:\n%\n", R"(separator:\n%\n)", R"(separator:\r\n%\r\n)"}) {
    EXPECT_EQ(items_of(read("one\n%\n%\ntwo\n% \nthree", rule)), (Strings{"one", "two", "three"})) << rule;
  }
  EXPECT_EQ(items_of(read("a\n \nb\nc", R"(separator:\n\n)")), (Strings{"a", "b\nc"}));
  EXPECT_EQ(items_of(read("--\n\na\n\n-- \n\n--\n\nb\n--\nc\n\n--", R"(separator:\n\n--\n\n)")),
            (Strings{"a", "b\n--\nc"}));
  EXPECT_EQ(items_of(read("a\n%b\n% c", R"(separator:\n%\n)")), (Strings{"a\n%b\n% c"}));
}

TEST_F(ItemFiles, ASeparatorHasEscapes) {
  EXPECT_EQ(items_of(read("a\tb", R"(separator:\t)")), (Strings{"a", "b"}));
  EXPECT_EQ(items_of(read(R"(a\endb)", R"(separator:\end)")), (Strings{"a", "b"}));
  for (const char* rule : {R"(separator:\\newpage)", R"(exactly:\newpage)"}) {
    const gpt::Text text = read(R"(a\newpageb)", rule);
    EXPECT_EQ(items_of(text), (Strings{"a", "b"})) << rule;
    EXPECT_EQ(text.notices().size(), 1) << "only that of the file's name";
  }
  EXPECT_NE(read(R"(a\newpageb)", R"(separator:\newpage)").notices().back().find("cuts no file"), std::string::npos);
}

TEST_F(ItemFiles, AStoredSeparatorCutsAsItDid) {
  using gpt::detail::with_exact_separator;
  EXPECT_EQ(items_of(read("%\none\n%\n%\ntwo\n% \nthree\n%", with_exact_separator("separator:\n%\n"))),
            (Strings{"one", "%\ntwo\n% \nthree"}));
  EXPECT_EQ(items_of(read("a\n%\nb", with_exact_separator(R"(separator:\n%\n)"))), (Strings{"a\n%\nb"}));
  for (const char* same : {"separator:%", "lines", R"(jsonl:a\n)"}) EXPECT_EQ(with_exact_separator(same), same);
}

TEST_F(ItemFiles, AHugeFileIsRefusedAsAnItemBeforeItIsRead) {
  // Reading through would meet the bad byte first.
  write_file(scratch / "huge.txt", std::string(10'000, 'a') + "\xFF");
  const int64_t limit = device_info(cpu).memory_bytes / 32;
  std::filesystem::resize_file(scratch / "huge.txt", limit + 1);
  EXPECT_TRUE(throws([&] { gpt::Text::read({scratch / "huge.txt"}, {.items = "files"}); },
                     {"huge.txt", "too long for one item", std::to_string(limit), "--items none"}));
}

TEST(ItemSplitter, RefusesAnItemAsSoonAsItIsTooLong) {
  for (const char* rule : {"lines", "paragraphs", "files", "separator:%", "jsonl:text"}) {
    const std::u32string_view piece = rule == std::string_view("paragraphs") ? U"123456789\n" : U"1234567890";
    gpt::detail::ItemSplitter splitter(
        gpt::detail::ItemRule(rule), "book.txt", false, [](auto) {}, 100);
    for (int i = 0; i < 10; ++i) splitter.add(piece);
    EXPECT_TRUE(throws([&] { splitter.add(piece); }, {"book.txt", "too long for one item", "100"})) << rule;
  }
}

TEST_F(ItemFiles, AFileEndsItsLastItem) {
  write_file(scratch / "a.txt", "one\ntwo");
  write_file(scratch / "b.txt", "");
  write_file(scratch / "c.txt", "three\n");
  EXPECT_EQ(items_of(gpt::Text::read({scratch.path()}, {.items = "files"})), (Strings{"one\ntwo", "three"}));
  EXPECT_EQ(items_of(gpt::Text::read({scratch.path()}, {.items = "lines"})), (Strings{"one", "two", "three"}));
}

TEST(ItemSplitter, DoesNotDependOnWherePiecesEnd) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::u32string text(trial % 10 == 0 ? 2000 : 40, ' ');
    for (char32_t& character : text) character = U"ab-- \n\n"[random() % 7];
    for (const char* rule : {"lines", "paragraphs", "files", "separator:--", "separator:\n-\n", "exactly:\n-\n"}) {
      const auto split = [&](size_t step) {
        std::vector<std::u32string> items;
        gpt::detail::ItemSplitter splitter(gpt::detail::ItemRule(rule), "", false,
                                           [&](auto item) { items.emplace_back(item); });
        for (size_t at = 0; at < text.size(); at += step) splitter.add(text.substr(at, step));
        splitter.finish();
        return items;
      };
      ASSERT_EQ(split(1 + random() % 4), split(text.size())) << rule;
    }
  }
}

TEST_F(ItemFiles, WhatPythonWritesAsJsonIsRead) {
  const std::string lines = R"({"score": NaN, "range": [-Infinity, Infinity], "text": "NaN \"Infinity\\"})"
                            "\n"
                            R"({"user": "cut \ud83d", "other": "\ude00\ud83d\u0041", "text": "\ud83d\ude00"})"
                            "\n"
                            R"({"text": "\\ud83d and \ud83d"})";
  EXPECT_EQ(items_of(read(lines, "jsonl:text")), (Strings{R"(NaN "Infinity\)", "😀", "\\ud83d and \uFFFD"}));
}

TEST_F(ItemFiles, ABadLineIsNamed) {
  const std::pair<std::string, std::string> cases[] = {
      {"{\"text\": \"a\"", "is not JSON"},    {"{\"text\": \"a\tb\"}", "control character U+0009"},
      {"{\"text\": NaN}", "NaN in \"text\""}, {"{\"body\": \"a\"}", "lacks the field \"text\"; it has \"body\""},
      {"{\"text\": null}", "null"},           {"[\"a\"]", "array"},
      {std::string(100, '['), "refused"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(throws([&] { read("{\"text\": \"a\"}\r\n\r\n" + bad.first + "\n", "jsonl:text"); },
                       {"list.jsonl: line 3", bad.second}));
  }
  for (const char* rule : {"words", "jsonl", "jsonl:", "separator:", ""}) {
    EXPECT_TRUE(throws([&] { read("a", rule); }, {"--items", "jsonl:FIELD"}));
  }
  EXPECT_TRUE(throws([&] { read(" \n\n", "lines"); }, {"list.jsonl", "no items"}));
}

TEST_F(ItemFiles, JsonLinesReadAsTextGetANotice) {
  for (const char* rule : {"none", "lines"}) {
    EXPECT_NE(read("{\"text\": \"a\"}", rule).notices().at(0).find("--items jsonl:FIELD"), std::string::npos);
  }
  EXPECT_TRUE(read("{\"text\": \"a\"}", "jsonl:text").notices().empty());
}

TEST_F(ItemFiles, ATableGetsANotice) {
  for (const char* name : {"names.csv", "names.tsv", "NAMES.CSV"}) {
    write_file(scratch / name, "name,label\nann,1\n");
    for (const char* rule : {"none", "lines"}) {
      const Strings notices = gpt::Text::read({scratch / name}, {.items = rule}).notices();
      ASSERT_EQ(notices.size(), 1);
      EXPECT_NE(notices[0].find(name + std::string(" is read as plain text, with its header")), std::string::npos);
    }
  }
}

TEST_F(ItemFiles, TheEndHasATokenOfItsOwnWhichIsStored) {
  for (const gpt::Tokenizer& plain : {gpt::Tokenizer(read("ab\nc", "lines")), gpt::Tokenizer()}) {
    const gpt::Tokenizer grown = plain.for_items().extended(gpt::Text::from_string("z"));
    const gpt::Tokenizer stored = gpt::Tokenizer::deserialize(grown.serialize());
    EXPECT_EQ(stored.end_of_text(), plain.size());
    EXPECT_EQ(stored.start_of_text(), plain.size());
    EXPECT_EQ(stored.decode(stored.encode("zab")), "zab");
    EXPECT_EQ(stored.token(plain.size()), "");
    EXPECT_EQ(gpt::Tokenizer::deserialize(stored.for_items(false).serialize()).start_of_text(), std::nullopt);
  }
}

}  // namespace
}  // namespace flashgrad::test
