#include "../language_model.h"

#include <flashgrad/ops/views.h>
#include <fmt/format.h>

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

}  // namespace flashgrad::gpt
