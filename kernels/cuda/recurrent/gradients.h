// Backward's second kernel: the inputs' gradients, for all chunks at once. A job is one part of a chunk's keys, and a
// warp takes 16 of its tokens. It first sums over the slices of the values, and then brings in q and k. A "path" is a
// product of consecutive gates: `between`, `since_start` or `until_end`.
#pragma once

#include "problem.h"

namespace flashgrad::detail::cuda::chunked {

template <class Half>
struct SliceStage {
  InputTile<Half> dout, v;
  PackedTile<Half> state, writes, dnext, du;
  float beta[chunk_size];
};

template <class Half>
struct KeyStage {
  InputTile<Half> q, k;
  Gates gates;
  LowerTile<Half> dqk, dkk;              ///< the gradients of q(i)·k(j) and k(i)·k(j)
  float dlog_decay[strips][chunk_size];  ///< each warp's share
};

struct Job {
  Place at;
  int part;

  /// Each slice's dv is left to one of the parts.
  FG_DEVICE bool owns(const Problem& p, int slice) const { return flash::smaller(slice, p.parts - 1) == part; }
};

/// The arithmetic of one job.
template <class Half>
class ChunkGradients {
 public:
  FG_DEVICE ChunkGradients(const Problem& p, Job job) : p_(p), job_(job) {}

  FG_DEVICE void take_slice(const SliceStage<Half>& in, int slice) {
    add_slice(in);
    if (job_.owns(p_, slice)) finish_values(in, slice);
  }

  FG_DEVICE void finish(KeyStage<Half>& keys) {
    weigh_paths_through_states(keys);
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      Accumulator paths;
      if (c <= strip_) paths = add_pairs_as_later_token(keys, c);
      if (p_.dlog_decay != nullptr) add_paths(keys, c, paths);
    }
    store_rows(p_.dq, dq_);
    sync_block();
    add_pairs_as_earlier_token(keys);
    store_rows(p_.dk, dk_);
    store_gates(keys);
  }

 private:
  FG_DEVICE int row(int e) const { return 16 * strip_ + strip_row(e); }

  FG_DEVICE void add_slice(const SliceStage<Half>& in) {
    // With other counts, the registers spill.
    FG_UNROLL_BY((has_unit<Half> ? strips : 2))
    for (int depth = 0; depth < strips; ++depth) {
      const Left<Half> dout = in.dout.left(strip_, depth), du = in.du.left_transposed(depth, strip_);
      const Left<Half> own_writes = in.writes.left_transposed(depth, strip_);
      FG_UNROLL
      for (int c = 0; c < strips; ++c) {
        const Right<Half> state = in.state.right(depth, c), writes = in.writes.right(depth, c);
        add_matmul(dq_[c], dout, state);
        add_matmul(du_state_[c], du, state);
        add_matmul(dreads_[c], dout, writes);
        add_matmul(du_writes_[c], du, writes);
        add_matmul(dk_[c], own_writes, in.dnext.right(depth, c));
      }
      const Left<Half> state = in.state.left(strip_, depth), dnext = in.dnext.left(strip_, depth);
      FG_UNROLL
      for (int e = 0; e < 8; ++e) across_chunk_ += state[e] * dnext[e];
    }
  }

  FG_DEVICE void finish_values(const SliceStage<Half>& in, int slice) {
    const Slab<Half> dv = p_.slab<Half>(p_.dv, job_.at, slice);
    const float factors[2] = {p_.erases() ? in.beta[row(0)] : 1, p_.erases() ? in.beta[row(2)] : 1};
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      const Left<Half> du = in.du.left_transposed(c, strip_);
      store_fragment(dv, strip_, c, each_element([&](int e) { return factors[half_of(e)] * du[e]; }));
      if (!p_.erases()) continue;
      const Left<Half> v = in.v.left(strip_, c);
      FG_UNROLL
      for (int e = 0; e < 8; ++e) dbeta_[half_of(e)] += du[e] * v[e];
    }
  }

  /// Puts the decays into the sums over the slices.
  FG_DEVICE void weigh_paths_through_states(const KeyStage<Half>& in) {
    const float since_start[2] = {in.gates.since_start[row(0)], in.gates.since_start[row(2)]};
    const float beta[2] = {in.gates.beta[row(0)], in.gates.beta[row(2)]};
    const float until_end[2] = {in.gates.until_end[row(0)], in.gates.until_end[row(2)]};
    FG_UNROLL
    for (int c = 0; c < strips; ++c) {
      const Left<Half> q = in.q.left(strip_, c), k = in.k.left(strip_, c);
      FG_UNROLL
      for (int e = 0; e < 8; ++e) {
        const int half = half_of(e);
        const float de = -since_start[half] * du_state_[c][e];
        dq_[c][e] *= p_.scale * since_start[half];
        dk_[c][e] *= until_end[half];
        arriving_[half] += dq_[c][e] * q[e] + beta[half] * de * k[e];
        to_end_[half] += dk_[c][e] * k[e];
        dbeta_[half] += de * k[e];
        dk_[c][e] += beta[half] * de;
      }
    }
    FG_UNROLL
    for (int half = 0; half < 2; ++half) {
      arriving_[half] = sum_over_lanes<1, 4>(arriving_[half]);
      to_end_[half] = sum_over_lanes<1, 4>(to_end_[half]);
    }
    across_chunk_ = in.gates.across_chunk() * sum_over_lanes(across_chunk_);
  }

  /// Takes the pairs of the warp's tokens i with the tokens j of strip c. Returns `between` times its gradient.
  FG_DEVICE Accumulator add_pairs_as_later_token(KeyStage<Half>& keys, int c) {
    const float beta[2] = {keys.gates.beta[row(0)], keys.gates.beta[row(2)]};
    Accumulator qk, kk, dqk, dkk, paths;
    FG_UNROLL
    for (int depth = 0; depth < strips; ++depth) {
      const Right<Half> earlier = keys.k.right_transposed(c, depth);
      add_matmul(qk, keys.q.left(strip_, depth), earlier);
      add_matmul(kk, keys.k.left(strip_, depth), earlier);
    }
    FG_UNROLL
    for (int e = 0; e < 8; ++e) {
      const int i = row(e), j = 16 * c + strip_column(e);
      const float between = keys.gates.between(i, j);
      const float derases = j < i ? -between * du_writes_[c][e] : 0;
      dqk[e] = j <= i ? p_.scale * between * dreads_[c][e] : 0;
      dkk[e] = beta[half_of(e)] * derases;
      dbeta_[half_of(e)] += derases * kk[e];
      paths[e] = dqk[e] * qk[e] + dkk[e] * kk[e];
    }
    const Left<Half> for_q = rounded<Half>(dqk), for_k = rounded<Half>(dkk);
    keys.dqk.store(strip_, c, for_q);
    keys.dkk.store(strip_, c, for_k);
    FG_UNROLL
    for (int column = 0; column < strips; ++column) {
      const Right<Half> earlier = keys.k.right(c, column);
      add_matmul(dq_[column], for_q, earlier);
      add_matmul(dk_[column], for_k, earlier);
    }
    return paths;
  }

  FG_DEVICE void add_pairs_as_earlier_token(const KeyStage<Half>& in) {
    FG_UNROLL_BY(1)
    for (int r = strip_; r < strips; ++r) {
      const Left<Half> dqk = in.dqk.left_transposed(r, strip_), dkk = in.dkk.left_transposed(r, strip_);
      FG_UNROLL
      for (int c = 0; c < strips; ++c) add_matmul(dk_[c], dqk, in.q.right(r, c));
      FG_UNROLL
      for (int c = 0; c < strips; ++c) add_matmul(dk_[c], dkk, in.k.right(r, c));
    }
  }

  /// The warp's share of dlog_decay(t), for the tokens t of strip c. A token i from t on gives the paths that arrive at
  /// it from before t, and an earlier one gives its path to the chunk's end. Only paths that hold the gate are added.
  FG_DEVICE void add_paths(KeyStage<Half>& keys, int c, const Accumulator& paths) {
    const int lane = lane_index();
    FG_UNROLL
    for (int first = 0; first < 8; first += 4) {
      const int t = 16 * c + strip_column(first);
      float shares[2] = {};  // of t and t + 1
      FG_UNROLL
      for (int half = 0; half < 2; ++half) {
        // Four lanes hold eight successive columns of a row.
        const int e = first + 2 * half;
        const float two = paths[e] + paths[e + 1], other_two = shuffle_xor(two, 1);
        const float four = two + other_two, other_four = shuffle_xor(four, 2);
        const float before = arriving_[half] + ((lane & 2) != 0 ? other_four : 0) + ((lane & 1) != 0 ? other_two : 0);
        shares[0] += t <= row(e) ? before : to_end_[half];
        shares[1] += t < row(e) ? before + paths[e] : to_end_[half];
        arriving_[half] += four + other_four;
      }
      FG_UNROLL
      for (int next = 0; next < 2; ++next) {
        const float share = sum_over_lanes<4>(shares[next]) + across_chunk_;
        if (lane < 4) keys.dlog_decay[strip_][t + next] = share;
      }
    }
  }

  FG_DEVICE void store_rows(const flash::HeadTensor& to, const Accumulator (&rows)[strips]) const {
    const Slab<Half> slab = p_.slab<Half>(to, job_.at, job_.part);
    FG_UNROLL
    for (int c = 0; c < strips; ++c) store_fragment(slab, strip_, c, rows[c]);
  }

  FG_DEVICE void store_gates(const KeyStage<Half>& in) const {
    const int64_t first = job_.part * p_.part_stride + p_.first_token(job_.at);
    FG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int t = row(2 * half);
      const float dbeta = sum_over_lanes<1, 4>(dbeta_[half]);
      if (t >= p_.tokens_from(job_.at)) continue;
      if (p_.dbeta != nullptr && lane_index() % 4 == 0) p_.dbeta[first + t] = dbeta;
      if (p_.dlog_decay == nullptr) continue;
      const float dlog_decay = in.dlog_decay[0][t] + in.dlog_decay[1][t] + in.dlog_decay[2][t] + in.dlog_decay[3][t];
      if (lane_index() % 4 == 0) p_.dlog_decay[first + t] = dlog_decay;
    }
  }

  const Problem& p_;
  const Job job_;
  const int strip_ = own_strip();

  // The sums over the slices. dq_ and dk_ start as dout Sᵀ and writes dnextᵀ.
  Accumulator dq_[strips], dk_[strips], du_state_[strips];
  Accumulator dreads_[strips], du_writes_[strips];
  float dbeta_[2] = {};  ///< of the thread's two rows
  // Paths times their gradients: those that arrive at a row from the state or from the columns so far, those from a row
  // to the chunk's end, and the warp's share of those from the state to the next.
  float arriving_[2] = {}, to_end_[2] = {}, across_chunk_ = 0;
};

/// A persistent kernel: two blocks stay on each SM and take jobs round-robin, so that a job's first slice loads during
/// the job before.
template <class Half>
struct FindGradients : KernelOf<chunk_threads, 2> {
  /// Loads of slices and of keys alternate between two of these.
  union Stage {
    SliceStage<Half> slice;
    KeyStage<Half> keys;
  };
  static constexpr int shared_bytes = 2 * sizeof(Stage);

  Problem p;

  FG_DEVICE void operator()() const {
    int loading = 0;
    // Starts the next load, and gives the stage of the one before it.
    const auto advance = [&](auto start_load) -> Stage& {
      Stage* stages = &shared_memory<Stage>();
      sync_block();  // every warp has left the stage
      start_load(stages[loading ^= 1]);
      copy_async_commit();
      copy_async_wait<1>();
      sync_block();
      return stages[loading ^ 1];
    };

    start_slice(shared_memory<Stage>().slice, job_at(block_index()), 0);
    copy_async_commit();
    FG_UNROLL_BY(1)
    for (int number = block_index(); number < p.jobs; number += block_count()) {
      const Job job = job_at(number);
      ChunkGradients<Half> gradients(p, job);
      FG_UNROLL_BY(1)
      for (int slice = 0; slice < p.slices; ++slice) {
        const Stage& stage = advance([&](Stage& to) {
          slice + 1 < p.slices ? start_slice(to.slice, job, slice + 1) : start_keys(to.keys, job);
        });
        gradients.take_slice(stage.slice, slice);
      }
      Stage& stage = advance([&](Stage& to) {
        if (const int next = number + block_count(); next < p.jobs) start_slice(to.slice, job_at(next), 0);
      });
      gradients.finish(stage.keys);
    }
  }

  /// A chunk's parts run side by side, so they share its slices in the L2 cache.
  FG_DEVICE Job job_at(int number) const {
    const int chunk = number / p.parts;
    return {p.place(chunk / p.chunks, chunk % p.chunks), number % p.parts};
  }

  FG_DEVICE void start_slice(SliceStage<Half>& to, Job job, int slice) const {
    const PackedTile<Half>* forward = p.tiles_in<Half>(p.history, job.at, slice);
    const PackedTile<Half>* backward = p.tiles_in<Half>(p.dhistory, job.at, slice);
    to.dout.start_load(p.slab<Half>(p.dout, job.at, slice));
    if (p.erases() && job.owns(p, slice)) {
      to.v.start_load(p.slab<Half>(p.v, job.at, slice));
      start_copy(to.beta, p.tables_of<Half>(job.at).gates.beta);
    }
    start_copy(to.state, forward[job.part]);
    start_copy(to.writes, forward[p.parts]);
    start_copy(to.dnext, backward[job.part]);
    start_copy(to.du, backward[p.parts]);
  }

  FG_DEVICE void start_keys(KeyStage<Half>& to, Job job) const {
    to.q.start_load(p.slab<Half>(p.q, job.at, job.part));
    to.k.start_load(p.slab<Half>(p.k, job.at, job.part));
    start_copy(to.gates, p.tables_of<Half>(job.at).gates);
  }
};

}  // namespace flashgrad::detail::cuda::chunked
