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

/// The items in groups within which lengths differ by less than half, so that padding at most doubles the work.
std::map<uint64_t, std::vector<Stretch>> group_by_length(const std::vector<int64_t>& positions) {
  std::map<uint64_t, std::vector<Stretch>> groups;
  for (int64_t end = std::ssize(positions); end > 0; end -= positions[end - 1] + 1) {
    const int64_t length = positions[end - 1] + 1;
    if (length < 1 || length > end) throw Error("packed_loss: positions must count from 0 in each row and each item");
    groups[std::bit_ceil(static_cast<uint64_t>(length))].push_back({end - length, length});
  }
  return groups;
}

}  // namespace

Tensor LanguageModel::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                                  Reduction reduction) const {
  const TensorOptions on_device{.device = ids.device()};
  Tensors losses;
  std::vector<int64_t> places(ids.numel());  // of each token among the losses
  int64_t place = 0;
  for (const auto& [bound, items] : group_by_length(positions.to_vector<int64_t>())) {
    const int64_t time = std::ranges::max(items, {}, &Stretch::length).length;
    std::vector<int64_t> sources;
    for (const auto [start, length] : items) {
      for (int64_t i = 0; i < time; ++i, ++place) {
        sources.push_back(start + std::min(i, length - 1));
        if (i < length) places[start + i] = place;
      }
    }
    const Tensor index = tensor(sources, {-1}, on_device);
    const auto rows = [&](const Tensor& x) { return reshape(index_select(flatten(x), 0, index), {-1, time}); };
    losses.push_back(flatten(loss(rows(ids), rows(targets), Reduction::none)));
  }
  const Tensor each = reshape(index_select(cat(losses), 0, tensor(places, {-1}, on_device)), ids.shape());
  return reduction == Reduction::none ? each : reduction == Reduction::sum ? sum(each) : mean(each);
}

}  // namespace flashgrad::gpt
