#include "recurrence.h"

#include "../autograd/fusion.h"
#include "arithmetic.h"
#include "creation.h"
#include "indexing.h"
#include "joining.h"
#include "matmul.h"
#include "matmul_support.h"
#include "reduction.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad::detail {
namespace {

/// [batch, hidden] each. They stay in at least float32 from step to step, so that rounding errors do not add up.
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

/// In plain ops: for a GPU, for one or two steps, and for higher orders. Every row runs every step, and a mask keeps
/// its state unchanged past its length.
Recurrence composed_recurrence(const Tensor& x, const std::vector<RecurrentWeights>& directions, const Tensor& lengths,
                               const Tensor& h, const Tensor& c) {
  const Fusion fusion(fusion::mode().value_or(true));
  const bool is_lstm = c.defined();
  const int64_t steps = x.size(1);
  const Tensor is_token =
      lengths.defined() ? reshape(arange(steps, like(lengths)), {steps, 1, 1}) < unsqueeze(lengths, 1) : Tensor();
  const auto without_padding = [&](const Tensor& by_time) {
    return is_token.defined() ? where(is_token, by_time, 0) : by_time;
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
        return is_token.defined() && after.defined() ? where(select(is_token, 0, t), after, before) : after;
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

/// The tokens that are not padding.
struct TokenLayout {
  Tensor starts;  ///< as RecurrenceArgs has them
  Tensor places;  ///< of each token among all the steps; undefined if there is no padding
};

TokenLayout tokens_within(const Tensor& lengths, int64_t batch, int64_t steps) {
  std::vector<int64_t> starts = {0}, places;
  for (const int64_t length : lengths.defined() ? lengths.to_vector<int64_t>() : std::vector(batch, steps)) {
    for (int64_t t = 0; t < length; ++t) places.push_back((std::ssize(starts) - 1) * steps + t);
    starts.push_back(std::ssize(places));
  }
  return {tensor(starts), std::ssize(places) < batch * steps ? tensor(places) : Tensor()};
}

// The node's inputs are x, h, c and then the four weights of each direction. It saves those, the lengths, the tokens'
// inputs, and three tensors for each direction.
constexpr int first_weight = 3;

/// The kernel has no gradient of its gradient, so that comes from the composed form.
Tensors differentiable_gradients(const Backward& pass, const Tensors& incoming, int input_count) {
  const auto joined = [](const Tensors& parts) {
    Tensors flat;
    for (const Tensor& part : parts) {
      if (part.defined()) flat.push_back(flatten(part));
    }
    return cat(flat);
  };
  Tensors inputs;
  std::vector<bool> needed;
  for (int i = 0; i < input_count; ++i) {
    inputs.push_back(pass.saved(i));
    needed.push_back(pass.needs(i));
  }
  return composed_gradients({{joined(incoming)}, {}, needed, true}, inputs, [&](const Tensors& in) {
    std::vector<RecurrentWeights> directions;
    for (int i = first_weight; i < input_count; i += 4) directions.push_back({in[i], in[i + 1], in[i + 2], in[i + 3]});
    const auto [output, h, c] = composed_recurrence(in[0], directions, pass.saved(input_count), in[1], in[2]);
    return joined({output, h, c});
  });
}

Tensors recurrence_gradients(const Backward& pass, int direction_count) {
  const int input_count = first_weight + 4 * direction_count;
  const Tensor &x = pass.saved(0), &h = pass.saved(1), &lengths = pass.saved(input_count);
  const Tensor& token_inputs = pass.saved(input_count + 1);
  const bool is_lstm = pass.saved(2).defined();
  const auto given = [&](int output, const Shape& shape) {
    return pass.grad(output).defined() ? pass.grad(output) : zeros(shape, like(x));
  };
  const Tensors incoming = {given(0, {x.size(0), x.size(1), direction_count * h.size(2)}), given(1, h.shape()),
                            is_lstm ? given(2, h.shape()) : Tensor()};
  if (grad_enabled()) return differentiable_gradients(pass, incoming, input_count);

  const TokenLayout tokens = tokens_within(lengths, x.size(0), x.size(1));
  const Tensor dout = dense(incoming[0]);
  Tensors gradients = {{}, copy_of(incoming[1]), copy_of(incoming[2])};
  RecurrenceArgs args = {{}, view_of(tokens.starts), view_of(dout), view_of(gradients[1]), view_of(gradients[2])};
  const auto kept = [&](int d, int index) { return pass.saved(input_count + 2 + 3 * d + index); };
  Tensors dgates, dstate_share;
  for (int d = 0; d < direction_count; ++d) {
    // The kernel has read a token's gates when it writes their gradient.
    dgates.push_back(pass.retains_graph() ? allocate_like(kept(d, 0)) : kept(d, 0));
    mark_changed(dgates[d]);
    dstate_share.push_back(is_lstm ? dgates[d] : allocate_like(dgates[d]));
    args.directions.push_back({view_of(pass.saved(first_weight + 4 * d + 1)),
                               {},
                               view_of(kept(d, 0)),
                               view_of(kept(d, 1)),
                               view_of(kept(d, 2)),
                               view_of(dgates[d]),
                               view_of(dstate_share[d])});
  }
  backend(x.device()).recurrence(args);

  const Tensor dtokens = pass.needs(0) ? allocate_like(token_inputs) : Tensor();
  for (int d = 0; d < direction_count; ++d) {
    const int at = first_weight + 4 * d;
    if (pass.needs(0)) matmul_into(dtokens, dgates[d], pass.saved(at), d);
    const Tensor dbias = pass.needs(at + 2) || (is_lstm && pass.needs(at + 3)) ? sum(dgates[d], 0) : Tensor();
    gradients.insert(gradients.end(),
                     {pass.needs(at) ? matmul(transpose(dgates[d]), token_inputs) : Tensor(),
                      pass.needs(at + 1) ? matmul(transpose(dstate_share[d]), kept(d, 1)) : Tensor(), dbias,
                      !is_lstm && pass.needs(at + 3) ? sum(dstate_share[d], 0) : copy_of(dbias)});
  }
  if (pass.needs(0) && tokens.places.defined()) {
    gradients[0] = zeros_like(x);
    backend(x.device())
        .scatter_add_rows({"", view_as(gradients[0], rows_of(x)), view_of(tokens.places), view_of(dtokens)});
  } else if (pass.needs(0)) {
    gradients[0] = reshape(dtokens, x.shape());
  }
  return gradients;
}

/// Runs the CPU kernel, in at least float32. Only the CPU has one, since there the lengths can be read without a wait.
/// It skips the padding, packs the weights once for all steps, and does only the hidden state's matmul step by step.
Recurrence native_recurrence(const char* op, const Tensor& x, const std::vector<RecurrentWeights>& directions,
                             const Tensor& lengths, const Tensor& h, const Tensor& c) {
  const DType output_dtype = autocast_dtype(x);
  const Autocast full_precision(float32);
  const auto widened = [&](const Tensor& values) {
    return values.defined() ? contiguous(to(values, h.dtype())) : values;
  };
  Tensors inputs = {widened(x), h, c};
  for (const RecurrentWeights& w : directions) {
    inputs.insert(inputs.end(), {widened(w.weight_ih), widened(w.weight_hh), widened(w.bias_ih), widened(w.bias_hh)});
  }
  const int direction_count = static_cast<int>(directions.size());
  const bool keeps = needs_grad(inputs);
  const Tensors results = {allocate({x.size(0), x.size(1), direction_count * h.size(2)}, h.dtype(), x.device()),
                           copy_of(h), copy_of(c)};
  Tensors saved = inputs;
  {
    const NoGrad no_grad;
    const TokenLayout tokens = tokens_within(lengths, x.size(0), x.size(1));
    const Tensor steps = flatten(inputs[0], 0, 1);
    const Tensor token_inputs = tokens.places.defined() ? embedding(tokens.places, steps) : steps;
    saved.insert(saved.end(), {lengths, token_inputs});
    RecurrenceArgs args = {{}, view_of(tokens.starts), view_of(results[0]), view_of(results[1]), view_of(results[2])};
    const auto allocate_saved = [&] { return keeps ? empty({token_inputs.size(0), h.size(2)}, like(h)) : Tensor(); };
    for (size_t at = first_weight; at < inputs.size(); at += 4) {
      const Tensor gates = linear(token_inputs, inputs[at], inputs[at + 2]), h_before = allocate_saved(),
                   kept = allocate_saved();
      saved.insert(saved.end(), {gates, h_before, kept});
      args.directions.push_back(
          {view_of(inputs[at + 1]), view_of(inputs[at + 3]), view_of(gates), view_of(h_before), view_of(kept)});
    }
    backend(x.device()).recurrence(args);
  }
  const auto backward = [=](const Backward& pass) { return recurrence_gradients(pass, direction_count); };
  const Tensors recorded = record_outputs(results, {op, inputs, saved, backward, true});
  return {to(recorded[0], output_dtype), recorded[1], recorded[2]};
}

}  // namespace

Recurrence recurrence(const char* op, const Tensor& x, const std::vector<RecurrentWeights>& directions,
                      const Tensor& lengths, const Tensor& h, const Tensor& c) {
  constexpr int64_t fewest_steps = 3;  // with fewer, packing the weights does not pay off
  const bool has_kernel = x.device() == Device::cpu && x.size(0) > 0 && x.size(1) >= fewest_steps;
  return has_kernel ? native_recurrence(op, x, directions, lengths, h, c)
                    : composed_recurrence(x, directions, lengths, h, c);
}

}  // namespace flashgrad::detail
