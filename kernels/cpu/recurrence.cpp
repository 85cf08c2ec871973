// The steps of an LSTM or a GRU. Sequences do not depend on each other, so each thread takes some of them in one
// direction from end to end, and need not wait for another at a step. Only the CPU has this kernel: it can read the
// lengths, and so skips the padding.
#include <numeric>

#include "../backend/backend.h"
#include "attention/tile.h"
#include "parallel.h"

namespace flashgrad::detail::cpu {
namespace {

/// The weight, which is the right operand of every step's matmul. A BLAS would pack it again at each step, so it is
/// packed once here, into panels that are as wide as the block of sums that TileMatmul keeps in registers.
template <class T>
class Panels {
 public:
  static constexpr int64_t width = (math::register_bytes == 64 ? 4 : 2) * Lanes<T>::count;

  Panels(const View& weight, bool transposed)
      : weight_(weight.as<T>()),
        transposed_(transposed),
        depth_(weight.shape[transposed ? 1 : 0]),
        columns_(weight.shape[transposed ? 0 : 1]),
        memory_(Device::cpu, count() * depth_ * width * sizeof(T)) {}

  int64_t count() const { return ceil_div(columns_, width); }

  void pack(int64_t panel) const {
    const int64_t first = panel * width, used = std::min(width, columns_ - first), pitch = pitch_of(used);
    T* to = memory_.data<T>() + first * depth_;
    if (used < pitch) std::fill_n(to, depth_ * pitch, T(0));
    if (transposed_) return transpose(to, pitch, weight_ + first * depth_, depth_, used, depth_);
    for (int64_t row = 0; row < depth_; ++row) std::copy_n(weight_ + row * columns_ + first, used, to + row * pitch);
  }

  /// out = a weight, for the first `rows` rows. `scratch` has as many rows of a panel for each of the threads.
  void multiply(const Tile<T>& out, const Tile<T>& a, int64_t rows, const Tile<T>& scratch, int threads) const {
    parallel_parts(threads, [&](int part) {
      T* sums = scratch[part * rows];
      for (int64_t panel = count() * part / threads; panel < count() * (part + 1) / threads; ++panel) {
        const int64_t first = panel * width, pitch = pitch_of(std::min(width, columns_ - first));
        TileMatmul<T>{sums, a[0], a.pitch, 1, memory_.data<T>() + first * depth_, rows, depth_, pitch, false, 1, false}
            .run();
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t at = 0; at < pitch; at += Lanes<T>::count) {
            Lanes<T>::load(sums + row * pitch + at).store(out[row] + first + at);
          }
        }
      }
    });
  }

 private:
  static int64_t pitch_of(int64_t used) { return ceil_div<int64_t>(used, Lanes<T>::count) * Lanes<T>::count; }

  const T* weight_;
  bool transposed_;
  int64_t depth_, columns_;
  Buffer memory_;
};

/// A group of sequences in one direction. They come longest first, so that those with a step left are the first rows.
template <class T>
class SequenceGroup {
 public:
  SequenceGroup(const RecurrenceArgs& args, int64_t direction, const Panels<T>& weight, std::vector<int64_t> members,
                int threads)
      : args_(args),
        own_(args.directions[direction]),
        weight_(weight),
        members_(std::move(members)),
        direction_(direction),
        hidden_(args.h.shape[2]),
        rows_(std::ssize(members_)),
        threads_(threads),
        state_(rows_, hidden_),
        shares_(rows_, own_.gates.shape[1]),
        scratch_(threads * rows_, Panels<T>::width) {}

  void forward() const {
    for (int64_t row = 0; row < rows_; ++row) std::copy_n(state_of(args_.h, row), hidden_, state_[row]);
    for (int64_t step = 0; step < length(0); ++step) {
      const int64_t rows = rows_at(step);
      weight_.multiply(shares_, state_, rows, scratch_, threads_);
      for (int64_t row = 0; row < rows; ++row) args_.c ? lstm_forward(row, step) : gru_forward(row, step);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      std::copy_n(state_[row], hidden_, state_of(args_.h, row));
      for (int64_t t = length(row); t < args_.output.shape[1]; ++t) std::fill_n(output_at(row, t), hidden_, T(0));
    }
  }

  /// h's gradient is what the arguments hold for it, plus what has come through the matmul in `state_`.
  void backward() const {
    state_.clear(rows_);
    for (int64_t step = length(0) - 1; step >= 0; --step) {
      const int64_t rows = rows_at(step);
      for (int64_t row = 0; row < rows; ++row) args_.c ? lstm_backward(row, step) : gru_backward(row, step);
      weight_.multiply(state_, shares_, rows, scratch_, threads_);
    }
    for (int64_t row = 0; row < rows_; ++row) add_to(state_of(args_.h, row), state_[row], hidden_);
  }

 private:
  using L = Lanes<T>;

  /// Where one row's step has its values. Those that were left out are null.
  struct Token {
    T *gates, *h_before, *kept, *dgates, *dstate_share, *output;
  };

  int64_t start(int64_t row) const { return args_.starts.as<int64_t>()[members_[row]]; }
  int64_t length(int64_t row) const { return args_.starts.as<int64_t>()[members_[row] + 1] - start(row); }
  int64_t rows_at(int64_t step) const {
    int64_t rows = rows_;
    while (length(rows - 1) <= step) --rows;
    return rows;
  }
  T* state_of(const View& states, int64_t row) const {
    return states.as<T>() + (direction_ * states.shape[1] + members_[row]) * hidden_;
  }
  T* output_at(int64_t row, int64_t t) const {
    const Shape& shape = args_.output.shape;
    return args_.output.as<T>() + (members_[row] * shape[1] + t) * shape[2] + direction_ * hidden_;
  }
  Token token_at(int64_t row, int64_t step) const {
    const int64_t t = direction_ == 0 ? step : length(row) - 1 - step, token = start(row) + t;
    const auto in = [&](const View& view) { return view ? view.as<T>() + token * view.shape[1] : nullptr; };
    return {in(own_.gates),  in(own_.h_before),     in(own_.kept),
            in(own_.dgates), in(own_.dstate_share), output_at(row, t)};
  }

  void lstm_forward(int64_t row, int64_t step) const {
    const Token token = token_at(row, step);
    const int64_t hidden = hidden_;
    const T *shares = shares_[row], *bias = own_.bias.template as<T>();
    T *h = state_[row], *c = state_of(args_.c, row);
    for (int64_t gate = 0; gate < 4; ++gate) {
      for_lanes<T>(hidden, [&](int64_t unit, auto n) {
        const int64_t at = gate * hidden + unit;
        const L sum = L::load(token.gates + at, n) + L::load(shares + at, n) + (bias ? L::load(bias + at, n) : L(0));
        (gate == 2 ? tanh(sum) : sigmoid(sum)).store(token.gates + at, n);
      });
    }
    for_lanes<T>(hidden, [&](int64_t at, auto n) {
      const auto gate = [&](int64_t index) { return L::load(token.gates + index * hidden + at, n); };
      const L c_before = L::load(c + at, n), c_after = gate(1) * c_before + gate(0) * gate(2);
      const L h_after = gate(3) * tanh(c_after);
      if (token.kept) {
        L::load(h + at, n).store(token.h_before + at, n);
        c_before.store(token.kept + at, n);
      }
      c_after.store(c + at, n);
      h_after.store(h + at, n);
      h_after.store(token.output + at, n);
    });
  }

  void lstm_backward(int64_t row, int64_t step) const {
    const Token token = token_at(row, step);
    const int64_t hidden = hidden_;
    const T* through_matmul = state_[row];
    T *shares = shares_[row], *dh = state_of(args_.h, row), *dc = state_of(args_.c, row);
    for_lanes<T>(hidden, [&](int64_t at, auto n) {
      const auto gate = [&](int64_t index) { return L::load(token.gates + index * hidden + at, n); };
      const L input = gate(0), forget = gate(1), cell = gate(2), output = gate(3), one(1);
      const L c_before = L::load(token.kept + at, n), squashed = tanh(forget * c_before + input * cell);
      const L by_h = L::load(dh + at, n) + L::load(through_matmul + at, n) + L::load(token.output + at, n);
      const L by_c = L::load(dc + at, n) + by_h * output * (one - squashed * squashed);
      const auto write = [&](int64_t index, L gradient) {
        gradient.store(shares + index * hidden + at, n);
        gradient.store(token.dgates + index * hidden + at, n);
      };
      write(0, by_c * cell * input * (one - input));
      write(1, by_c * c_before * forget * (one - forget));
      write(2, by_c * input * (one - cell * cell));
      write(3, by_h * squashed * output * (one - output));
      L(0).store(dh + at, n);
      (by_c * forget).store(dc + at, n);
    });
  }

  void gru_forward(int64_t row, int64_t step) const {
    const Token token = token_at(row, step);
    const int64_t hidden = hidden_;
    const T *shares = shares_[row], *bias = own_.bias.template as<T>();
    T* h = state_[row];
    const auto share = [&](int64_t at, auto n) {
      return L::load(shares + at, n) + (bias ? L::load(bias + at, n) : L(0));
    };
    for_lanes<T>(2 * hidden, [&](int64_t at, auto n) {
      sigmoid(L::load(token.gates + at, n) + share(at, n)).store(token.gates + at, n);
    });
    for_lanes<T>(hidden, [&](int64_t at, auto n) {
      const auto gate = [&](int64_t index) { return L::load(token.gates + index * hidden + at, n); };
      const L h_before = L::load(h + at, n), from_h = share(2 * hidden + at, n);
      const L candidate = tanh(gate(2) + gate(0) * from_h), h_after = candidate + gate(1) * (h_before - candidate);
      if (token.kept) {
        candidate.store(token.gates + 2 * hidden + at, n);
        h_before.store(token.h_before + at, n);
        from_h.store(token.kept + at, n);
      }
      h_after.store(h + at, n);
      h_after.store(token.output + at, n);
    });
  }

  void gru_backward(int64_t row, int64_t step) const {
    const Token token = token_at(row, step);
    const int64_t hidden = hidden_;
    const T* through_matmul = state_[row];
    T *shares = shares_[row], *dh = state_of(args_.h, row);
    for_lanes<T>(hidden, [&](int64_t at, auto n) {
      const auto gate = [&](int64_t index) { return L::load(token.gates + index * hidden + at, n); };
      const L reset = gate(0), update = gate(1), candidate = gate(2), one(1);
      const L by_h = L::load(dh + at, n) + L::load(through_matmul + at, n) + L::load(token.output + at, n);
      const L by_new = by_h * (one - update) * (one - candidate * candidate);
      const L by_reset = by_new * L::load(token.kept + at, n) * reset * (one - reset);
      const L by_update = by_h * (L::load(token.h_before + at, n) - candidate) * update * (one - update);
      const auto write = [&](int64_t index, L by_input_share, L by_state_share) {
        by_input_share.store(token.dgates + index * hidden + at, n);
        by_state_share.store(token.dstate_share + index * hidden + at, n);
        by_state_share.store(shares + index * hidden + at, n);
      };
      write(0, by_reset, by_reset);
      write(1, by_update, by_update);
      write(2, by_new, by_new * reset);
      (by_h * update).store(dh + at, n);
    });
  }

  const RecurrenceArgs& args_;
  const RecurrenceArgs::Direction& own_;
  const Panels<T>& weight_;
  std::vector<int64_t> members_;  ///< each row's place in the batch
  int64_t direction_, hidden_, rows_;
  int threads_;                       ///< for each matmul
  Tile<T> state_, shares_, scratch_;  ///< h and its term in the gates, or their gradients
};

template <class T>
void run_recurrence(const RecurrenceArgs& args) {
  const bool is_backward = static_cast<bool>(args.directions[0].dgates);
  const int64_t directions = std::ssize(args.directions), batch = args.h.shape[1], hidden = args.h.shape[2];
  const int64_t weight_size = args.directions[0].weight.numel();
  std::vector<Panels<T>> weights;
  for (const RecurrenceArgs::Direction& direction : args.directions)
    weights.emplace_back(direction.weight, !is_backward);
  const int64_t panels = weights[0].count();
  parallel_for(directions * panels, weight_size / panels, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) weights[i / panels].pack(i % panels);
  });

  // With few sequences and a large weight, reading the weight dominates, so the threads divide its panels instead.
  const bool by_panels = weight_size >= 1 << 17 && directions * batch < 4 * int64_t{num_threads()};
  const int threads =
      by_panels ? 1 : part_count(directions * batch, args.directions[0].gates.numel() / batch * (1 + hidden / 16));
  const int matmul_threads = by_panels ? part_count(panels, weight_size / panels / 8) : 1;

  // Sequences are assigned by length, so that the groups have about equal work. Each group is small enough for its
  // states to stay in the cache.
  const int64_t* starts = args.starts.as<int64_t>();
  std::vector<int64_t> order(batch);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t row) { return starts[row + 1] - starts[row]; });
  constexpr int64_t most_rows = 96;
  const int64_t at_once = threads / std::gcd<int64_t>(threads, directions);
  const int64_t groups = std::min(batch, at_once * ceil_div(batch, at_once * most_rows)), tasks = directions * groups;
  parallel_parts(threads, [&](int part) {
    for (int64_t task = tasks * part / threads; task < tasks * (part + 1) / threads; ++task) {
      std::vector<int64_t> members;
      for (int64_t i = task % groups; i < batch; i += groups) members.push_back(order[i]);
      const SequenceGroup<T> sequences(args, task / groups, weights[task / groups], std::move(members), matmul_threads);
      is_backward ? sequences.backward() : sequences.forward();
    }
  });
}

}  // namespace

bool CpuBackend::recurrence(const RecurrenceArgs& args) {
  with_compute_type(args.h.dtype, [&]<class T>(T) { run_recurrence<T>(args); });
  return true;
}

}  // namespace flashgrad::detail::cpu
