// The recurrent layers as functions, so that the op table can time them.
#pragma once

#include "table.h"

namespace flashgrad::test {

/// A layer's parameters are not among a case's inputs, so this runs backward too.
template <class Layer>
Tensor recurrent_pass(int directions, Input x, Input incoming, Input last_steps) {
  static std::map<std::array<int64_t, 3>, Layer> layers;
  const int64_t size = x.size(2), hidden = incoming.size(2) / directions;
  const nn::RecurrentOptions options = {.bidirectional = directions == 2};
  Layer& layer = layers.try_emplace({size, hidden, directions}, size, hidden, options).first->second;
  layer.to(x.device());
  Tensors leaves = layer.parameters();
  leaves.push_back(x);
  const Tensor output = layer(x, {.lengths = last_steps.defined() ? last_steps + 1 : last_steps}).output;
  return grad({output}, leaves, {.grad_outputs = {incoming}}).back();
}

// Each is timed twice: beside PyTorch's fused layer, and beside a Python loop over its cell.
constexpr auto lstm = recurrent_pass<nn::LSTM>, lstm_beside_cells = lstm;
constexpr auto gru = recurrent_pass<nn::GRU>, gru_beside_cells = gru;

}  // namespace flashgrad::test
