// Validation text is never also training text.
#include <flashgrad/gpt/train/plan.h>

#include <unordered_set>

#include "program.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

/// Random letters. With `in_lines`, they form words and lines.
std::string random_text(size_t size, unsigned seed, bool in_lines = true) {
  std::mt19937 random(seed);
  const std::string_view symbols = in_lines ? "abcdefghijklmnopqrstuvwxyz     \n" : "abcdefghijklmnopqrstuvwxyz";
  std::string text(size, ' ');
  for (char& symbol : text) symbol = symbols[random() % symbols.size()];
  return text;
}

/// What a stored run trains and validates on.
struct Sides {
  explicit Sides(const fs::path& checkpoint) {
    gpt::CheckpointInfo info = gpt::read_checkpoint_info(checkpoint);
    gpt::RunObserver silent;
    const auto texts = gpt::detail::Inputs().texts(info.settings, "auto", "run", silent);
    const gpt::detail::Corpus corpus =
        encode_corpus(*texts, choose_split(*texts, info.settings.split, info.settings.split_block, {}), info.tokenizer,
                      gpt::detail::bpe_size(info.settings.tokenizer), {}, [](const std::string&) {});
    for (const auto& [passages, side] : {std::pair{&corpus.train, &training}, std::pair{&corpus.val, &validation}}) {
      for (int64_t i = 0; i < passages->parts(); ++i) {
        const Tensor ids = slice(passages->ids(), 0, passages->begin(i), passages->end(i));
        side->push_back(info.tokenizer.decode(ids.to_vector<int64_t>()));
      }
    }
  }

  std::vector<std::string> training;
  std::vector<std::string> validation;
};

std::vector<std::string_view> spans_of(const std::vector<std::string>& passages) {
  std::vector<std::string_view> spans;
  for (const std::string_view passage : passages) {
    for (size_t at = 0; at + 64 <= passage.size(); ++at) spans.push_back(passage.substr(at, 64));
  }
  return spans;
}

double share_within(const std::vector<std::string>& passages, const std::vector<std::string>& others) {
  const std::vector<std::string_view> spans = spans_of(passages);
  std::unordered_multiset<std::string_view> left(spans.begin(), spans.end());
  for (const std::string_view span : spans_of(others)) left.erase(span);
  return 1 - static_cast<double>(left.size()) / static_cast<double>(spans.size());
}

struct ValidationText : testing::Test, Workshop {
  ValidationText() { fs::create_directory(folder); }

  gpt::RunResult train_on_folder(const std::string& run, gpt::RunOptions options = {}, const char* steps = "1") {
    options.data = {folder};
    return train(run, {{"steps", steps}, {"eval-windows", "200"}}, options);
  }

  const fs::path folder = scratch / "texts";
};

TEST_F(ValidationText, OccursNowhereInTheTrainingPartAmongCopiesOverlapsAndLinks) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    const std::string book = random_text(30'000, seed, seed % 2 == 0);
    write_file(folder / "book.txt", book);
    write_file(folder / "book.txt~", book);
    fs::create_symlink("book.txt", folder / "link.txt");
    write_file(folder / "shifted.txt", book.substr(7'013) + random_text(3'000, seed + 10, seed % 2 == 0));
    for (int i = 0; i < (seed < 2 ? 3 : 100); ++i)
      write_file(folder / ("excerpt" + std::to_string(i)), book.substr(random() % 29'000, 100 + random() % 900));
    train_on_folder("run", {.overwrite = true});
    const Sides sides(last("run"));
    EXPECT_GT(spans_of(sides.validation).size(), 1'000);
    EXPECT_LT(share_within(sides.validation, sides.training), 0.01) << seed;
    fs::remove(folder / "link.txt");
  }
}

TEST_F(ValidationText, IsTheSameWithABackupCopy) {
  write_file(folder / "book.txt", random_text(20'000, 1));
  train_on_folder("alone");
  const Sides alone(last("alone"));
  EXPECT_NEAR(outline.val_tokens, 2'000, 600);
  write_file(folder / "book.txt~", random_text(20'000, 1));
  train_on_folder("copied");
  const Sides copied(last("copied"));
  EXPECT_GT(share_within(alone.validation, copied.validation), 0.99);
  EXPECT_GT(share_within(copied.validation, alone.validation), 0.99);

  train("preset", {{"preset", "tiny"}, {"steps", "1"}}, {.data = {folder}});
  EXPECT_TRUE(mentions(notices, {"100% of the validation text is also training text"}));
}

TEST_F(ValidationText, StaysWhereItWasWhenAChapterIsAdded) {
  write_file(folder / "1.txt", random_text(15'000, 1));
  write_file(folder / "3.txt", random_text(15'000, 3));
  train_on_folder("source");
  const Sides source(last("source"));
  write_file(folder / "2.txt", random_text(40'000, 2));
  train_on_folder("tuned", {.init_from = scratch / "source"});
  const Sides tuned(last("tuned"));
  EXPECT_LT(share_within(tuned.validation, source.training), 0.01);
  EXPECT_GT(share_within(source.validation, tuned.validation), 0.9);
  EXPECT_FALSE(mentions(notices, {"too low"}));

  // A source that validated elsewhere has left nothing aside.
  train_on_folder("whole", {.val_data = {text()}});
  train_on_folder("again", {.init_from = scratch / "whole"});
  EXPECT_TRUE(mentions(notices, {"cannot be split as", "too low"}));
}

TEST_F(ValidationText, OfItemsIsNoneThatTheSourceTrainedOn) {
  const auto trained_by = [&](const char* run) { return gpt::detail::read_known_items(last(run)).trained; };
  write_file(text(), made_up_names(400));
  train("source", {{"items", "lines"}});
  for (const size_t count : {60, 200, 1'000}) {
    write_file(text(), made_up_names(count));
    train("tuned", {}, {.overwrite = true, .init_from = scratch / "source", .stop_after = 1});
    const gpt::RunOutline began = outline;
    const int64_t all = std::max<int64_t>(static_cast<int64_t>(count), 400);
    const int64_t never_trained = all - trained_by("tuned").numel();
    EXPECT_GT(began.val_items, 0);
    EXPECT_GE(never_trained, began.val_items);
    EXPECT_EQ(notices.find("also training items"), std::string::npos) << count;
    resume("tuned");
    EXPECT_EQ(outline.val_tokens, began.val_tokens);
  }
}

TEST_F(ValidationText, IsLeftOutOfTheFolderThatHoldsIt) {
  write_file(folder / "book.txt", prose(2'000));
  write_file(folder / "held.txt", prose(300, 2));
  train_on_folder("run", {.val_data = {folder / "held.txt"}, .stop_after = 1}, "2");
  EXPECT_EQ(std::tuple(outline.train_tokens, outline.val_tokens), std::tuple(2'000, 300));
  EXPECT_EQ(resume("run").last.step, 2);
}

TEST_F(ValidationText, OfATextThatOnlyRepeatsIsItsEndWithAWarning) {
  std::string chant;
  while (chant.size() < 5'000) chant += "the quick brown fox jumps over the lazy dog\n";
  write_file(folder / "chant.txt", chant);
  train_on_folder("run");
  EXPECT_EQ(outline.settings.split, "last");
  EXPECT_TRUE(mentions(notices, {"also training text"}));
}

}  // namespace
}  // namespace flashgrad::test
