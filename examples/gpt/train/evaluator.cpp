#include "evaluator.h"

#include <flashgrad/flashgrad.h>

#include <numeric>

#include "../util/strings.h"

namespace flashgrad::gpt {
namespace detail {

Evaluator::Evaluator(Tokens tokens, const EvaluationOptions& options, int64_t packed_length)
    : tokens_(std::move(tokens)),
      options_(options),
      packed_length_(packed_length > 0 ? std::min(packed_length, options.context) : options.context) {
  if (has_full_sequences()) return;
  int64_t longest = packed_length_;
  for (int64_t i = 0; i < tokens_.parts(); ++i) longest = std::max(longest, tokens_.targets(i));
  options_.context = std::min(options_.context, longest);
  for (Piece place; place.part < tokens_.parts();) {
    const Piece start = place;
    if (!take_sequence(place).empty()) starts_.push_back(start);
  }
}

int64_t Evaluator::all_sequences() const {
  return has_full_sequences() ? count_windows(tokens_.size(), options_.context) : std::ssize(starts_);
}

std::vector<Piece> Evaluator::take_sequence(Piece& place) const {
  std::vector<Piece> pieces;
  for (int64_t space = packed_length_; place.part < tokens_.parts() && (pieces.empty() || tokens_.are_items());) {
    const int64_t left = tokens_.targets(place.part) - place.from;
    const int64_t count = std::min(left, options_.context);
    if (count > space && !pieces.empty()) break;
    if (count > 0) pieces.push_back({place.part, place.from, count});
    space -= count;
    place = count < left ? Piece{place.part, place.from + count} : Piece{place.part + 1, 0};
  }
  return pieces;
}

std::vector<Piece> Evaluator::pieces_of(int64_t index) const {
  const int64_t sequence = index * all_sequences() / sequences();
  Piece place = has_full_sequences() ? Piece{0, sequence * options_.context} : starts_[sequence];
  return take_sequence(place);
}

double Evaluator::bytes_per_token(const Tokenizer& tokenizer) const {
  int64_t tokens = 0;
  int64_t bytes = 0;
  std::vector<int64_t> ids;
  for (int64_t i = 0; i < sequences(); ++i) {
    for (const Piece& piece : pieces_of(i)) {
      ids.resize(piece.count);
      tokens_.read(piece.part, piece.from + 1, ids);
      tokens += tokens_.learned(piece);
      for (int64_t token = piece.from; const int64_t id : ids) {
        if (!tokens_.is_learned(piece.part, ++token)) continue;
        bytes += tokens_.are_items() && tokenizer.is_end(id) ? 1 : std::ssize(tokenizer.token(id));
      }
    }
  }
  return static_cast<double>(std::max<int64_t>(bytes, 1)) / static_cast<double>(tokens);
}

// A CPU is fastest while the activations fit in its cache. A large vocabulary's logits also limit the batch.
int64_t Evaluator::batch_for(const LanguageModel& model) const {
  const int64_t tokens = std::min<int64_t>(model.device() == cpu ? 1024 : 32768, (1 << 27) / model.config().vocabulary);
  return std::clamp<int64_t>(tokens / options_.context, 1, options_.batch > 0 ? options_.batch : INT64_MAX);
}

Evaluator::Sum Evaluator::measure(const LanguageModel& model, int64_t part, int64_t parts,
                                  const PieceVisitor& visit) const {
  const int64_t context = options_.context;
  const int64_t batch = batch_for(model);
  // A copy to or from a GPU synchronises, so many batches are copied at once.
  const int64_t rows_in_a_copy = batch * std::max<int64_t>((1 << 19) / (batch * context), 1);
  const int64_t end = sequences() * (part + 1) / parts;
  const NoGrad no_grad;
  const Autocast autocast(options_.autocast);
  Sum sum;
  for (int64_t first = sequences() * part / parts; first < end; first += rows_in_a_copy) {
    RowWriter writer(std::min(rows_in_a_copy, end - first), context);
    std::vector<std::pair<Piece, int64_t>> placed;
    std::vector<int64_t> lengths;
    for (int64_t sequence = first; !writer.is_full(); ++sequence, writer.pad_row(0)) {
      for (const Piece& piece : pieces_of(sequence)) placed.emplace_back(piece, writer.add(tokens_, piece));
      lengths.push_back(placed.back().second % context + placed.back().first.count);
    }

    const Batch rows = writer.finish(model.device());
    Tensors batch_losses;
    for (int64_t row = 0; row < rows.rows(); row += batch) {
      const int64_t count = std::min(batch, rows.rows() - row);
      const int64_t time = std::ranges::max(std::span(lengths).subspan(row, count));
      const auto cut = [&](const Tensor& x) { return narrow(narrow(x, 0, row, count), 1, 0, time); };
      const Batch some = {cut(rows.ids), cut(rows.targets), tokens_.are_items() ? cut(rows.positions) : Tensor()};
      const Tensor losses = [&] {
        const Fusion fusion;
        return reshape(model.batch_loss(some, Reduction::none), {count, time});
      }();
      batch_losses.push_back(time == context ? losses : pad(losses, {0, context - time}));
    }

    const std::vector<double> losses = cat(batch_losses).to_vector<double>();
    for (const auto& [piece, start] : placed) {
      const double loss = std::accumulate(losses.begin() + start, losses.begin() + start + piece.count, 0.0);
      if (visit) visit(piece, loss);
      sum = {sum.loss + loss, sum.tokens + tokens_.learned(piece)};
    }
  }
  return sum;
}

}  // namespace detail

Evaluation evaluate(const LanguageModel& model, const Tensor& tokens, EvaluationOptions options) {
  if (model.training()) throw Error("evaluate: the model is in training mode; call eval() first");
  if (options.context <= 0) options.context = model.config().context;
  if (count_windows(tokens.numel(), options.context) == 0)
    fail("the text has {} tokens, and a context of {} needs at least {}", tokens.numel(), options.context,
         options.context + 1);
  if (tokens.dim() != 1 || is_floating(tokens.dtype()))
    fail("evaluate: tokens must be integers [count], not {} {}", name(tokens.dtype()), to_string(tokens.shape()));
  const bool is_narrow = tokens.dtype() == uint8 || tokens.dtype() == uint16;
  const detail::Tokens text(contiguous(to(to(tokens, cpu), is_narrow ? tokens.dtype() : int32)));
  const auto [loss, count] = detail::Evaluator(text, options).measure(model, options.part, options.parts);
  return {count > 0 ? loss / static_cast<double>(count) : 0, count / options.context};
}

}  // namespace flashgrad::gpt
