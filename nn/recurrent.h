// LSTM and GRU, with PyTorch's parameter names and results, so its weights load. The batch comes first by default. With
// 16-bit inputs or Autocast the results have 16 bits, and the states stay float32 from step to step. On a GPU, each
// time step is a matmul and fused gates, so use a CapturedStep for speed.
#pragma once

#include "module.h"

namespace flashgrad::nn {

struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  /// Unlike PyTorch's default. If it is false, the input and the output are [time, batch, size].
  bool batch_first = true;
  double dropout = 0;  ///< between the layers, in training mode
  bool bidirectional = false;
};

/// States are [layers * directions, batch, hidden_size], and zeros if they are left out.
struct LSTMInputs {
  /// Integers [batch], from 1 to the number of steps, in any order. The results are those of PyTorch's packed
  /// sequences: the padding may hold anything, and its output is zero. A bad length throws at once if the lengths are
  /// on the CPU, and otherwise at the next synchronisation. In a CapturedStep, keep them on the GPU.
  Tensor lengths;
  Tensor h, c;
};
struct GRUInputs {
  Tensor lengths;
  Tensor h;
};

struct LSTMResult {
  Tensor output;  ///< the last layer's h at every step: [batch, time, directions * hidden_size]
  Tensor h, c;    ///< after each row's last step, which in the reverse direction is its first
};
struct GRUResult {
  Tensor output;
  Tensor h;
};

/// What LSTM and GRU share.
class RNNBase : public Module {
 protected:
  RNNBase(bool is_lstm, int64_t input_size, int64_t hidden_size, const RecurrentOptions& options);
  LSTMResult run(const Tensor& x, const LSTMInputs& inputs) const;

 private:
  struct Weights {
    Tensor &weight_ih, &weight_hh, &bias_ih, &bias_hh;
  };

  bool is_lstm_;
  RecurrentOptions options_;
  std::vector<Weights> weights_;  ///< in the order of the states
};

/// Its weights hold the input, forget, cell and output gates, in that order.
class LSTM : public RNNBase {
 public:
  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : RNNBase(true, input_size, hidden_size, options) {}
  /// On [batch, time, input_size].
  LSTMResult operator()(const Tensor& x, const LSTMInputs& inputs = {}) const { return run(x, inputs); }
};

/// Its weights hold the reset, update and new gates, in that order.
class GRU : public RNNBase {
 public:
  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {})
      : RNNBase(false, input_size, hidden_size, options) {}
  /// On [batch, time, input_size].
  GRUResult operator()(const Tensor& x, const GRUInputs& inputs = {}) const;
};

}  // namespace flashgrad::nn
