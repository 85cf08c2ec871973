#include "../evaluation.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

namespace flashgrad::gpt {
namespace {

/// A CPU is fastest while the activations stay in its cache. A large vocabulary's logits set the limit elsewhere.
int64_t windows_per_pass(const LanguageModel& model) {
  const int64_t tokens = std::min<int64_t>(model.device() == cpu ? 1024 : 32768, (1 << 27) / model.config().vocabulary);
  return std::max<int64_t>(tokens / model.config().context, 1);
}

}  // namespace

Evaluation evaluate(const LanguageModel& model, const Tensor& tokens, const EvaluationOptions& options) {
  if (model.training()) throw Error("evaluate: the model is in training mode; call eval() first");
  const int64_t context = model.config().context;
  const int64_t available = count_windows(tokens.numel(), context);
  if (available == 0) {
    throw Error(fmt::format("the text has {} tokens, and a context of {} needs at least {}", tokens.numel(), context,
                            context + 1));
  }
  const int64_t count = options.max_windows > 0 ? std::min(options.max_windows, available) : available;
  const int64_t first = count * options.part / options.parts;
  const int64_t end = count * (options.part + 1) / options.parts;
  if (first == end) return {};
  const int64_t batch = std::min(windows_per_pass(model), options.batch > 0 ? options.batch : count);

  const NoGrad no_grad;
  const Autocast autocast(options.autocast);
  const Tensor offsets = arange(context + 1, {.device = tokens.device()});
  Tensor total = zeros({}, {.dtype = float64, .device = model.device()});
  for (int64_t next = first; next < end; next += batch) {
    const Tensor window = arange(next, std::min(next + batch, end), 1, {.device = tokens.device()});
    const Tensor starts = (count == available ? window : floor_divide(window * available, count)) * context;
    const Tensor cut = index_select(tokens, 0, flatten(unsqueeze(starts, 1) + offsets));
    const Tensor ids = reshape(to(to(cut, model.device()), int64), {-1, context + 1});
    total = total + to(model.loss(narrow(ids, 1, 0, context), narrow(ids, 1, 1, context), Reduction::sum), float64);
  }
  return {total.item() / static_cast<double>((end - first) * context), end - first};
}

}  // namespace flashgrad::gpt
