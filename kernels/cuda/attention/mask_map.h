// The pass that marks each cell of 64 x 64 scores as empty, partial or full under a variant's mask. Kernels skip empty
// tiles, and do not mask full ones. The map is cached from pass to pass and from layer to layer, until a tensor that
// the mask reads changes. It is built on the device, within each recording that uses it, so a captured step follows
// such changes too.
#pragma once

#include "head.h"

namespace flashgrad::detail::cuda::flash {

inline constexpr int mask_map_threads = 128;
inline constexpr int mask_map_cells = mask_map_threads / warp_size;

/// One warp a cell.
template <class Variant>
struct FillMaskMap : KernelOf<mask_map_threads> {
  Problem p;

  struct Cell {
    Head<Variant> head;
    int first_row, last_row, first_key, last_key;
  };

  FG_DEVICE Cell cell_at(int64_t index) const {
    const MaskMap& map = p.mask;
    const auto plane = static_cast<int>(index / map.columns / map.rows);
    const int first_row = static_cast<int>(index / map.columns % map.rows) << map.shift;
    const int first_key = static_cast<int>(index % map.columns) << map.shift;
    const int side = 1 << map.shift;
    return {{p, plane / map.heads, plane % map.heads},
            first_row,
            smaller(first_row + side, p.queries) - 1,
            first_key,
            smaller(first_key + side, p.keys) - 1};
  }

  /// By interval arithmetic, which may leave a cell undecided.
  FG_DEVICE Coverage bound(const Cell& cell) const {
    if (cell.first_key > cell.last_row + p.reach) return Coverage::empty;
    const Head<Variant>& head = cell.head;
    return Variant::coverage(p.arguments, head.batch, head.head, head.query(cell.first_row), head.query(cell.last_row),
                             cell.first_key, cell.last_key);
  }

  /// The warp evaluates the mask until it has seen both outcomes. Each round samples the whole cell.
  FG_DEVICE Coverage test(const Cell& cell) const {
    constexpr int passes = 16;
    bool kept = false;
    bool masked = false;
    for (int pass = 0; pass < passes; ++pass) {
      for (int row = cell.last_row - pass; row >= cell.first_row; row -= passes) {
        for (int key = cell.first_key + lane_index(); key <= cell.last_key; key += warp_size) {
          const bool attends = cell.head.attends(row, key);
          kept |= attends;
          masked |= !attends;
        }
      }
      kept = ballot(kept) != 0;
      masked = ballot(masked) != 0;
      if (kept && masked) return Coverage::partial;
    }
    return kept ? Coverage::full : Coverage::empty;
  }

  /// This warp computes the bits for all four warps of a warpgroup.
  template <bool Transposed>
  FG_DEVICE void write_bits(const Cell& cell, Coverage coverage, CellBits& bits) const {
    constexpr int last = CellBits::side - 1;
    // Coverage leaves out the causal rule, and what lies past the last row or key.
    const bool is_whole = coverage == Coverage::full && cell.first_row + last < p.queries &&
                          cell.first_key + last <= cell.head.last_key(cell.first_row);
    FG_UNROLL_BY(1)
    for (int warp = 0; warp < 4; ++warp) {
      const Corner<Transposed> corner = {cell.first_row + (Transposed ? 0 : 16 * warp),
                                         cell.first_key + (Transposed ? 16 * warp : 0)};
      uint32_t word = is_whole ? ~0U : 0;
      if (!is_whole && coverage != Coverage::empty) {
        FG_UNROLL_BY(8)
        for (int e = 0; e < 32; ++e) word |= uint32_t{cell.head.attends(corner.row(e), corner.key(e))} << e;
      }
      bits.words[Transposed][warp * warp_size + lane_index()] = word;
    }
  }

  FG_DEVICE void operator()() const {
    if constexpr (Variant::has_mask) {
      const MaskMap& map = p.mask;
      const int64_t cells = int64_t{map.batches} * map.heads * map.rows * map.columns;
      const int64_t index = int64_t{block_index()} * mask_map_cells + warp_index();
      if (index >= cells) return;
      const Cell cell = cell_at(index);
      Coverage coverage = bound(cell);
      if (coverage == Coverage::partial) coverage = test(cell);
      if (lane_index() == 0) map.cells[index] = coverage;
      if (map.bits == nullptr) return;
      write_bits<false>(cell, coverage, map.bits[index]);
      write_bits<true>(cell, coverage, map.bits[index]);
    }
  }
};

}  // namespace flashgrad::detail::cuda::flash
