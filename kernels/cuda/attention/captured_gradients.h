// The gradients of the tensors that a variant reads. Every score adds to them, and often to the same few elements, so
// terms are summed in a register, then in shared memory, and only then in global memory.
#pragma once

#include "head.h"

namespace flashgrad::detail::cuda::flash {

// Word w of an ExactSum counts units of 2^(32 w - 80), so the sum covers 2^-80 to 2^48. A word's upper 32 bits collect
// the carries.
inline constexpr double exact_top_unit = 0x1p16;
inline constexpr double exact_radix = 0x1p32;

/// Integer addition is associative, which makes the sum repeatable. |value| is under exact_top_unit * exact_radix.
FG_DEVICE void add_exactly(ExactSum& sum, double value) {
  double rest = value / exact_top_unit;
  for (int w = ExactSum::words - 1; w >= 0 && rest != 0; --w) {
    const auto digit = static_cast<int64_t>(rest);
    if (digit != 0) atomic_add(&sum.word[w], digit);
    rest = (rest - static_cast<double>(digit)) * exact_radix;
  }
}

FG_DEVICE double value_of(const ExactSum& sum) {
  double value = 0;
  for (const int64_t word : sum.word) value = value / exact_radix + static_cast<double>(word);
  return value * exact_top_unit;
}

/// A warp's sums for the elements that its current tile touches. An element's slot is its index modulo `slots`.
template <class Real>
struct GradientTable {
  static constexpr int slots = 128;
  static constexpr int vacant = -1;
  Real sum[slots];
  int index[slots];
};

/// Whole warps construct it and call `end_tile` and `finish`. It does nothing for a variant with no such gradients.
template <class Variant>
class CapturedGradients {
 public:
  using Real = typename Variant::Real;
  using Table = GradientTable<Real>;
  static constexpr bool wanted = Variant::read_gradients > 0;

  /// `table` is this warp's own, in shared memory, and need only exist if `wanted`.
  FG_DEVICE CapturedGradients(const Problem& p, Table* table) : p_(p), table_(table) {
    if constexpr (wanted) {
      for (int slot = lane_index(); slot < Table::slots; slot += warp_size) clear(slot);
      sync_warp();
    }
  }

  /// Adds the terms of one score, whose gradient is `dscore` (0 where it is masked). With InStrip, the whole warp calls
  /// it for one element of a transposed strip, where every fourth lane has the same row.
  template <bool InStrip = false, int G = 0>
  FG_DEVICE void add(const Head<Variant>& head, Real product, int row, int key, Real dscore) {
    if constexpr (G < Variant::read_gradients) {
      const int query = head.query(row);
      const Real slope = Variant::template read_slope<G>(p_.arguments, product, head.batch, head.head, query, key);
      Real* address = Variant::template read_address<G>(p_.arguments, product, head.batch, head.head, query, key);
      Real term = dscore == 0 ? 0 : dscore * slope;
      if constexpr (InStrip && (Variant::template read_depends<G>() & (on_query | on_key | on_score)) == on_query) {
        term = sum_over_lanes<4>(term);
        if (lane_index() >= 4) term = 0;
      }
      Run& run = runs_[G];
      if (address != run.address) {
        pass_on(run);
        run = {address, 0};
      }
      run.sum += term;
      add<InStrip, G + 1>(head, product, row, key, dscore);
    }
  }

  FG_DEVICE void end_tile() {
    if constexpr (wanted) {
      sync_warp();
      for (int slot = lane_index(); slot < Table::slots; slot += warp_size) {
        if (table_->index[slot] == Table::vacant) continue;
        atomic_add(sums() + table_->index[slot], table_->sum[slot]);
        clear(slot);
      }
      sync_warp();
    }
  }

  /// Flushes all pending sums to global memory. Terms may be added again afterwards.
  FG_DEVICE void finish() {
    if constexpr (wanted) {
      FG_UNROLL
      for (Run& run : runs_) {
        pass_on(run);
        run = {};
      }
      end_tile();
    }
  }

 private:
  /// A thread's successive terms for one element.
  struct Run {
    Real* address = nullptr;
    Real sum = 0;
  };

  FG_DEVICE Real* sums() const { return static_cast<Real*>(p_.captured_sums); }

  FG_DEVICE void clear(int slot) {
    table_->index[slot] = Table::vacant;
    table_->sum[slot] = 0;
  }

  FG_DEVICE void pass_on(const Run& run) {
    if (run.sum == 0) return;
    const int64_t index = run.address - sums();
    if (p_.captured_exact != nullptr) {
      constexpr auto limit = static_cast<Real>(exact_top_unit * exact_radix);
      if (run.sum > -limit && run.sum < limit) return add_exactly(p_.captured_exact[index], run.sum);
    } else if (index == static_cast<int>(index)) {
      const int slot = static_cast<int>(index) & (Table::slots - 1);
      const int owner = atomic_compare_swap(&table_->index[slot], Table::vacant, static_cast<int>(index));
      if (owner == Table::vacant || owner == index) {
        atomic_add(&table_->sum[slot], run.sum);
        return;
      }
    }
    atomic_add(run.address, run.sum);
  }

  const Problem& p_;
  Table* table_;
  Run runs_[wanted ? Variant::read_gradients : 1];
};

}  // namespace flashgrad::detail::cuda::flash
