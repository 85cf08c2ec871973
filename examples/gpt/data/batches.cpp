#include "batches.h"

#include <flashgrad/flashgrad.h>

#include <numeric>

#include "../util/strings.h"
#include "hash.h"
#include "tokens.h"

namespace flashgrad::gpt {

Batch Batch::slice(int64_t first, int64_t end) const {
  const auto rows_of = [&](const Tensor& x) { return x.defined() ? flashgrad::slice(x, 0, first, end) : x; };
  return {rows_of(ids), rows_of(targets), rows_of(positions)};
}

namespace detail {
namespace {

class RandomSequences : public DataLoader {
 public:
  RandomSequences(const Tokens& text, const LoaderOptions& options)
      : tokens_(to(text.ids(), options.device)), batch_(options.batch), generator_(options.seed) {
    const int64_t context = options.context;
    const Device device = options.device;
    std::vector<int64_t> firsts;
    std::vector<int64_t> gaps;
    for (int64_t i = 0, skipped = 0; i < text.parts(); ++i) {
      if (text.targets(i) < context) continue;
      firsts.push_back(choices_);
      gaps.push_back(text.begin(i) - choices_ - skipped);
      skipped += gaps.back();
      choices_ += text.targets(i) - context + 1;
    }
    if (tokens_.dim() != 1 || choices_ == 0)
      fail("Trainer: a context of {} needs tokens [{}] or longer, not {}", context, context + 1,
           to_string(tokens_.shape()));
    if (!text.is_unbroken()) {
      firsts_ = tensor(firsts, {-1}, {.device = device});
      gaps_ = tensor(gaps, {-1}, {.device = device});
    }
    const Tensor positions = arange(context, {.device = device});
    offsets_ = unsqueeze(stack({positions, positions + 1}), 1);
  }

  Batch next() override {
    const Fusion off(false);  // so that the presets need no JIT compile
    Tensor starts = randint(0, choices_, {batch_, 1}, {.device = tokens_.device()}, generator_);
    if (gaps_.defined()) starts = starts + sum(where(starts >= firsts_, gaps_, 0), -1, true);
    const Tensor index = starts + offsets_;
    const Tensor both = reshape(to(index_select(tokens_, 0, flatten(index)), int64), index.shape());
    return {.ids = select(both, 0, 0), .targets = select(both, 0, 1)};
  }

  uint64_t position() const override { return generator_.state().draws; }
  void seek(uint64_t position) override { generator_.set_state({generator_.state().seed, position}); }

 private:
  Tensor tokens_;
  int64_t batch_;
  Generator generator_;
  int64_t choices_ = 0;  ///< the number of offsets at which a sequence may start
  // For each part of the text: the index of its first valid offset, and the number of tokens skipped just before it.
  Tensor firsts_;
  Tensor gaps_;
  Tensor offsets_;  ///< [2, 1, context]: from a sequence's start to its inputs and to its targets
};

/// Packs items into sequences, as an endless stream of epochs, each shuffled anew. An item that reaches a sequence's
/// end continues in the next, unless items must stay whole: then the sequence is padded.
class ShuffledItems : public DataLoader {
 public:
  ShuffledItems(Tokens items, const LoaderOptions& options)
      : items_(std::move(items)),
        batch_(options.batch),
        context_(options.context),
        seed_(options.seed),
        device_(options.device),
        order_(items_.parts()) {
    ShuffledItems::seek(0);
  }

  Batch next() override {
    if (!ready_.ids.defined() || taken_ == ready_.rows()) pack();
    taken_ += batch_;
    position_ = row_ends_[taken_ - 1];
    return ready_.slice(taken_ - batch_, taken_);
  }

  uint64_t position() const override { return position_; }

  void seek(uint64_t position) override {
    position_ = position;
    ready_ = {};
    begin_epoch(position / items_.size());
    for (from_ = static_cast<int64_t>(position % items_.size()); from_ >= items_.targets(order_[place_]); ++place_)
      from_ -= items_.targets(order_[place_]);
  }

 private:
  /// A Fisher-Yates shuffle, since std::shuffle differs between standard libraries.
  void begin_epoch(uint64_t epoch) {
    epoch_ = epoch;
    place_ = 0;
    std::iota(order_.begin(), order_.end(), 0);
    const uint64_t key = scrambled(scrambled(seed_) + epoch);
    for (size_t i = order_.size() - 1; i > 0; --i) std::swap(order_[i], order_[scrambled(key + i) % (i + 1)]);
  }

  /// A copy to a GPU synchronises, so the batches of many steps are packed and copied at once.
  void pack() {
    const int64_t steps = device_ == cpu ? 1 : std::clamp<int64_t>((1 << 19) / (batch_ * context_), 1, 64);
    RowWriter rows(steps * batch_, context_);
    row_ends_.clear();
    for (uint64_t packed = position_; !rows.is_full();) {
      const int64_t left = items_.targets(order_[place_]) - from_;
      const int64_t count = std::min(left, items_.stay_whole() ? context_ : rows.space());
      if (count > rows.space()) {
        rows.pad_row(Batch::padding);
      } else {
        rows.add(items_, {order_[place_], from_, count});
        packed += count;
        from_ = count < left ? from_ + count : 0;
        if (from_ == 0 && ++place_ == order_.size()) begin_epoch(epoch_ + 1);
      }
      if (count > 0 && rows.space() == context_) row_ends_.push_back(packed);
    }
    ready_ = rows.finish(device_);
    taken_ = 0;
  }

  Tokens items_;
  int64_t batch_;
  int64_t context_;
  uint64_t seed_;
  Device device_;
  uint64_t position_ = 0;  ///< the targets handed out

  // The packing cursor.
  uint64_t epoch_ = 0;
  std::vector<uint32_t> order_;
  size_t place_ = 0;
  int64_t from_ = 0;

  Batch ready_;
  std::vector<uint64_t> row_ends_;  ///< the position after each of its rows
  int64_t taken_ = 0;               ///< of those rows
};

}  // namespace

std::unique_ptr<DataLoader> make_loader(const Tokens& tokens, const LoaderOptions& options) {
  if (tokens.are_items()) return std::make_unique<ShuffledItems>(tokens, options);
  return std::make_unique<RandomSequences>(tokens, options);
}

}  // namespace detail
}  // namespace flashgrad::gpt
