// Attention's forward pass on the CPU.
#include <cmath>
#include <utility>

#include "../../check.h"
#include "../parallel.h"
#include "worker.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
class Forward : Worker<T> {
  using L = Lanes<T>;
  using Base = Worker<T>;
  using Base::args, Base::n, Base::scorer, Base::weights, Base::factors, Base::out;

 public:
  explicit Forward(const AttentionArgs& args) : Base(args) {}

  void run(const QueryBlock& block) {
    const int64_t visible = this->begin(block);
    out.clear(block.rows);
    row_max_.fill(-math::infinity<T>());
    row_sum_.fill(0);
    earlier_.clear();

    for (int64_t first = 0; first < visible; first += tile_keys) {
      const int64_t count = std::min(tile_keys, visible - first);
      if (first > 0 && first % keys_per_sum == 0) set_aside(block.rows);
      if (!scorer.set_keys(first, count)) continue;
      this->multiply_keys(weights, this->k, first, count, this->q_transposed, this->scale);
      scorer.score(weights[0], weights[0]);
      update_softmax(block.rows, count, first > 0);
      this->gather(out, block.rows, weights, this->v[first], count, 1);
    }

    if (!earlier_.empty()) take_back(block.rows);

    T* lse = args.lse.template as<T>() + block.offset_in(args.lse);
    for_lanes<T>(block.rows, [&](int64_t row, auto count) {
      const L sum = L::load(&row_sum_[row]), top = L::load(&row_max_[row]), rounded = top + math::log(sum);
      rounded.store(lse + row, count);
      if (args.correction) {
        T* correction = args.correction.template as<T>() + block.offset_in(args.lse);
        select(sum == L(0), sum, math::exp(rounded - top) / sum).store(correction + row, count);
      }
      select(sum == L(0), sum, L(1) / sum).store(&row_sum_[row]);
    });
    for (int64_t row = 0; row < block.rows; ++row) out.scale_row(row, row_sum_[row]);
    out.store(args.out, block.offset_in(args.out), block.rows);
  }

 private:
  /// The online softmax: turns the tile's scores into weights relative to each row's maximum so far, and rescales what
  /// was summed under an older maximum.
  void update_softmax(int64_t rows, int64_t keys, bool has_sums) {
    const bool drops = args.dropout.active();
    const int64_t width = n.width;
    if (drops) scorer.dropout_factors(factors[0]);

    for (int64_t row = 0; row < rows; row += L::count) {
      T* scores = weights[0] + row;
      const T* kept = factors[0] + row;
      const L old_max = L::load(&row_max_[row]);
      L max = old_max;
      for (int64_t key = 0; key < keys; ++key) {
        const L score = L::load(scores + key * width);
        max = select(score > max, score, max);
      }
      const L reference = select(max == L(-math::infinity<double>()), L(0), max);
      const L shrink = weight_of(old_max, reference);
      L sum(0);
      for (int64_t key = 0; key < keys; ++key) {
        const L weight = weight_of(L::load(scores + key * width), reference);
        sum = sum + weight;
        (drops ? weight * L::load(kept + key * width) : weight).store(scores + key * width);
      }
      max.store(&row_max_[row]);
      (sum + L::load(&row_sum_[row]) * shrink).store(&row_sum_[row]);
      for (int i = 0; has_sums && i < std::min<int64_t>(L::count, rows - row); ++i) out.scale_row(row + i, shrink.v[i]);
    }
  }

  /// Moves the sums so far into float64, so that a very long row's last keys still count.
  void set_aside(int64_t rows) {
    if (earlier_.empty()) earlier_max_ = row_max_;
    earlier_.resize(rows * (out.pitch + 1));
    for (int64_t row = 0; row < rows; ++row) {
      const double shrink =
          earlier_max_[row] == row_max_[row] ? 1 : std::exp(double{earlier_max_[row]} - row_max_[row]);
      double* sums = &earlier_[row * (out.pitch + 1)];
      for (int64_t i = 0; i < out.pitch; ++i) sums[i] = sums[i] * shrink + std::exchange(out[row][i], 0);
      sums[out.pitch] = sums[out.pitch] * shrink + std::exchange(row_sum_[row], 0);
    }
    earlier_max_ = row_max_;
  }

  void take_back(int64_t rows) {
    set_aside(rows);
    for (int64_t row = 0; row < rows; ++row) {
      const double* sums = &earlier_[row * (out.pitch + 1)];
      std::copy_n(sums, out.pitch, out[row]);
      row_sum_[row] = static_cast<T>(sums[out.pitch]);
    }
  }

  static constexpr int64_t keys_per_sum = 32 * tile_keys;
  std::array<T, max_tile_queries> row_max_{}, row_sum_{}, earlier_max_{};
  std::vector<double> earlier_;  ///< for each row, its output and then its sum of weights
};

template <class T>
void run_forward(const AttentionArgs& args) {
  const Sizes n(args);
  parallel_for(n.batch * n.heads * n.blocks, n.block_cost(), [&](int64_t begin, int64_t end) {
    Forward<T> pass(args);
    for (int64_t index = begin; index < end; ++index) pass.run(n.block(index));
  });
}

}  // namespace

AttentionKernel CpuBackend::attention_kernel(const AttentionArgs& args) {
  check(args.kernel == AttentionKernel::automatic || args.kernel == AttentionKernel::cpu,
        "attention: the {} kernel needs tensors on cuda, but they are on cpu", name(args.kernel));
  return AttentionKernel::cpu;
}

void CpuBackend::attention(const AttentionArgs& args) {
  if (args.q.shape[2] == 1 && !args.dropout.active()) return attend_with_one_query(args);
  with_compute_type(args.q.dtype, [&]<class T>(T) { run_forward<T>(args); });
}

}  // namespace flashgrad::detail::cpu
