#include "../language_model.h"
#include <flashgrad/flashgrad.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>
#include <bit>

namespace flashgrad::gpt {

LanguageModel::LanguageModel(const ModelConfig& config) : config_(config) { config.check(); }

Device LanguageModel::device() const {
  const Tensors all = parameters();
  return all.empty() ? cpu : all.front().device();
}

Tensor LanguageModel::checked_logits(const Tensor& ids) const {
  Tensor result = logits(ids);
  const Shape expected = {ids.size(0), ids.size(1), config_.vocabulary};
  if (result.defined() && result.shape() == expected && is_floating(result.dtype())) return result;
  throw Error(fmt::format("--architecture {} must give floating logits [batch, time, vocabulary], here {}, not {}",
                          config_.architecture_name(), to_string(expected),
                          result.defined() ? name(result.dtype()) + (" " + to_string(result.shape())) : "nothing"));
}

Tensor LanguageModel::loss(const Tensor& ids, const Tensor& targets, Reduction reduction) const {
  return cross_entropy(checked_logits(ids), targets, {.reduction = reduction});
}

Tensor LanguageModel::next_logits(const Tensor& ids, KvCache* /*cache*/) const {
  return select(checked_logits(ids), 1, -1);
}

Role LanguageModel::role(const Tensor& parameter) const {
  if (parameter.dim() != 2) return {Role::other};
  const bool by_token = parameter.size(0) == config_.vocabulary || parameter.size(1) == config_.vocabulary;
  return {by_token ? Role::embedding : Role::matrix};
}

int64_t detail::count_weights(const LanguageModel& model) {
  StateDict weights = model.weights();
  for (const auto& [name, buffer] : model.named_buffers()) weights.erase(name);
  int64_t count = 0;
  for (const auto& [name, weight] : weights) count += weight.numel();
  return count;
}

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
