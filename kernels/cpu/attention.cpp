// Flash attention on the CPU. docs/attention.md derives the steps; here a thread takes a block of queries through the
// keys a tile at a time, with everything that it touches in cache.
#include <cmath>

#include "../backend.h"
#include "../check.h"
#include "attention_scores.h"
#include "parallel.h"
#include "tile.h"

namespace flashgrad::detail::cpu {
namespace {

struct Sizes {
  explicit Sizes(const AttentionArgs& args)
      : batch(args.q.shape[0]),
        heads(args.q.shape[1]),
        kv_heads(args.k.shape[1]),
        queries(args.q.shape[2]),
        keys(args.k.shape[2]),
        size(args.q.shape[3]),
        value_size(args.v.shape[3]),
        // Narrow blocks waste less of a short causal triangle.
        width(std::min(ceil_div<int64_t>(queries, 16) * 16, args.causal && keys <= 128 ? 32 : max_tile_queries)),
        blocks(ceil_div(queries, width)) {}

  int64_t group() const { return heads / kv_heads; }
  /// About what one block of queries costs.
  int64_t block_cost() const { return width * keys * (size + value_size) / 32; }

  /// Counts through batch, head and block. Within a head it alternates between the ends, which evens out causal work.
  QueryBlock block(int64_t index) const {
    const int64_t turn = index % blocks;
    const int64_t first_row = (turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2) * width;
    return {index / blocks / heads, index / blocks % heads, first_row, std::min(width, queries - first_row)};
  }
  /// Where the keys or values of query head `head` start, counting heads through the batch.
  int64_t kv_offset(const View& view, int64_t head) const {
    return head / heads * view.strides[0] + head % heads / group() * view.strides[1];
  }

  int64_t batch, heads, kv_heads, queries, keys, size, value_size;
  int64_t width;   ///< queries in a block
  int64_t blocks;  ///< in a head
};

/// exp(score - reference), where the reference is no less than the score. A float below about 1e-26 becomes 0, or its
/// products would be subnormal, which is slow.
FG_PORTABLE Lanes<double> weight_of(Lanes<double> score, Lanes<double> reference) {
  return math::exp(score - reference);
}
FG_PORTABLE Lanes<float> weight_of(Lanes<float> score, Lanes<float> reference) {
  using L = Lanes<float>;
  const L difference = score - reference;
  const L gap = select(difference > L(0), L(0), difference);
  return select(gap < L(-60), L(0), math::exp_in_range(gap));
}

/// What one thread needs in both directions.
template <class T>
class Worker {
 protected:
  explicit Worker(const AttentionArgs& args) : args(args), n(args) {}

  /// Loads the block's queries, and its keys and values unless they are still there. Returns how many keys it sees.
  int64_t begin(const QueryBlock& block) {
    const int64_t head = block.batch * n.heads + block.head;
    if (head / n.group() != loaded_) {
      k.load(args.k, n.kv_offset(args.k, head), n.keys);
      v.load(args.v, n.kv_offset(args.v, head), n.keys);
      loaded_ = head / n.group();
    }
    q.load(args.q, block.offset_in(args.q), block.rows);
    for (int64_t row = 0; row < block.rows; ++row) q.scale_row(row, static_cast<T>(args.scale));
    q_transposed.transpose(q, block.rows);
    return scorer.set_queries(block);
  }

  /// out [keys, width] = rows [keys, size] transposed [size, width]
  void multiply_keys(const Tile<T>& out, const Tile<T>& rows, int64_t first, int64_t count, const Tile<T>& transposed) {
    Product<T>{out[0], rows[first], rows.pitch, 1, transposed[0], count, rows.columns, n.width, false}.run();
  }
  /// For each query, adds the rows of some keys, each times its entry in `tile`.
  void gather(const Tile<T>& sums, int64_t queries, const Tile<T>& tile, const T* rows, int64_t keys) {
    Product<T>{sums[0], tile[0], 1, n.width, rows, queries, keys, sums.pitch, true}.run();
  }

  const AttentionArgs& args;
  const Sizes n;
  Scorer<T> scorer{args, n.width};
  Tile<T> k{n.keys, n.size}, v{n.keys, n.value_size};
  Tile<T> q{n.width, n.size}, q_transposed{n.size, n.width};  ///< times the scale
  Tile<T> weights{tile_keys, n.width}, factors{tile_keys, n.width};
  Tile<T> out{n.width, n.value_size};

 private:
  int64_t loaded_ = -1;
};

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

    for (int64_t first = 0; first < visible; first += tile_keys) {
      const int64_t count = std::min(tile_keys, visible - first);
      if (!scorer.set_keys(first, count)) continue;
      this->multiply_keys(weights, this->k, first, count, this->q_transposed);
      scorer.score(weights[0], weights[0]);
      update_softmax(block.rows, count);
      this->gather(out, block.rows, weights, this->v[first], count);
    }

    T* lse = args.lse.template as<T>() + block.offset_in(args.lse);
    for (int64_t row = 0; row < block.rows; ++row) {
      out.scale_row(row, row_sum_[row] == 0 ? T(0) : 1 / row_sum_[row]);
      lse[row] = row_max_[row] + std::log(row_sum_[row]);
    }
    out.store(args.out, block.offset_in(args.out), block.rows);
  }

 private:
  /// Turns the tile's scores into weights relative to each row's maximum so far, and shrinks what was summed under an
  /// older maximum to match.
  void update_softmax(int64_t rows, int64_t keys) {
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
      L sum = L::load(&row_sum_[row]) * shrink;
      for (int64_t key = 0; key < keys; ++key) {
        const L weight = weight_of(L::load(scores + key * width), reference);
        sum = sum + weight;
        (drops ? weight * L::load(kept + key * width) : weight).store(scores + key * width);
      }
      max.store(&row_max_[row]);
      sum.store(&row_sum_[row]);
      for (int i = 0; i < std::min<int64_t>(L::count, rows - row); ++i) out.scale_row(row + i, shrink.v[i]);
    }
  }

  std::array<T, max_tile_queries> row_max_{}, row_sum_{};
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
    L sums(0);
    for (int64_t key = 0; key < n_.keys; key += L::count) {
      const L weight = weight_of(L::load(weights + key), reference);
      weight.store(weights + key);
      sums = sums + weight;
    }

    out_.clear(1);
    T* out = out_[0];
    const int64_t values = n_.kv_offset(args_.v, head);
    for (int64_t key = 0; key < n_.keys; ++key) {
      if (weights[key] == 0) continue;
      const T* value = row_of(args_.v, values, key);
      const L weight = L::broadcast(weights[key]);
      for_lanes<T>(n_.value_size, [&](int64_t at, auto count) {
        (L::load(out + at) + weight * L::load(value + at, count)).store(out + at);
      });
    }
    const T sum = sums.sum();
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
};

template <class T>
class Backward : Worker<T> {
  using L = Lanes<T>;
  using Base = Worker<T>;
  using Base::args, Base::n, Base::scorer, Base::weights, Base::factors, Base::out;

 public:
  /// `gradients` are where this thread adds those of the captured tensors.
  Backward(const AttentionBackwardArgs& args, std::vector<T*> gradients)
      : Base(args.forward), back_(args), gradients_(std::move(gradients)) {}

  /// Writes the block's dq, and adds to dk and dv.
  void run(const QueryBlock& block) {
    const int64_t visible = this->begin(block);
    load_rows(block);
    dq_.clear(block.rows);
    const Tile<T>& products = args.variant != nullptr ? products_ : weights;

    for (int64_t first = 0; first < visible; first += tile_keys) {
      const int64_t count = std::min(tile_keys, visible - first);
      if (!scorer.set_keys(first, count)) continue;
      this->multiply_keys(products, this->k, first, count, this->q_transposed);
      scorer.score(weights[0], products[0]);
      this->multiply_keys(dscores_, this->v, first, count, dout_transposed_);
      differentiate_softmax(block.rows, count);
      scorer.pull_back(dscores_[0], gradients_);

      Product<T>{dv[first], weights[0], n.width, 1, dout_[0], count, block.rows, dv.pitch, true}.run();
      Product<T>{dk[first], dscores_[0], n.width, 1, this->q[0], count, block.rows, dk.pitch, true}.run();
      this->gather(dq_, block.rows, dscores_, this->k[first], count);
    }
    for (int64_t row = 0; row < block.rows; ++row) dq_.scale_row(row, static_cast<T>(args.scale));
    dq_.store(back_.dq, block.offset_in(back_.dq), block.rows);
  }

  Tile<T> dk{n.keys, n.size}, dv{n.keys, n.value_size};

 private:
  void load_rows(const QueryBlock& block) {
    out.load(args.out, block.offset_in(args.out), block.rows);
    dout_.load(back_.dout, block.offset_in(back_.dout), block.rows);
    dout_transposed_.transpose(dout_, block.rows);
    const int64_t first = block.offset_in(args.lse);
    for (int64_t row = 0; row < block.rows; ++row) {
      L sum(0);
      for (int64_t at = 0; at < out.pitch; at += L::count)
        sum = sum + L::load(out[row] + at) * L::load(dout_[row] + at);
      const T lse = args.lse.template as<T>()[first + row];
      const bool has_keys = lse != -math::infinity<T>();
      lse_[row] = has_keys ? lse : T(0);
      delta_[row] = has_keys ? sum.sum() - (back_.dlse ? back_.dlse.as<T>()[first + row] : T(0)) : T(0);
    }
  }

  /// From the scores and the gradient of the dropped weights, to the dropped weights and the gradient of the scores.
  void differentiate_softmax(int64_t rows, int64_t keys) {
    const bool drops = args.dropout.active();
    const int64_t width = n.width;
    T* scores = weights[0];
    T* gradient = dscores_[0];
    T* kept = factors[0];
    if (drops) scorer.dropout_factors(kept);

    for (int64_t row = 0; row < rows; row += L::count) {
      const L lse = L::load(&lse_[row]), delta = L::load(&delta_[row]);
      for (int64_t at = row; at < keys * width; at += width) {
        const L weight = weight_of(L::load(scores + at), lse);
        const L factor = drops ? L::load(kept + at) : L(1);
        (weight * factor).store(scores + at);
        (weight * (L::load(gradient + at) * factor - delta)).store(gradient + at);
      }
    }
  }

  const AttentionBackwardArgs& back_;
  std::vector<T*> gradients_;
  Tile<T> dout_{n.width, n.value_size}, dout_transposed_{n.value_size, n.width}, dq_{n.width, n.size};
  Tile<T> products_{tile_keys, n.width}, dscores_{tile_keys, n.width};
  std::array<T, max_tile_queries> lse_{}, delta_{};
};

template <class Pass>
void run_forward(const AttentionArgs& args) {
  const Sizes n(args);
  parallel_for(n.batch * n.heads * n.blocks, n.block_cost(), [&](int64_t begin, int64_t end) {
    Pass pass(args);
    for (int64_t index = begin; index < end; ++index) pass.run(n.block(index));
  });
}

template <class T>
void add_to(T* sums, const T* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

/// Threads take equal runs of blocks. A key head's gradients are stored by the thread that began it, after it has added
/// those of any threads that carried it on; captured tensors' gradients are summed likewise, in the threads' order.
template <class T>
void run_backward(const AttentionBackwardArgs& args) {
  const Sizes n(args.forward);
  const std::vector<View> captured =
      args.forward.variant != nullptr ? args.forward.variant->gradients : std::vector<View>{};
  int64_t captured_size = 0;
  for (const View& gradient : captured) captured_size += gradient.numel();

  const int64_t total = n.batch * n.heads * n.blocks;
  const int64_t per_kv_head = n.group() * n.blocks;
  // Each thread but the first has its own copy of the captured gradients, so a large one limits their number.
  const int64_t affordable = 2 + (int64_t{1} << 26) / (captured_size + 1);
  const int parts = static_cast<int>(std::min<int64_t>(part_count(total, n.block_cost()), affordable));
  const Tile<T> copies(parts - 1, captured_size);
  copies.clear(parts - 1);

  struct Share {
    std::optional<Backward<T>> pass;
    std::optional<Tile<T>> dk, dv;  ///< for a key head that an earlier thread began
    std::vector<T*> gradients;
  };
  std::vector<Share> shares(parts);
  const auto first_block = [&](int part) { return total * part / parts; };
  const auto store = [&](const Backward<T>& pass, int64_t block) {
    pass.dk.store(args.dk, n.kv_offset(args.dk, block / n.blocks), n.keys);
    pass.dv.store(args.dv, n.kv_offset(args.dv, block / n.blocks), n.keys);
  };

  parallel_parts(parts, [&](int part) {
    Share& share = shares[part];
    int64_t used = 0;
    for (const View& gradient : captured) {
      share.gradients.push_back(part == 0 ? gradient.as<T>() : copies[part - 1] + used);
      used += gradient.numel();
    }
    Backward<T>& pass = share.pass.emplace(args, share.gradients);
    for (int64_t begin = first_block(part), end = 0; begin < first_block(part + 1); begin = end) {
      end = std::min((begin / per_kv_head + 1) * per_kv_head, first_block(part + 1));
      pass.dk.clear(n.keys);
      pass.dv.clear(n.keys);
      for (int64_t index = begin; index < end; ++index) pass.run(n.block(index));
      if (begin % per_kv_head != 0) {
        std::copy_n(pass.dk[0], n.keys * pass.dk.pitch, share.dk.emplace(n.keys, n.size)[0]);
        std::copy_n(pass.dv[0], n.keys * pass.dv.pitch, share.dv.emplace(n.keys, n.value_size)[0]);
      } else if (end % per_kv_head == 0) {
        store(pass, begin);
      }
    }
  });

  const Backward<T>* unfinished = &*shares[0].pass;
  for (int part = 1; part < parts; ++part) {
    const Share& share = shares[part];
    const int64_t begin = first_block(part);
    const bool finishes = begin / per_kv_head != first_block(part + 1) / per_kv_head;
    if (share.dk) {
      add_to(unfinished->dk[0], (*share.dk)[0], n.keys * share.dk->pitch);
      add_to(unfinished->dv[0], (*share.dv)[0], n.keys * share.dv->pitch);
      if (finishes) store(*unfinished, begin);
    }
    if (finishes || !share.dk) unfinished = &*share.pass;
    for (size_t i = 0; i < captured.size(); ++i) {
      add_to(captured[i].as<T>(), share.gradients[i], captured[i].numel());
    }
  }
}

}  // namespace

AttentionKernel CpuBackend::attention_kernel(const AttentionArgs& args) {
  check(args.kernel == AttentionKernel::automatic || args.kernel == AttentionKernel::cpu,
        "attention: the {} kernel needs tensors on cuda, but they are on cpu", name(args.kernel));
  return AttentionKernel::cpu;
}

void CpuBackend::attention(const AttentionArgs& args) {
  const bool decodes = args.q.shape[2] == 1 && !args.dropout.active();
  if (args.q.dtype == float64) return decodes ? run_forward<Decoder<double>>(args) : run_forward<Forward<double>>(args);
  decodes ? run_forward<Decoder<float>>(args) : run_forward<Forward<float>>(args);
}

void CpuBackend::attention_backward(const AttentionBackwardArgs& args) {
  args.forward.q.dtype == float64 ? run_backward<double>(args) : run_backward<float>(args);
}

}  // namespace flashgrad::detail::cpu
