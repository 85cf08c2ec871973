// Attention's backward pass on the CPU.
#include "../parallel.h"
#include "worker.h"

namespace flashgrad::detail::cpu {
namespace {

template <class T>
class Backward : Worker<T> {
  using L = Lanes<T>;
  using Base = Worker<T>;
  using Base::args, Base::n, Base::scorer, Base::weights, Base::factors, Base::out, Base::scale, Base::narrow;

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
      this->multiply_keys(products, this->k, first, count, this->q_transposed, scale);
      scorer.score(weights[0], products[0]);
      this->multiply_keys(dscores_, this->v, first, count, dout_transposed_, 1);
      differentiate_softmax(block.rows, count);
      scorer.pull_back(dscores_[0], gradients_);

      TileMatmul<T>{dv[first], weights[0], n.width, 1, dout_[0], count, block.rows, dv.pitch, true, 1, narrow}.run();
      TileMatmul<T>{dk[first], dscores_[0], n.width, 1, this->q[0], count, block.rows, dk.pitch, true, scale, narrow}
          .run();
      this->gather(dq_, block.rows, dscores_, this->k[first], count, scale);
    }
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

  /// Takes the scores and the gradient of the weights after dropout, and gives those weights and the scores' gradient.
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

/// Threads take equal ranges of query blocks, so several may work on one key head. The first of them adds up the
/// others' gradients and stores the result. Captured tensors' gradients are summed likewise, in the threads' order.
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

void CpuBackend::attention_backward(const AttentionBackwardArgs& args) {
  with_compute_type(args.forward.q.dtype, [&]<class T>(T) { run_backward<T>(args); });
}

}  // namespace flashgrad::detail::cpu
