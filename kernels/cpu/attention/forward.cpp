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
      const L sum = L::load(&row_sum_[row]);
      (L::load(&row_max_[row]) + math::log(sum)).store(lse + row, count);
      select(sum == L(0), sum, L(1) / sum).store(&row_sum_[row]);
    });
    for (int64_t row = 0; row < block.rows; ++row) out.scale_row(row, row_sum_[row]);
    out.store(args.out, block.offset_in(args.out), block.rows);
  }

 private:
  /// Turns the tile's scores into weights relative to each row's maximum so far, and shrinks what was summed under an
  /// older maximum to match.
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

/// One query, as in cached decoding: it would fill one lane of a tile, and could not repay a copy of the keys.
template <class T>
class Decoder {
  using L = Lanes<T>;

 public:
  explicit Decoder(const AttentionArgs& args) : args_(args), n_(args) {}

  void run(const QueryBlock& block) {
    const int64_t head = block.batch * n_.heads + block.head;
    q_.load(args_.q, block.offset_in(args_.q), 1);
    q_.scale_row(0, static_cast<T>(args_.scale));
    const T max = find_scores(block, n_.kv_offset(args_.k, head));

    T* weights = scores_[0];
    const L reference = L::broadcast(max == -math::infinity<T>() ? T(0) : max);
    for (int64_t key = 0; key < n_.keys; key += L::count) {
      weight_of(L::load(weights + key), reference).store(weights + key);
    }
    const T sum = sum_of<T>(n_.keys, [&](auto at) { return at(weights); });

    T* out = out_[0];
    const int64_t values = n_.kv_offset(args_.v, head);
    totals_.assign(n_.value_size, 0);
    for (int64_t first = 0; first < n_.keys; first += tile_keys) {
      out_.clear(1);
      for (int64_t key = first; key < std::min(first + tile_keys, n_.keys); ++key) {
        if (weights[key] == 0) continue;
        const T* value = row_of(args_.v, values, key);
        const L weight = L::broadcast(weights[key]);
        for_lanes<T>(n_.value_size, [&](int64_t at, auto count) {
          (L::load(out + at) + weight * L::load(value + at, count)).store(out + at);
        });
      }
      for (int64_t i = 0; i < n_.value_size; ++i) totals_[i] += out[i];
    }
    std::copy(totals_.begin(), totals_.end(), out);
    out_.scale_row(0, sum == 0 ? T(0) : 1 / sum);
    out_.store(args_.out, block.offset_in(args_.out), 1);
    args_.lse.as<T>()[head] = max + std::log(sum);
  }

 private:
  const T* row_of(const View& view, int64_t start, int64_t key) const {
    const int64_t offset = start + key * view.strides[2];
    return view.dtype == bfloat16 ? read_row(view, offset, 1, view.shape[3], spare_[0]) : view.as<T>() + offset;
  }

  /// Returns the largest.
  T find_scores(const QueryBlock& block, int64_t keys) {
    T* scores = scores_[0];
    const T* query = q_[0];
    std::fill_n(scores, scores_.pitch, -math::infinity<T>());
    scorer_.set_queries(block);
    for (int64_t first = 0; first < n_.keys; first += tile_keys) {
      const int64_t count = std::min(tile_keys, n_.keys - first);
      if (!scorer_.set_keys(first, count)) continue;
      for (int64_t key = first; key < first + count; ++key) {
        const T* row = row_of(args_.k, keys, key);
        L sum(0);
        for_lanes<T>(n_.size, [&](int64_t at, auto n) { sum = sum + L::load(query + at) * L::load(row + at, n); });
        scores[key] = sum.sum();
      }
      scorer_.score(scores + first, scores + first);
    }
    return *std::max_element(scores, scores + n_.keys);
  }

  const AttentionArgs& args_;
  const Sizes n_;
  Scorer<T> scorer_{args_, 1};
  Tile<T> q_{1, n_.size}, scores_{1, n_.keys}, out_{1, n_.value_size}, spare_{1, std::max(n_.size, n_.value_size)};
  std::vector<double> totals_;
};

template <class Pass>
void run_forward(const AttentionArgs& args) {
  const Sizes n(args);
  parallel_for(n.batch * n.heads * n.blocks, n.block_cost(), [&](int64_t begin, int64_t end) {
    Pass pass(args);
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
  const bool decodes = args.q.shape[2] == 1 && !args.dropout.active();
  with_real_type(args.q.dtype,
                 [&]<class T>(T) { decodes ? run_forward<Decoder<T>>(args) : run_forward<Forward<T>>(args); });
}

}  // namespace flashgrad::detail::cpu
