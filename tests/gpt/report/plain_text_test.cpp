#include <flashgrad/gpt/report/plain_text.h>

#include "small_models.h"

namespace flashgrad::test {
namespace {

using gpt::detail::elided;
using gpt::detail::folded;
using gpt::detail::wrapped;
using TextLines = std::vector<std::string>;

TEST(PlainText, CountsColumnsAndNotCharacters) {
  EXPECT_EQ(gpt::detail::display_width("a中e\u0301\x1B"), 5);
  EXPECT_EQ(wrapped("中文 中文 中文", 9), "中文 中文\n中文");
  EXPECT_EQ(folded("中文中文中", 5), (TextLines{"中文", "中文", "中"}));
  EXPECT_EQ(elided("中文中文中文", 8), "中...文");
  EXPECT_EQ(elided("abcdefghij", 7), "ab...ij");
}

TEST(PlainText, WrapsNothingThatMayBeCopied) {
  EXPECT_EQ(wrapped("give --resume 'it'\\''s my run' now", 12), "give\n--resume 'it'\\''s my run'\nnow");
  EXPECT_EQ(wrapped("it's in runs/a/long/path, isn't it", 10), "it's in\nruns/a/long/path,\nisn't it");
  EXPECT_EQ(wrapped("now run:\n  gpt sample runs/1\n", 5), "now\nrun:\n  gpt sample runs/1\n");
  EXPECT_EQ(wrapped("one of ab|cd|ef", 13), "one of ab|cd|\nef");
}

TEST(PlainText, FoldsAnyTextAndMarksWhatItCuts) {
  EXPECT_EQ(folded("one two three\n\n\x1B\t!", 8), (TextLines{"one two", "three", "", "␛  !"}));
  EXPECT_EQ(folded("abcdefghijklmnopqrs", 8, 2), (TextLines{"abcdefgh", "ijklm..."}));
}

TEST(PlainText, TablesMoveWhatDoesNotFitDown) {
  const std::string name = repeated("n", 40);
  const std::string value = repeated("v", 75);
  EXPECT_EQ(gpt::detail::text_table({{"run", "a", "b"}, {"x", "1", value + "w"}, {name, "2", "3"}}),
            "run  a\nx    1\n" + name + "\n     2\n\nrun  b\nx    " + value + "\n     w\n" + name + "\n     3\n");
}

}  // namespace
}  // namespace flashgrad::test
