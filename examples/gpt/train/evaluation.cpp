#include "../evaluation.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

#include "validation.h"

namespace flashgrad::gpt {

Evaluation evaluate(const LanguageModel& model, const Tensor& tokens, const EvaluationOptions& options) {
  if (model.training()) throw Error("evaluate: the model is in training mode; call eval() first");
  const int64_t context = options.context > 0 ? options.context : model.config().context;
  const int64_t available = count_windows(tokens.numel(), context);
  if (available == 0) {
    throw Error(fmt::format("the text has {} tokens, and a context of {} needs at least {}", tokens.numel(), context,
                            context + 1));
  }
  const auto [count, first, end, batch] = detail::WindowShare(model, available, options);
  if (first == end) return {};

  const NoGrad no_grad;
  const Autocast autocast(options.autocast);
  const Tensor offsets = arange(context + 1, {.device = tokens.device()});
  Tensor total = zeros({}, {.dtype = float64, .device = model.device()});
  for (int64_t next = first; next < end; next += batch) {
    const Tensor window = arange(next, std::min(next + batch, end), 1, {.device = tokens.device()});
    const Tensor starts = (count == available ? window : floor_divide(window * available, count)) * context;
    const Tensor cut = index_select(tokens, 0, flatten(unsqueeze(starts, 1) + offsets));
    const Tensor ids = reshape(to(to(cut, model.device()), int64), {-1, context + 1});
    Tensor loss;
    {
      const Fusion fusion;
      loss = model.loss(narrow(ids, 1, 0, context), narrow(ids, 1, 1, context), Reduction::sum);
    }
    total = total + to(loss, float64);
  }
  return {total.item() / static_cast<double>((end - first) * context), end - first};
}

}  // namespace flashgrad::gpt
