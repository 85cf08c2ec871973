#include "evaluator.h"
#include <flashgrad/flashgrad.h>
#include <fmt/format.h>
#include <numeric>
#include "../evaluation.h"

namespace flashgrad::gpt::detail {

WindowShare::WindowShare(const LanguageModel& model, int64_t available, const EvaluationOptions& options)
    : count(options.max_windows > 0 ? std::min(options.max_windows, available) : available),
      first(count * options.part / options.parts),
      end(count * (options.part + 1) / options.parts) {
  // A CPU is fastest while the activations stay in its cache. A large vocabulary's logits set the limit elsewhere.
  const int64_t tokens = std::min<int64_t>(model.device() == cpu ? 1024 : 32768, (1 << 27) / model.config().vocabulary);
  batch = std::min(std::max<int64_t>(tokens / (options.context > 0 ? options.context : model.config().context), 1),
                   options.batch > 0 ? options.batch : count);
}

int64_t most_validation_windows(const Settings& settings) {
  return settings.eval_windows > 0 ? settings.eval_windows : std::max<int64_t>((1 << 19) / settings.model.context, 1);
}

Validation::Validation(Passages passages, int64_t context, Device device, int64_t packed_length)
    : passages_(std::move(passages)),
      context_(context),
      packed_length_(packed_length > 0 ? std::min(packed_length, context) : context) {
  if (passages_.is_unbroken() && passages_.size() > context) {
    full_windows_ = to(passages_.tokens(), device);
    return;
  }
  int64_t longest = packed_length_;
  for (int64_t i = 0; i < passages_.count(); ++i) longest = std::max(longest, passages_.targets(i));
  context_ = std::min(context_, longest);
  for (Place place; place.passage < passages_.count();) {
    const Place start = place;
    if (!take_window(place).empty()) starts_.push_back(start);
  }
}

int64_t Validation::windows() const {
  return full_windows_.defined() ? count_windows(passages_.size(), context_) : std::ssize(starts_);
}

int64_t Validation::windows_for(const Settings& settings) const {
  return std::min(windows(), most_validation_windows(settings));
}

std::vector<Piece> Validation::take_window(Place& place) const {
  std::vector<Piece> pieces;
  for (int64_t room = packed_length_; place.passage < passages_.count() && (pieces.empty() || passages_.are_items());) {
    const int64_t left = passages_.targets(place.passage) - place.from;
    const int64_t count = std::min(left, context_);
    if (count > room && !pieces.empty()) break;
    if (count > 0) pieces.push_back({place.passage, place.from, count});
    room -= count;
    place = count < left ? Place{place.passage, place.from + count} : Place{place.passage + 1, 0};
  }
  return pieces;
}

double Validation::bytes_per_token(const Tokenizer& tokenizer, int64_t max_windows) const {
  const int64_t count = max_windows > 0 ? std::min(max_windows, windows()) : windows();
  int64_t tokens = 0;
  int64_t bytes = 0;
  std::vector<int64_t> ids;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t window = i * windows() / count;
    Place place = full_windows_.defined() ? Place{0, window * context_} : starts_[window];
    for (const Piece& piece : take_window(place)) {
      ids.resize(piece.count);
      passages_.read(piece.passage, piece.from + 1, ids);
      tokens += piece.count;
      for (const int64_t id : ids)
        bytes += passages_.are_items() && tokenizer.is_end(id) ? 1 : std::ssize(tokenizer.token(id));
    }
  }
  return static_cast<double>(std::max<int64_t>(bytes, 1)) / static_cast<double>(tokens);
}

Validation::Sum Validation::measure(const LanguageModel& model, EvaluationOptions options,
                                    const PieceVisitor& visit) const {
  options.context = context_;
  if (full_windows_.defined()) {
    const Evaluation result = evaluate(model, full_windows_, options);
    return {result.loss * static_cast<double>(result.windows * context_), result.windows * context_};
  }
  const WindowShare share(model, windows(), options);
  const bool packs = passages_.are_items() && model.packs_items();
  const NoGrad no_grad;
  const Autocast autocast(options.autocast);
  Sum sum;
  for (int64_t next = share.first; next < share.end; next += share.batch) {
    RowWriter rows(std::min(share.batch, share.end - next), context_);
    std::vector<std::pair<Piece, int64_t>> placed;
    int64_t time = 1;  // that the fullest row takes
    for (int64_t window = next; !rows.is_full(); ++window, rows.pad_row()) {
      Place place = starts_[window * windows() / share.count];
      for (const Piece& piece : take_window(place)) placed.emplace_back(piece, rows.add(passages_, piece));
      time = std::max(time, placed.back().second % context_ + placed.back().first.count);
    }
    const Tensors r = unbind(narrow(rows.finish(model.device()), 2, 0, time), 0);
    const Reduction each = Reduction::none;
    const Fusion fusion;
    const std::vector<double> losses = (!passages_.are_items() ? model.loss(r[0], r[1], each)
                                        : packs                ? model.packed_loss(r[0], r[1], r[2], each)
                                                : model.LanguageModel::packed_loss(r[0], r[1], r[2], each))
                                           .to_vector<double>();
    for (const auto& [piece, start] : placed) {
      const auto first = losses.begin() + start / context_ * time + start % context_;
      const double loss = std::accumulate(first, first + piece.count, 0.0);
      if (visit) visit(piece, loss);
      sum = {sum.loss + loss, sum.tokens + piece.count};
    }
  }
  return sum;
}

}  // namespace flashgrad::gpt::detail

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
