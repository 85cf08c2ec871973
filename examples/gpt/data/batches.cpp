#include "batches.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include <numeric>

#include "hash.h"

namespace flashgrad::gpt::detail {
namespace {

class RandomWindows : public Batches {
 public:
  RandomWindows(const Passages& passages, const Settings& settings, uint64_t seed, Device device)
      : tokens_(to(passages.tokens(), device)), batch_(settings.batch), generator_(seed) {
    const int64_t context = settings.model.context;
    std::vector<int64_t> firsts;
    std::vector<int64_t> gaps;
    for (int64_t i = 0, skipped = 0; i < passages.count(); ++i) {
      if (passages.targets(i) < context) continue;
      firsts.push_back(choices_);
      gaps.push_back(passages.begin(i) - choices_ - skipped);
      skipped += gaps.back();
      choices_ += passages.targets(i) - context + 1;
    }
    if (tokens_.dim() != 1 || choices_ == 0) {
      throw Error(fmt::format("Trainer: a context of {} needs tokens [{}] or longer, not {}", context, context + 1,
                              to_string(tokens_.shape())));
    }
    if (!passages.is_unbroken()) {
      firsts_ = tensor(firsts, {-1}, {.device = device});
      gaps_ = tensor(gaps, {-1}, {.device = device});
    }
    const Tensor positions = arange(context, {.device = device});
    offsets_ = unsqueeze(stack({positions, positions + 1}), 1);
  }

  Tensor next() override {
    const Fusion off(false);  // so that the presets start with no compiler
    Tensor starts = randint(0, choices_, {batch_, 1}, {.device = tokens_.device()}, generator_);
    if (gaps_.defined()) starts = starts + sum(where(starts >= firsts_, gaps_, 0), -1, true);
    const Tensor index = starts + offsets_;
    return reshape(to(index_select(tokens_, 0, flatten(index)), int64), index.shape());
  }

  uint64_t position() const override { return generator_.state().draws; }
  void seek(uint64_t position) override { generator_.set_state({generator_.state().seed, position}); }

 private:
  Tensor tokens_;
  int64_t batch_;
  Generator generator_;
  int64_t choices_ = 0;  ///< the places where a window may start
  // For each block, its first such choice, and the tokens that are skipped just before it.
  Tensor firsts_;
  Tensor gaps_;
  Tensor offsets_;  ///< [2, 1, context]: from a window's start to its inputs and to its targets
};

/// The passes over the items, each in an order of its own, are one endless stream of targets.
class ShuffledItems : public Batches {
 public:
  ShuffledItems(Passages items, const Settings& settings, uint64_t seed, Device device)
      : items_(std::move(items)),
        batch_(settings.batch),
        context_(settings.model.context),
        seed_(seed),
        device_(device),
        order_(items_.count()) {
    ShuffledItems::seek(0);
  }

  Tensor next() override {
    if (!ready_.defined() || taken_ == ready_.size(1)) pack();
    position_ = row_ends_[taken_ + batch_ - 1];
    return narrow(ready_, 1, std::exchange(taken_, taken_ + batch_), batch_);
  }

  uint64_t position() const override { return position_; }

  void seek(uint64_t position) override {
    position_ = position;
    ready_ = {};
    begin_pass(position / items_.size());
    for (from_ = static_cast<int64_t>(position % items_.size()); from_ >= items_.targets(order_[place_]); ++place_) {
      from_ -= items_.targets(order_[place_]);
    }
  }

 private:
  /// Fisher and Yates's shuffle, since the standard does not fix its own.
  void begin_pass(uint64_t pass) {
    pass_ = pass;
    place_ = 0;
    std::iota(order_.begin(), order_.end(), 0);
    const uint64_t key = scrambled(scrambled(seed_) + pass);
    for (size_t i = order_.size() - 1; i > 0; --i) std::swap(order_[i], order_[scrambled(key + i) % (i + 1)]);
  }

  /// A copy to a GPU waits for it, so one copy serves many steps.
  void pack() {
    const int64_t steps = device_ == cpu ? 1 : std::clamp<int64_t>((1 << 19) / (batch_ * context_), 1, 64);
    RowWriter rows(steps * batch_, context_);
    row_ends_.clear();
    for (uint64_t packed = position_; !rows.is_full();) {
      const int64_t left = items_.targets(order_[place_]) - from_;
      const int64_t count = std::min(left, items_.stay_whole() ? context_ : rows.room());
      if (count > rows.room()) {
        rows.pad_row(CrossEntropyOptions().ignore_index);
      } else {
        rows.add(items_, {order_[place_], from_, count});
        packed += count;
        from_ = count < left ? from_ + count : 0;
        if (from_ == 0 && ++place_ == order_.size()) begin_pass(pass_ + 1);
      }
      if (count > 0 && rows.room() == context_) row_ends_.push_back(packed);
    }
    ready_ = rows.finish(device_);
    taken_ = 0;
  }

  Passages items_;
  int64_t batch_;
  int64_t context_;
  uint64_t seed_;
  Device device_;
  uint64_t position_ = 0;  ///< the targets handed out

  // Where packing stands.
  uint64_t pass_ = 0;
  std::vector<uint32_t> order_;
  size_t place_ = 0;
  int64_t from_ = 0;

  Tensor ready_;
  std::vector<uint64_t> row_ends_;  ///< the position after each of its rows
  int64_t taken_ = 0;               ///< of those rows
};

}  // namespace

std::unique_ptr<Batches> make_batches(const Passages& passages, const Settings& settings, uint64_t seed,
                                      Device device) {
  if (passages.are_items()) return std::make_unique<ShuffledItems>(passages, settings, seed, device);
  return std::make_unique<RandomWindows>(passages, settings, seed, device);
}

}  // namespace flashgrad::gpt::detail
