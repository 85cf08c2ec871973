// Batches, validation sequences and splits of items and of blocks.
#include <flashgrad/gpt/data/batches.h>
#include <flashgrad/gpt/data/corpus.h>
#include <flashgrad/gpt/train/evaluator.h>
#include <flashgrad/gpt/train/findings.h>
#include <flashgrad/gpt/trainer.h>

#include <set>

#include "../model/models.h"

namespace flashgrad::test {
namespace {

using gpt::detail::Evaluator;
using gpt::detail::Tokens;
using Ids = std::vector<int64_t>;

FG_DEVICE_SUITE(ItemSteps);

constexpr int64_t item_end = 0;

/// Item i is `lengths[i]` times the token i + 1.
Tokens repeated_tokens(const Ids& lengths, const gpt::detail::ItemDelimiters& delimiters = {item_end, item_end}) {
  Ids tokens;
  Ids bounds = {0};
  for (const int64_t length : lengths) {
    tokens.insert(tokens.end(), length, std::ssize(bounds));
    bounds.push_back(std::ssize(tokens));
  }
  return Tokens(to(tensor(tokens), uint8), bounds).as_items(delimiters);
}

Tensor planes(const gpt::Batch& batch) { return stack({batch.ids, batch.targets, batch.positions}); }

const Ids item_lengths = {1, 2, 19, 3, 5, 7, 2, 1};  // 48 targets
const gpt::detail::ItemDelimiters as_given = {.end = item_end, .whole = true};

TEST_P(ItemSteps, EachEpochHasEveryItemOnceInAnOrderOfItsOwn) {
  const auto batches = make_loader(repeated_tokens(item_lengths), {6, 8, 1, GetParam()});
  std::set<Ids> passes;
  Tensors all;
  for (int pass = 0; pass < 5; ++pass) {
    const gpt::Batch batch = batches->next();
    all.push_back(planes(batch));
    const Ids ids = batch.ids.to_vector<int64_t>();
    const Ids targets = batch.targets.to_vector<int64_t>();
    const Ids positions = batch.positions.to_vector<int64_t>();
    passes.insert(targets);
    for (size_t i = 0; i < item_lengths.size(); ++i) {
      EXPECT_EQ(std::ranges::count(targets, i + 1), item_lengths[i]);
      EXPECT_NE(std::search_n(targets.begin(), targets.end(), item_lengths[i], i + 1), targets.end());
    }
    for (size_t i = 0; i < ids.size(); ++i) {
      EXPECT_EQ(ids[i], i == 0 ? item_end : targets[i - 1]);
      EXPECT_EQ(positions[i], ids[i] == item_end || i % 8 == 0 ? 0 : positions[i - 1] + 1);
    }
  }
  EXPECT_EQ(passes.size(), 5);
  batches->seek(48 + 16);
  EXPECT_TRUE(same(planes(batches->next()), narrow(cat(all, 1), 1, 8, 6)));
}

TEST_P(ItemSteps, WholeItemsArePaddedAndResumeAtAnyStep) {
  const auto make = [&] { return make_loader(repeated_tokens({1, 2, 8, 3, 5, 7}, as_given), {1, 8, 1, GetParam()}); };
  const auto batches = make();
  for (int step = 0; step < 10; ++step) {
    const auto resumed = make();
    resumed->seek(batches->position());
    const gpt::Batch batch = batches->next();
    EXPECT_TRUE(same(planes(resumed->next()), planes(batch)));
    // The row's last real target ends an item.
    Ids targets = batch.targets.to_vector<int64_t>();
    std::erase(targets, -100);
    EXPECT_EQ(targets.back(), item_end);
  }
}

TEST_P(ItemSteps, ACapturedStepTakesNewItemsEachTime) {
  for (const bool padded : {false, true}) {
    const gpt::Settings settings =
        settings_for({{"dtype", "float64"}, {"batch", "3"}, {"accumulate", padded ? "2" : "1"}});
    Tensors losses;
    for (const Device device : {cpu, GetParam()}) {
      gpt::Gpt model = noisy_model(settings.model, device, float64);
      gpt::Trainer trainer(model, settings,
                           padded ? repeated_tokens(item_lengths, as_given) : repeated_tokens(item_lengths));
      for (int step = 0; step < 4; ++step)
        losses.push_back(to(losses.size() < 4 ? trainer.uncaptured_step() : trainer.step(), cpu));
    }
    EXPECT_TRUE(close(slice(stack(losses), 0, 4), slice(stack(losses), 0, 0, 4), 1e-7)) << padded;
  }
}

TEST_P(ItemSteps, ValidationTakesWholeItemsAndCutsOnlyTheLongOne) {
  gpt::Gpt model = noisy_model(settings_for({{"architecture", "gpt2"}}).model, GetParam(), float64);
  model.eval();
  const Tokens items = repeated_tokens(item_lengths);
  const Evaluator evaluator(items, {.context = 8});
  const auto all = evaluator.measure(model, 0, 1, [&](const gpt::detail::Piece& piece, double loss) {
    EXPECT_EQ(piece.count, std::min<int64_t>(items.targets(piece.part) - piece.from, 8));
    Ids ids(piece.count + 1);
    items.read(piece.part, piece.from, ids);
    const Tensor row = tensor(ids, {1, -1}, {.device = GetParam()});
    EXPECT_NEAR(loss, model.loss(slice(row, 1, 0, -1), slice(row, 1, 1), Reduction::sum).item(), 1e-9);
  });
  EXPECT_EQ(all.tokens, 48);
  EXPECT_NEAR(evaluator.measure(model, 0, 2).loss + evaluator.measure(model, 1, 2).loss, all.loss, 1e-9);
}

TEST(ItemScores, CostNoMoreInALongContext) {
  const Tokens items = repeated_tokens(Ids(250, 3));
  EXPECT_EQ(Evaluator(items, {.context = 131'072}, 100).sequences(), 10);
  // An item that is longer than that still has a sequence of its own.
  EXPECT_EQ(Evaluator(repeated_tokens({3, 500, 3}), {.context = 131'072}, 100).sequences(), 3);
}

TEST_P(ItemSteps, SequencesStartEverywhereInTheirBlocksAndLeaveNone) {
  const Tokens text(to(arange(60), uint8), {0, 3, 15, 20, 28, 30, 39, 41, 60});
  const auto batches = make_loader(text.select({1, 3, 5, 7}), {400, 8, 1, GetParam()});
  const Ids starts = select(batches->next().ids, 1, 0).to_vector<int64_t>();
  EXPECT_EQ(std::set(starts.begin(), starts.end()),
            (std::set<int64_t>{3, 4, 5, 6, 30, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51}));
}

TEST(Split, BlocksAreATenthFromAllThroughTheText) {
  for (const int64_t size : {100, 20'000, 1'115'394, 2'000'000'000}) {
    gpt::detail::Split split = gpt::detail::Split::in_blocks(size);
    split.cuts.push_back(size);
    int64_t validated = 0;
    for (const uint32_t part : split.side(true)) validated += split.cuts[part] - split.cuts[part - 1];
    EXPECT_NEAR(validated, 0.1 * static_cast<double>(size), split.cuts.size());
    EXPECT_LE(split.cuts[0], size < 1000 ? size : size / 5);
  }
}

TEST(Copying, TheLongestSharedPassageIsTheOneThatASearchFinds) {
  for (int trial = 0; trial < 100; ++trial) {
    manual_seed(trial);
    const Tensor tokens = to(randint(0, 2 + trial % 4, {300}), uint8);
    const Ids text = tokens.to_vector<int64_t>();
    const Ids sample = randint(0, 3, {25}).to_vector<int64_t>();
    const Ids bounds = {0, 7, 150, 300};
    int64_t longest = 0;
    for (size_t part = 0; part < 3; ++part) {
      for (auto from = text.begin() + bounds[part], end = text.begin() + bounds[part + 1]; from < end; ++from) {
        for (auto start = sample.begin(); start < sample.end(); ++start) {
          longest = std::max<int64_t>(longest, std::mismatch(from, end, start, sample.end()).first - from);
        }
      }
    }
    ASSERT_EQ(longest_shared(sample, Tokens(tokens, bounds)), longest) << trial;
  }
}

}  // namespace
}  // namespace flashgrad::test
