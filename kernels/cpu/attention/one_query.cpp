// One query, as in cached decoding: it would fill one lane of a tile, and could not repay a copy of the keys. Heads
// that share their keys go together, so those are read once. Threads take stretches of the keys if heads are few, and
// their softmaxes are joined in a fixed order.
#include <cmath>
#include <utility>

#include "../parallel.h"
#include "worker.h"

namespace flashgrad::detail::cpu {
namespace {

/// The softmax of some keys: sums of weighted values, then the highest score, then the sum of weights.
struct Partials {
  Partials(const Sizes& n, int64_t stretches)
      : count(stretches), pitch(n.value_size + 2), values(n.batch * n.heads * count * pitch) {}
  double* of(int64_t head, int64_t stretch) { return &values[(head * count + stretch) * pitch]; }

  int64_t count, pitch;
  std::vector<double> values;
};

/// S is the stored type.
template <class S>
class OneQuery {
  using T = Wide<S>;
  using L = Lanes<T>;

 public:
  explicit OneQuery(const AttentionArgs& args) : args_(args), n_(args) {}

  /// For the heads that share one head of keys, from `first_head` on.
  void run(int64_t first_head, int64_t begin, int64_t end, Partials& partials, int64_t stretch) {
    for (int64_t member = 0; member < n_.group(); ++member)
      partials.of(first_head + member, stretch)[n_.value_size] = -HUGE_VAL;
    // A few tiles of keys and values stay in the cache while each head takes them.
    for (int64_t first = begin; first < end; first += keys_at_once) {
      for (int64_t head = first_head; head < first_head + n_.group(); ++head) {
        add_keys(head, first, std::min(keys_at_once, end - first), partials.of(head, stretch));
      }
    }
  }

 private:
  static constexpr int64_t keys_at_once = 4 * tile_keys;

  void add_keys(int64_t head, int64_t first, int64_t count, double* sums) {
    T* weights = scores_[0];
    double& top = sums[n_.value_size];
    const double old_top = std::exchange(top, std::max<double>(top, find_scores(head, first, count)));
    const T shift = top == -HUGE_VAL ? T(0) : static_cast<T>(top);
    for (int64_t key = 0; key < count; key += L::count)
      weight_of(L::load(weights + key), L::broadcast(shift)).store(weights + key);

    const S* values = args_.v.as<S>() + n_.kv_offset(args_.v, head) + first * args_.v.strides[2];
    int64_t column = 0;
    for (; column + 4 * L::count <= n_.value_size; column += 4 * L::count) weigh<4>(values, count, column, L::count);
    for (; column < n_.value_size; column += L::count) weigh<1>(values, count, column, n_.value_size - column);

    const double decay = std::exp(old_top - shift);
    for (int64_t i = 0; i < n_.value_size; ++i) sums[i] = sums[i] * decay + out_[0][i];
    sums[n_.value_size + 1] = sums[n_.value_size + 1] * decay + sum_of<T>(count, [&](auto at) { return at(weights); });
  }

  /// Some registers' worth of the columns, which stay in them for all the keys.
  template <int Vectors>
  void weigh(const S* values, int64_t count, int64_t column, int64_t lanes) const {
    L sums[Vectors];
    for (L& sum : sums) sum = L(0);
    const T* weights = scores_[0];
    for (int64_t key = 0; key < count; ++key, values += args_.v.strides[2]) {
      if (weights[key] == 0) continue;
      for (int i = 0; i < Vectors; ++i)
        sums[i] = sums[i] + L::broadcast(weights[key]) *
                                load_floats(values + column + i * L::count, Vectors > 1 ? L::count : lanes);
    }
    for (int i = 0; i < Vectors; ++i) sums[i].store(out_[0] + column + i * L::count);
  }

  /// Returns the largest.
  T find_scores(int64_t head, int64_t begin, int64_t keys) {
    const QueryBlock block{head / n_.heads, head % n_.heads, 0, 1};
    q_.load(args_.q, block.offset_in(args_.q), 1);
    q_.scale_row(0, static_cast<T>(args_.scale));
    scorer_.set_queries(block);
    T* scores = scores_[0];
    const T* query = q_[0];
    const int64_t size = n_.size, stride = args_.k.strides[2];
    std::fill_n(scores, keys_at_once, -math::infinity<T>());
    for (int64_t first = 0; first < keys; first += tile_keys) {
      const int64_t count = std::min(tile_keys, keys - first);
      if (!scorer_.set_keys(begin + first, count)) continue;
      const S* row = args_.k.as<S>() + n_.kv_offset(args_.k, head) + (begin + first) * stride;
      for (int64_t key = first; key < first + count; ++key, row += stride) {
        L sum(0);
        for_lanes<T>(size, [&](int64_t at, auto n) { sum = sum + L::load(query + at) * load_floats(row + at, n); });
        scores[key] = sum.sum();
      }
      scorer_.score(scores + first, scores + first);
    }
    L top = L::load(scores);
    for (int64_t key = L::count; key < keys; key += L::count)
      top = select(L::load(scores + key) > top, L::load(scores + key), top);
    return top.max();
  }

  const AttentionArgs& args_;
  const Sizes n_;
  Scorer<T> scorer_{args_, 1};
  Tile<T> q_{1, n_.size}, scores_{1, keys_at_once}, out_{1, n_.value_size};
};

template <class T>
void join_stretches(const AttentionArgs& args, Partials& partials, int64_t head) {
  const int64_t size = args.v.shape[3];
  double top = -HUGE_VAL;
  for (int64_t i = 0; i < partials.count; ++i) top = std::max(top, partials.of(head, i)[size]);
  double* sums = partials.of(head, 0);
  for (int64_t i = 0; i < partials.count; ++i) {
    const double* part = partials.of(head, i);
    const double factor = std::exp(part[size] - (top == -HUGE_VAL ? 0 : top));
    for (int64_t c = 0; c < size + 2; ++c) sums[c] = (i > 0 ? sums[c] : 0) + factor * part[c];
  }
  const double total = sums[size + 1];
  for (int64_t c = 0; c < size; ++c) sums[c] = total == 0 ? 0 : sums[c] / total;
  write_row(args.out, offset_of(args.out, head, 2), 1, size, sums);
  const T lse = args.lse.as<T>()[head] = static_cast<T>(top + std::log(total));
  if (args.correction) args.correction.as<T>()[head] = total == 0 ? 0 : static_cast<T>(std::exp(lse - top) / total);
}

}  // namespace

void attend_with_one_query(const AttentionArgs& args) {
  const Sizes n(args);
  const int64_t groups = n.batch * n.kv_heads;
  const bool is_uneven = groups % num_threads() != 0 && groups < 8 * int64_t{num_threads()};
  Partials partials(n, is_uneven ? std::clamp<int64_t>(n.keys / tile_keys, 1, num_threads()) : 1);
  with_floating_type(args.q.dtype, [&]<class S>(S) {
    const int64_t cost = n.group() * n.keys * (n.size + n.value_size) / (2 * partials.count);
    parallel_for(groups * partials.count, cost, [&](int64_t begin, int64_t end) {
      OneQuery<S> worker(args);
      for (int64_t job = begin; job < end; ++job) {
        const int64_t stretch = job % partials.count;
        worker.run(job / partials.count * n.group(), n.keys * stretch / partials.count,
                   n.keys * (stretch + 1) / partials.count, partials, stretch);
      }
    });
    parallel_for(n.batch * n.heads, partials.count * n.value_size, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) join_stretches<Wide<S>>(args, partials, head);
    });
  });
}

}  // namespace flashgrad::detail::cpu
