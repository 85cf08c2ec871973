#include "../language_model.h"

#include <flashgrad/flashgrad.h>

#include <bit>

#include "../util/strings.h"

namespace flashgrad::gpt {
namespace {

struct AddedLoss {
  std::string name;
  Tensor loss;
  double weight = 1;
};

/// Where `add_loss` writes. It is per thread, so that any code can add a loss, and is set only during
/// `training_losses`, so that a block that is recomputed in backward does not add its loss twice.
thread_local std::vector<AddedLoss>* added_losses = nullptr;

struct ItemSpan {
  int64_t start;
  int64_t length;
};

/// Buckets the items by length, in powers of two, so that padding at most doubles the work. Tokens after an item's last
/// real target are dropped, so that a row's padding costs nothing and affects no batch statistics.
std::map<uint64_t, std::vector<ItemSpan>> group_by_length(const std::vector<int64_t>& positions,
                                                          const std::vector<int64_t>& targets) {
  std::map<uint64_t, std::vector<ItemSpan>> groups;
  for (int64_t end = std::ssize(positions); end > 0; end -= positions[end - 1] + 1) {
    int64_t length = positions[end - 1] + 1;
    if (length < 1 || length > end) throw Error("packed_loss: positions must count from 0 in each row and each item");
    const int64_t start = end - length;
    while (length > 0 && targets[start + length - 1] == Batch::padding) --length;
    if (length > 0) groups[std::bit_ceil(static_cast<uint64_t>(length))].push_back({start, length});
  }
  // Even a batch that is all padding must give a loss with a graph for backward.
  if (groups.empty()) groups[1].push_back({0, 1});
  return groups;
}

}  // namespace

void add_loss(const std::string& name, const Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !is_floating(loss.dtype()))
    fail("add_loss: \"{}\" must be a floating-point scalar, not {}", name,
         loss.defined() ? flashgrad::name(loss.dtype()) + (" " + to_string(loss.shape())) : "nothing");
  if (added_losses != nullptr) added_losses->push_back({name, loss});
}

LanguageModel::LanguageModel(const ModelConfig& config) : config_(config) { config.check(); }

Device LanguageModel::device() const {
  const Tensors all = parameters();
  return all.empty() ? cpu : all.front().device();
}

Tensor LanguageModel::checked_logits(const Tensor& ids) const {
  Tensor result = logits(ids);
  const Shape expected = {ids.size(0), ids.size(1), config_.vocabulary};
  if (result.defined() && result.shape() == expected && is_floating(result.dtype())) return result;
  fail("--architecture {} must give floating-point logits [batch, time, vocabulary], here {}, not {}",
       config_.architecture_name(), to_string(expected),
       result.defined() ? name(result.dtype()) + (" " + to_string(result.shape())) : "nothing");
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

Tensor LanguageModel::batch_loss(const Batch& batch, Reduction reduction) const {
  if (!batch.positions.defined()) return loss(batch.ids, batch.targets, reduction);
  return packs_items() ? packed_loss(batch.ids, batch.targets, batch.positions, reduction)
                       : unpacked_loss(batch, reduction);
}

TrainingLosses LanguageModel::training_losses(const Batch& batch) const {
  std::vector<AddedLoss> added;
  const detail::AtScopeEnd stop([outer = std::exchange(added_losses, &added)] { added_losses = outer; });
  TrainingLosses losses{batch_loss(batch)};
  for (const auto& [name, loss, weight] : added) {
    Tensor term = flashgrad::to(reshape(loss, {}), losses.main.dtype());
    if (weight != 1) term = term * weight;
    Tensor& total = losses.auxiliary[name];
    total = total.defined() ? total + term : term;
  }
  return losses;
}

Tensor LanguageModel::packed_loss(const Tensor& ids, const Tensor& targets, const Tensor& positions,
                                  Reduction reduction) const {
  return LanguageModel::unpacked_loss({ids, targets, positions}, reduction);
}

Tensor LanguageModel::unpacked_loss(const Batch& batch, Reduction reduction) const {
  if (reduction == Reduction::batchmean) throw Error("packed_loss: only kl_div has the reduction batchmean");
  const Tensor is_padding = batch.targets == Batch::padding;
  const auto row_losses = [&](const Batch& rows) {
    // A custom `loss` need not handle ignored targets.
    const Tensor targets = masked_fill(rows.targets, rows.targets == Batch::padding, 0);
    return reshape(loss(rows.ids, targets, Reduction::none), rows.ids.shape());
  };
  Tensor each = masked_fill(on_separate_items(batch, row_losses), is_padding, 0);
  if (reduction == Reduction::none) return each;
  if (reduction == Reduction::sum) return sum(each);
  return sum(each) / std::max<int64_t>(batch.ids.numel() - sum(is_padding).item<int64_t>(), 1);
}

Tensor LanguageModel::on_separate_items(const Batch& batch, const std::function<Tensor(const Batch&)>& function) const {
  const TensorOptions on_device{.device = batch.ids.device()};
  const std::vector<int64_t> targets = batch.targets.to_vector<int64_t>();
  auto groups = group_by_length(batch.positions.to_vector<int64_t>(), targets);
  int64_t real_tokens = 0;
  for (const auto& [bound, items] : groups) {
    for (const ItemSpan& item : items) real_tokens += item.length;
  }
  Tensors results;
  std::vector<int64_t> places(targets.size());  // each token's index in the results
  int64_t place = 0;
  for (auto& [bound, items] : groups) {
    int64_t time = std::ranges::max(items, {}, &ItemSpan::length).length;
    // Pad to the bucket's length, so that an item's loss does not depend on the others even if the model reads it.
    if (!training()) time = std::max(time, std::min(static_cast<int64_t>(bound), config().context));
    // Batch statistics, as in BatchNorm, need at least two tokens.
    if (training() && time == 1 && items.size() == 1) items.push_back({items[0].start, 0});
    std::vector<int64_t> sources;
    int64_t tokens = 0;
    for (const auto [start, length] : items) {
      tokens += length;
      for (int64_t i = 0; i < time; ++i, ++place) {
        sources.push_back(start + i % std::max<int64_t>(length, 1));
        if (i < length) places[start + i] = place;
      }
    }
    const Tensor index = tensor(sources, {-1}, on_device);
    const auto rows = [&](const Tensor& x) { return reshape(index_select(flatten(x), 0, index), {-1, time}); };
    const size_t added_before = added_losses != nullptr ? added_losses->size() : 0;
    results.push_back(flatten(function({rows(batch.ids), rows(batch.targets)}), 0, 1));
    // Each group's auxiliary losses count by its share of the tokens, as its main loss does.
    for (size_t i = added_before; added_losses != nullptr && i < added_losses->size(); ++i)
      (*added_losses)[i].weight *= static_cast<double>(tokens) / static_cast<double>(real_tokens);
  }
  return unflatten(index_select(cat(results), 0, tensor(places, {-1}, on_device)), 0, batch.ids.shape());
}

}  // namespace flashgrad::gpt
