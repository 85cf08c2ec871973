// Packed items for a model that knows nothing of them.
#include <flashgrad/flashgrad.h>

#include <bit>

#include "../language_model.h"

namespace flashgrad::gpt {
namespace {

struct Stretch {
  int64_t start;
  int64_t length;
};

constexpr int64_t ignored_target = CrossEntropyOptions{}.ignore_index;

/// The items in groups within which lengths differ by less than half, so that padding at most doubles the work. Tokens
/// after an item's last real target are left out, so that a row's padding costs nothing and reaches no statistics.
std::map<uint64_t, std::vector<Stretch>> group_by_length(const std::vector<int64_t>& positions,
                                                         const std::vector<int64_t>& targets) {
  std::map<uint64_t, std::vector<Stretch>> groups;
  for (int64_t end = std::ssize(positions); end > 0; end -= positions[end - 1] + 1) {
    int64_t length = positions[end - 1] + 1;
    if (length < 1 || length > end) throw Error("packed_loss: positions must count from 0 in each row and each item");
    const int64_t start = end - length;
    while (length > 0 && targets[start + length - 1] == ignored_target) --length;
    if (length > 0) groups[std::bit_ceil(static_cast<uint64_t>(length))].push_back({start, length});
  }
  // Even a batch of nothing but padding must give a loss that backward can start from.
  if (groups.empty()) groups[1].push_back({0, 1});
  return groups;
}

}  // namespace

Tensor LanguageModel::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                                  Reduction reduction) const {
  const TensorOptions on_device{.device = ids.device()};
  const std::vector<int64_t> all_targets = targets.to_vector<int64_t>();
  Tensors losses;
  std::vector<int64_t> places(ids.numel());  // of each token among the losses
  int64_t place = 0;
  for (auto& [bound, items] : group_by_length(positions.to_vector<int64_t>(), all_targets)) {
    int64_t time = std::ranges::max(items, {}, &Stretch::length).length;
    // An item's score must not depend on the others, even if the model looks at the length of its rows.
    if (!training()) time = std::max(time, std::min(static_cast<int64_t>(bound), config().context));
    // Statistics over a batch need two tokens.
    if (training() && time == 1 && items.size() == 1) items.push_back({items[0].start, 0});
    std::vector<int64_t> sources;
    for (const auto [start, length] : items) {
      for (int64_t i = 0; i < time; ++i, ++place) {
        sources.push_back(start + i % std::max<int64_t>(length, 1));
        if (i < length) places[start + i] = place;
      }
    }
    const Tensor index = tensor(sources, {-1}, on_device);
    const auto rows = [&](const Tensor& x) { return reshape(index_select(flatten(x), 0, index), {-1, time}); };
    losses.push_back(flatten(loss(rows(ids), rows(targets), Reduction::none)));
  }
  const Tensor placed = reshape(index_select(cat(losses), 0, tensor(places, {-1}, on_device)), ids.shape());
  const int64_t real = ids.numel() - std::ranges::count(all_targets, ignored_target);
  Tensor each = real == ids.numel() ? placed : masked_fill(placed, targets == ignored_target, 0);
  if (reduction == Reduction::none) return each;
  return reduction == Reduction::sum ? sum(each) : sum(each) / real;
}

}  // namespace flashgrad::gpt
