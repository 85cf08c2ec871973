#include "recurrent.h"

#include <cmath>

#include "../ops/arithmetic.h"
#include "../ops/joining.h"
#include "../ops/matmul_support.h"
#include "../ops/random.h"
#include "../ops/recurrence.h"
#include "../ops/support.h"
#include "../ops/views.h"
#include "init.h"

namespace flashgrad::nn {

using namespace detail;

namespace {

const char* recurrent_name(bool is_lstm) { return is_lstm ? "LSTM" : "GRU"; }

/// The lengths as int64 on x's device.
Tensor checked_lengths(bool is_lstm, const Tensor& lengths, const Tensor& x) {
  if (!lengths.defined()) return {};
  const char* op = recurrent_name(is_lstm);
  check(lengths.dtype() != boolean && !is_floating(lengths.dtype()) && lengths.shape() == Shape{x.size(0)},
        "{}: the lengths must be integers [{}], not {} {}; a state is given by name, as in {{.h = h}}", op, x.size(0),
        lengths.dtype(), lengths.shape());
  const int64_t steps = x.size(1);
  if (lengths.device() == Device::cpu) {
    for (const int64_t length : lengths.to_vector<int64_t>()) {
      check(length >= 1 && length <= steps, "{}: a length must be from 1 to the {} steps, not {}", op, steps, length);
    }
    return to(to(lengths, int64), x.device());
  }
  check_same_device(op, {x, lengths});
  // Reading the lengths here would synchronise. A gather flags a bad one instead, and the next synchronisation throws.
  const Tensor last = to(lengths, int64) - 1, allowed = arange(1, steps + 1, 1, like(last));
  Tensor checked = allocate_like(last);
  backend(x.device())
      .gather({is_lstm ? "LSTM, at a length minus 1" : "GRU, at a length minus 1", view_of(allowed), view_of(last),
               view_of(checked)});
  return checked;
}

/// A state for each layer, in at least float32.
Tensors initial_states(const char* op, const char* name, const Tensor& given, const Tensor& x, const Shape& shape,
                       int64_t layers) {
  const DType dtype = autocast_dtype(x);
  if (!given.defined()) return chunk(zeros(shape, {wide(dtype), x.device()}), layers);
  check(given.shape() == shape, "{}: {} must be {}, which is [layers * directions, batch, hidden_size], not {}", op,
        name, shape, given.shape());
  check(autocast_dtype(given) == dtype, "{}: {} is {}, but the input is {}", op, name, given.dtype(), x.dtype());
  check_same_device(op, {x, given});
  return chunk(to(given, wide(dtype)), layers);
}

}  // namespace

RNNBase::RNNBase(bool is_lstm, int64_t input_size, int64_t hidden_size, const RecurrentOptions& options)
    : is_lstm_(is_lstm), options_(options) {
  const char* op = recurrent_name(is_lstm);
  check(input_size > 0 && hidden_size > 0 && options.num_layers > 0,
        "{}: the sizes and num_layers must be positive, not {}, {} and {}", op, input_size, hidden_size,
        options.num_layers);
  check_dropout_rate(op, options.dropout);
  const int64_t rows = (is_lstm ? 4 : 3) * hidden_size, directions = options.bidirectional ? 2 : 1;
  const double bound = 1 / std::sqrt(static_cast<double>(hidden_size));
  for (int64_t i = 0; i < options.num_layers * directions; ++i) {
    const auto declare = [&](const char* name, const Shape& shape, bool wanted) -> Tensor& {
      return parameter(message("{}_l{}{}", name, i / directions, i % directions == 1 ? "_reverse" : ""),
                       wanted ? init::uniform_(empty(shape), -bound, bound) : Tensor());
    };
    weights_.push_back({declare("weight_ih", {rows, i < directions ? input_size : directions * hidden_size}, true),
                        declare("weight_hh", {rows, hidden_size}, true), declare("bias_ih", {rows}, options.bias),
                        declare("bias_hh", {rows}, options.bias)});
  }
}

LSTMResult RNNBase::run(const Tensor& x, const LSTMInputs& inputs) const {
  const char* op = recurrent_name(is_lstm_);
  const OpScope scope(op);
  const double rate = training() ? options_.dropout : 0;
  const Weights& first = weights_.front();
  check_floating(op, x);
  check(x.dim() == 3 && x.size(options_.batch_first ? 1 : 0) > 0 && x.size(2) == first.weight_ih.size(1),
        "{}: the input must be [{}, {}] with at least one step, not {}", op,
        options_.batch_first ? "batch, time" : "time, batch", first.weight_ih.size(1), x.shape());
  const DType dtype = linear_dtype(op, x, first.weight_ih, first.bias_ih);

  Tensor sequence = options_.batch_first ? x : transpose(x, 0, 1);
  const int64_t layers = options_.num_layers, directions = options_.bidirectional ? 2 : 1;
  const Tensor lengths = checked_lengths(is_lstm_, inputs.lengths, sequence);
  const Shape shape = {layers * directions, sequence.size(0), first.weight_hh.size(1)};
  Tensors h = initial_states(op, "h", inputs.h, x, shape, layers);
  Tensors c = is_lstm_ ? initial_states(op, "c", inputs.c, x, shape, layers) : Tensors(layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::vector<RecurrentWeights> weights;
    for (const Weights& w : std::span(weights_).subspan(layer * directions, directions)) {
      weights.push_back({w.weight_ih, w.weight_hh, w.bias_ih, w.bias_hh});
    }
    const Recurrence result =
        recurrence(op, layer > 0 ? dropout(sequence, rate) : sequence, weights, lengths, h[layer], c[layer]);
    sequence = result.output;
    h[layer] = result.h;
    c[layer] = result.c;
  }
  const auto joined = [&](const Tensors& states) { return flashgrad::to(cat(states), dtype); };
  return {options_.batch_first ? sequence : contiguous(transpose(sequence, 0, 1)), joined(h),
          is_lstm_ ? joined(c) : Tensor()};
}

GRUResult GRU::operator()(const Tensor& x, const GRUInputs& inputs) const {
  const LSTMResult result = run(x, {.lengths = inputs.lengths, .h = inputs.h});
  return {result.output, result.h};
}

}  // namespace flashgrad::nn
