// Attention for one query, as in cached decoding. The tiled kernel would use one lane of each register, and copy the
// keys for a single use. Heads that share their keys are computed together, so those are read once. If there are few
// heads, the keys are split among threads, and the partial softmaxes are merged in a fixed order.
#include <cmath>
#include <utility>

#include "../../check.h"
#include "../parallel.h"
#include "../stealable_shares.h"
#include "worker.h"

namespace flashgrad::detail::cpu {
namespace {

/// A partial softmax, over some keys: sums of weighted values, then the highest score, then the sum of weights.
struct Partials {
  Partials(const Sizes& n, int64_t splits)
      : count(splits), pitch(n.value_size + 2), values(n.batch * n.heads * count * pitch) {}
  double* of(int64_t head, int64_t split) const { return values.data() + (head * count + split) * pitch; }

  int64_t count, pitch;
  Workspace<double> values;
};

/// S is the stored type.
template <class S>
class OneQuery {
  using T = Wide<S>;
  using L = Lanes<T>;

 public:
  explicit OneQuery(const AttentionArgs& args) : args_(args), n_(args) {}

  /// For the heads that share one head of keys, from `first_head` on.
  void run(int64_t first_head, int64_t begin, int64_t end, Partials& partials, int64_t split) {
    for (int64_t member = 0; member < n_.group(); ++member) {
      double* sums = partials.of(first_head + member, split);
      std::fill_n(sums, partials.pitch, 0);
      sums[n_.value_size] = -HUGE_VAL;
    }
    // A few tiles of keys and values stay in the cache while each head takes them.
    for (int64_t first = begin; first < end; first += keys_at_once) {
      for (int64_t head = first_head; head < first_head + n_.group(); ++head) {
        add_keys(head, first, std::min(keys_at_once, end - first), partials.of(head, split));
      }
    }
  }

 private:
  static constexpr int64_t keys_at_once = 4 * tile_keys;
  static constexpr int64_t keys_together = 4, keys_ahead = 32;

  static void prefetch(const S* row, int64_t size) {
    for (int64_t at = 0; at < size; at += 64 / sizeof(S)) __builtin_prefetch(row + at);
  }

  void add_keys(int64_t head, int64_t first, int64_t count, double* sums) {
    T* weights = scores_;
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
    for (int64_t i = 0; i < n_.value_size; ++i) sums[i] = sums[i] * decay + out_[i];
    sums[n_.value_size + 1] = sums[n_.value_size + 1] * decay + sum_of<T>(count, [&](auto at) { return at(weights); });
  }

  /// Sums the weighted values of a few registers' worth of columns. The sums stay in registers for all the keys.
  template <int Vectors>
  void weigh(const S* values, int64_t count, int64_t column, int64_t lanes) {
    L sums[Vectors];
    for (L& sum : sums) sum = L(0);
    const T* weights = scores_;
    for (int64_t key = 0; key < count; ++key, values += args_.v.strides[2]) {
      if (weights[key] == 0) continue;
      for (int i = 0; i < Vectors; ++i)
        sums[i] = sums[i] + L::broadcast(weights[key]) *
                                load_floats(values + column + i * L::count, Vectors > 1 ? L::count : lanes);
    }
    for (int i = 0; i < Vectors; ++i) sums[i].store(out_ + column + i * L::count);
  }

  /// The query's dot products with up to `keys_together` keys, interleaved to hide latency.
  void multiply_keys(T* scores, const S* rows, int64_t count) const {
    const int64_t stride = args_.k.strides[2];
    L sums[keys_together];
    for (L& sum : sums) sum = L(0);
    for_lanes<T>(n_.size, [&](int64_t at, auto n) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < keys_together; ++i)
        sums[i] = sums[i] + L::load(q_ + at) * load_floats(rows + std::min(i, count - 1) * stride + at, n);
    });
#pragma GCC unroll 4
    for (int64_t i = 0; i < keys_together; ++i) scores[std::min(i, count - 1)] = sums[i].sum();
  }

  /// Returns the largest score.
  T find_scores(int64_t head, int64_t begin, int64_t keys) {
    const QueryBlock block{head / n_.heads, head % n_.heads, 0, 1};
    const S* stored = args_.q.as<S>() + block.offset_in(args_.q);
    for_lanes<T>(n_.size, [&](int64_t at, auto n) { (load_floats(stored + at, n) * L(args_.scale)).store(q_ + at); });
    scorer_.set_queries(block);
    T* scores = scores_;
    const int64_t stride = args_.k.strides[2];
    const S* rows = args_.k.as<S>() + n_.kv_offset(args_.k, head) + begin * stride;
    const S* values = args_.v.as<S>() + n_.kv_offset(args_.v, head);
    std::fill_n(scores, keys_at_once, -math::infinity<T>());
    for (int64_t first = 0; first < keys; first += tile_keys) {
      const int64_t count = std::min(tile_keys, keys - first);
      if (!scorer_.set_keys(begin + first, count)) continue;
      for (int64_t key = first; key < first + count; key += keys_together) {
        // Prefetches, since the model's weights have evicted the keys and values from the caches after the last token.
        for (int64_t i = 0; i < keys_together && head % n_.group() == 0; ++i) {
          prefetch(rows + (key + i + keys_ahead) * stride, n_.size);
          prefetch(values + (begin + key + i) * args_.v.strides[2], n_.value_size);
        }
        multiply_keys(scores + key, rows + key * stride, std::min(keys_together, first + count - key));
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
  alignas(64) T q_[max_head_size], scores_[keys_at_once], out_[max_head_size];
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
  if (!args.lse) return;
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
    const int64_t jobs = groups * partials.count;
    const int threads = part_count(jobs, cost);
    const StealableShares shares(jobs, threads, ceil_div<int64_t>(elements_per_task, cost + 1));
    parallel_parts(threads, [&](int part) {
      OneQuery<S> worker(args);
      shares.take(part, [&](int64_t job) {
        const int64_t split = job % partials.count;
        worker.run(job / partials.count * n.group(), n.keys * split / partials.count,
                   n.keys * (split + 1) / partials.count, partials, split);
      });
    });
    parallel_for(n.batch * n.heads, partials.count * n.value_size, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) join_stretches<Wide<S>>(args, partials, head);
    });
  });
}

void CpuBackend::cached_attention(const CachedAttentionArgs& args) {
  AttentionArgs call = args.attention;
  const int64_t position = *args.position.as<int64_t>(), capacity = call.k.shape[2];
  check(position >= 0 && position < capacity, "cached_attention: index {} is out of range for size {}", position,
        capacity);
  // The RoPE kernel takes [batch, time, heads, size], and copies the heads that it does not rotate.
  const auto place = [&](View to, int64_t row, View from, bool rotates) {
    to.data = to.as<char>() + row * to.strides[2] * element_size(to.dtype);
    to.shape = from.shape = {from.shape[0], 1, from.shape[1], from.shape[3]};
    for (View* view : {&to, &from}) std::swap(view->strides[1], view->strides[2]);
    rotary({to, from, {}, sliced(args.cos_sin, position, 1), rotates ? to.shape[2] : 0, args.normalize, args.eps});
  };
  const Scratch query(Device::cpu, call.q.shape, call.q.dtype);
  place(query.view, 0, call.q, bool(args.cos_sin));
  place(call.k, position, args.k, bool(args.cos_sin));
  place(call.v, position, args.v, false);
  call.q = query.view;
  call.k.shape[2] = call.v.shape[2] = position + 1;
  attend_with_one_query(call);
}

}  // namespace flashgrad::detail::cpu
