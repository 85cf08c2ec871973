#include "recurrence.h"

#include "../autograd/fusion.h"
#include "arithmetic.h"
#include "creation.h"
#include "joining.h"
#include "matmul.h"
#include "products.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad::detail {
namespace {

/// [batch, hidden] each. They stay wide from step to step, so that roundings do not add up.
struct CellState {
  Tensor h, c;
};

/// `projected` is the input's share of the gates, with both biases.
CellState lstm_step(const Tensor& projected, const RecurrentWeights& weights, const CellState& state) {
  const Tensor sums = add_linear(projected, to(state.h, projected.dtype()), weights.weight_hh);
  const Tensors gates = chunk(to(sums, state.h.dtype()), 4, 1);
  const Tensor c = sigmoid(gates[1]) * state.c + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(c), c};
}

CellState gru_step(const Tensor& projected, const RecurrentWeights& weights, const CellState& state) {
  const Tensor recurrent = linear(to(state.h, projected.dtype()), weights.weight_hh, weights.bias_hh);
  const Tensors from_x = chunk(to(projected, state.h.dtype()), 3, 1);
  const Tensors from_h = chunk(to(recurrent, state.h.dtype()), 3, 1);
  const Tensor candidate = tanh(from_x[2] + sigmoid(from_x[0] + from_h[0]) * from_h[2]);
  return {candidate + sigmoid(from_x[1] + from_h[1]) * (state.h - candidate), {}};
}

/// Every row takes every step, and keeps its state through those past its end.
Recurrence composed_recurrence(const Tensor& x, const std::vector<RecurrentWeights>& directions, const Tensor& lengths,
                               const Tensor& h, const Tensor& c) {
  const Fusion fusion(fusion::mode().value_or(true));
  const bool is_lstm = c.defined();
  const int64_t steps = x.size(1);
  const Tensor counts =
      lengths.defined() ? reshape(arange(steps, like(lengths)), {steps, 1, 1}) < unsqueeze(lengths, 1) : Tensor();
  const auto without_padding = [&](const Tensor& by_time) {
    return counts.defined() ? where(counts, by_time, 0) : by_time;
  };
  const Tensor input = contiguous(to(without_padding(transpose(x, 0, 1)), autocast_dtype(x)));

  Tensors outputs, last_h, last_c;
  for (int64_t d = 0; d < std::ssize(directions); ++d) {
    const RecurrentWeights& weights = directions[d];
    const Tensor bias = is_lstm && weights.bias_ih.defined() ? weights.bias_ih + weights.bias_hh : weights.bias_ih;
    Tensors sequence = unbind(linear(input, weights.weight_ih, bias));
    CellState state = {select(h, 0, d), is_lstm ? select(c, 0, d) : c};
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t t = d == 0 ? step : steps - 1 - step;
      const CellState next = (is_lstm ? lstm_step : gru_step)(sequence[t], weights, state);
      const auto advanced = [&](const Tensor& after, const Tensor& before) {
        return counts.defined() && after.defined() ? where(select(counts, 0, t), after, before) : after;
      };
      state = {advanced(next.h, state.h), advanced(next.c, state.c)};
      sequence[t] = state.h;
    }
    outputs.push_back(transpose(to(without_padding(stack(sequence)), input.dtype()), 0, 1));
    last_h.push_back(state.h);
    last_c.push_back(state.c);
  }
  return {cat(outputs, 2), stack(last_h), is_lstm ? stack(last_c) : c};
}

}  // namespace

Recurrence recurrence(const char* /*op*/, const Tensor& x, const std::vector<RecurrentWeights>& directions,
                      const Tensor& lengths, const Tensor& h, const Tensor& c) {
  return composed_recurrence(x, directions, lengths, h, c);
}

}  // namespace flashgrad::detail
