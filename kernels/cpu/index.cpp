#include <utility>

#include "../backend/backend.h"
#include "../check.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

int64_t checked(const char* op, int64_t index, int64_t size) {
  check(index >= 0 && index < size, "{}: index {} is out of range for size {}", op, index, size);
  return index;
}

bool counts_down(const int64_t* index, int64_t count) {
  if (index[0] < count - 1 || index[count - 1] != index[0] - (count - 1)) return false;
  int64_t differences = 0;
  for (int64_t i = 0; i < count; ++i) differences |= index[i] ^ (index[0] - i);
  return differences == 0;
}

/// Pairs a run of items with the table's elements that their indices choose.
template <class T, class Pair>
[[gnu::noinline]] void pair_run(const IndexArgs& args, T* table, const int64_t* index, T* items, int64_t count,
                                Pair pair) {
  const int64_t size = args.table.shape[args.dim], by_index = args.table.strides[args.dim];
  const int last = args.items.shape.size() - 1;
  const int64_t table_step = args.dim == last ? 0 : args.table.strides[last];
  const int64_t index_step = args.index.strides[last], item_step = args.items.strides[last];
  if (index_step == 0) {
    table += checked(args.op, *index, size) * by_index;
    if (table_step == 1 && item_step == 1) {
      for (int64_t i = 0; i < count; ++i) pair(table[i], items[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) pair(table[i * table_step], items[i * item_step]);
    }
    return;
  }
  // Descending consecutive indices, as from `flip`, are copied as whole vectors.
  if (table_step == 0 && by_index == 1 && index_step == 1 && item_step == 1 && counts_down(index, count)) {
    table += checked(args.op, *index, size);
    for (int64_t i = 0; i < count; ++i) pair(table[-i], items[i]);
    return;
  }
  for (; count > 0; --count, table += table_step, index += index_step, items += item_step) {
    const int64_t at = *index;
    if (static_cast<uint64_t>(at) >= static_cast<uint64_t>(size)) [[unlikely]]
      checked(args.op, at, size);
    pair(table[at * by_index], *items);
  }
}

/// Drops dimensions of size 1, and merges neighbouring ones where all three views' strides allow it.
IndexArgs with_few_dimensions(const IndexArgs& given) {
  IndexArgs args = given;
  const std::array from = {&given.table, &given.index, &given.items};
  const std::array to = {&args.table, &args.index, &args.items};
  for (View* view : to) view->shape = view->strides = {};
  bool may_join = false;
  for (int d = 0; d < given.items.shape.size(); ++d) {
    const int64_t size = given.items.shape[d];
    if (d == given.dim) args.dim = args.items.shape.size();
    if (d != given.dim && size == 1) continue;
    bool joins = std::exchange(may_join, d != given.dim) && d != given.dim;
    for (int v = 0; v < 3; ++v) joins = joins && to[v]->strides.back() == from[v]->strides[d] * size;
    for (int v = 0; v < 3; ++v) {
      if (joins) {
        to[v]->shape.back() *= size;
        to[v]->strides.back() = from[v]->strides[d];
      } else {
        to[v]->shape.push_back(d == given.dim ? from[v]->shape[d] : size);
        to[v]->strides.push_back(from[v]->strides[d]);
      }
    }
  }
  return args;
}

/// The inner loop runs along the last dimension, so a short one is swapped with the longest.
IndexArgs with_long_runs(IndexArgs args) {
  const Shape& shape = args.items.shape;
  const int last = shape.size() - 1;
  const auto longest = static_cast<int>(std::max_element(shape.begin(), shape.end()) - shape.begin());
  if (shape[last] >= 8 || longest == args.dim) return args;
  for (View* view : {&args.table, &args.index, &args.items}) {
    std::swap(view->shape[longest], view->shape[last]);
    std::swap(view->strides[longest], view->strides[last]);
  }
  if (args.dim == last) args.dim = longest;
  return args;
}

/// The same pairs, from the last along `dim` to the first.
template <class T>
IndexArgs backwards(IndexArgs args) {
  const int64_t steps = args.items.shape[args.dim] - 1;
  int64_t& index_stride = args.index.strides[args.dim];
  int64_t& item_stride = args.items.strides[args.dim];
  args.index.data = args.index.as<int64_t>() + steps * std::exchange(index_stride, -index_stride);
  args.items.data = args.items.as<T>() + steps * std::exchange(item_stride, -item_stride);
  return args;
}

/// Where the lines along `dim` start, for all positions in the other dimensions but the last.
template <class T>
class Starts {
 public:
  explicit Starts(const IndexArgs& args) : table_(args.table), index_(args.index), items_(args.items) {
    items_.shape[args.dim] = items_.shape.back() = 1;
    table_.shape = index_.shape = items_.shape;
  }

  int64_t count() const { return items_.numel(); }
  T* table(int64_t line, int64_t column = 0) const { return start<T>(table_, line, column); }
  const int64_t* index(int64_t line, int64_t column = 0) const { return start<int64_t>(index_, line, column); }
  T* items(int64_t line, int64_t column = 0) const { return start<T>(items_, line, column); }

 private:
  template <class Element>
  static Element* start(const View& view, int64_t line, int64_t column) {
    return view.as<Element>() + offset_of(view, line, view.shape.size() - 1) + column * view.strides.back();
  }

  View table_, index_, items_;
};

/// An item's row and the table's row that it chooses, as offsets.
struct RowPair {
  int64_t table, items;
};

/// Pairs `Width` elements at a time, from column `first` on, as far as they go. Returns where that is.
template <int Width, class T, class Pair>
int64_t pair_columns(T* table, T* items, std::span<const RowPair> rows, int64_t first, int64_t columns, Pair pair) {
  const int64_t end = first + (columns - first) / Width * Width;
  if (end == first) return end;
  for (const RowPair row : rows) {
    for (int64_t at = first; at < end; at += Width) {
#pragma omp simd
      for (int i = 0; i < Width; ++i) pair(table[row.table + at + i], items[row.items + at + i]);
    }
  }
  return end;
}

/// Pairs the items from `begin` to `end` along `dim` with whole rows of the table, if those are from `low` to `high`.
template <class T, class Pair>
void pair_rows(const IndexArgs& args, T* table, const int64_t* index, T* items, int64_t begin, int64_t end, int64_t low,
               int64_t high, Pair pair) {
  constexpr int64_t at_once = 128;
  const int64_t size = args.table.shape[args.dim], columns = args.items.shape.back();
  const int64_t table_step = args.table.strides[args.dim], index_step = args.index.strides[args.dim];
  const int64_t item_step = args.items.strides[args.dim];
  RowPair found[at_once];
  for (int64_t first = begin; first < end; first += at_once) {
    // Every pair is written and only some are kept, since a branch on scattered indices is hard to predict.
    size_t count = 0;
    for (int64_t i = first; i < std::min(end, first + at_once); ++i) {
      const int64_t at = index[i * index_step];
      if (static_cast<uint64_t>(at) >= static_cast<uint64_t>(size)) [[unlikely]]
        checked(args.op, at, size);
      found[count] = {at * table_step, i * item_step};
      count += static_cast<uint64_t>(at - low) < static_cast<uint64_t>(high - low) ? 1 : 0;
    }
    const std::span<const RowPair> rows(found, count);
    if (args.items.strides.back() == 0) {
      for (const RowPair row : rows) {
        T item = items[row.items];
        for (int64_t i = 0; i < columns; ++i) pair(table[row.table + i], item);
      }
      continue;
    }
    int64_t done = pair_columns<16>(table, items, rows, 0, columns, pair);
    done = pair_columns<4>(table, items, rows, done, columns, pair);
    pair_columns<1>(table, items, rows, done, columns, pair);
  }
}

/// For an index that chooses whole rows. If the table is only read, the items are divided among the threads. Otherwise
/// each thread owns some of the table's rows, and scans all the items for those.
template <class T, class Pair>
void for_each_row_pair(const IndexArgs& args, bool writes_table, Pair pair) {
  const Starts<T> starts(args);
  const int64_t length = args.items.shape[args.dim], size = args.table.shape[args.dim];
  const int64_t shared = writes_table ? size : length;
  const int parts = part_count(starts.count() * shared, ceil_div(length * (args.items.shape.back() + 4), shared));
  parallel_parts(parts, [&](int part) {
    const int64_t begin = starts.count() * shared * part / parts, end = starts.count() * shared * (part + 1) / parts;
    for (int64_t line = begin / shared; line * shared < end; ++line) {
      const int64_t from = std::max<int64_t>(begin - line * shared, 0), to = std::min(end - line * shared, shared);
      pair_rows(args, starts.table(line), starts.index(line), starts.items(line), writes_table ? 0 : from,
                writes_table ? length : to, writes_table ? from : 0, writes_table ? to : size, pair);
    }
  });
}

/// Calls `pair(table element, item)` for every item. One thread meets all the items that choose an element, in their
/// order along `dim`, so writes neither race nor change their order.
template <class T, class Pair>
void for_each_pair(const IndexArgs& given, bool writes_table, Pair pair) {
  if (given.items.numel() == 0) return;
  const IndexArgs args = with_long_runs(with_few_dimensions(given.moves ? backwards<T>(given) : given));
  const int dim = args.dim;
  const int last = args.items.shape.size() - 1;
  if (dim != last && args.index.strides[last] == 0 && args.table.strides[last] == 1 && args.items.strides[last] <= 1) {
    return for_each_row_pair<T>(args, writes_table, pair);
  }
  const int64_t length = dim == last ? 1 : args.items.shape[dim];
  const int64_t columns = args.items.shape[last];
  // Narrow bands of columns keep the part of the table that scattered indices touch in cache. Different lines never
  // touch the same element.
  const int64_t width = dim != last ? (args.index.strides[last] == 0 ? 512 : 64) : writes_table ? columns : 4096;
  const int64_t bands = ceil_div(columns, width);
  const Starts<T> starts(args);

  parallel_for(starts.count() * bands, 2 * length * std::min(width, columns), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t line = item / bands, first = item % bands * width;
      T* table_band = starts.table(line, dim == last ? 0 : first);
      T* item_band = starts.items(line, first);
      const int64_t* index_band = starts.index(line, first);
      for (int64_t i = 0; i < length; ++i) {
        pair_run(args, table_band, index_band + i * args.index.strides[dim], item_band + i * args.items.strides[dim],
                 std::min(width, columns - first), pair);
      }
    }
  });
}

/// Calls `visit` with an integer of the dtype's size, which is all that a copy has to know.
template <class Visit>
void with_bits_type(DType dtype, Visit visit) {
  const auto size = element_size(dtype);
  size == 1 ? visit(uint8_t{}) : size == 2 ? visit(uint16_t{}) : size == 4 ? visit(uint32_t{}) : visit(uint64_t{});
}

}  // namespace

void CpuBackend::gather(const IndexArgs& args) {
  with_bits_type(args.table.dtype, [&]<class T>(T) {
    if (!args.moves) return for_each_pair<T>(args, false, [](const T& entry, T& item) { item = entry; });
    for_each_pair<T>(args, true, [](T& entry, T& item) { item = std::exchange(entry, 0); });
  });
}

void CpuBackend::scatter(const IndexArgs& args) {
  if (args.merge == Merge::replace) {
    return with_bits_type(args.table.dtype, [&]<class T>(T) {
      for_each_pair<T>(args, true, [](T& entry, const T& item) { entry = item; });
    });
  }
  with_wide_type(args.table.dtype, [&]<class T>(T) {
    const auto merge_with = [&](auto formula) {
      for_each_pair<T>(args, true, [=](T& entry, const T& item) { entry = formula(entry, item); });
    };
    if (args.merge == Merge::add) return merge_with(math::formula_add{});
    if (args.merge == Merge::multiply) return merge_with(math::formula_mul{});
    args.merge == Merge::max ? merge_with(math::formula_maximum{}) : merge_with(math::formula_minimum{});
  });
}

void CpuBackend::gather_rows(const RowsArgs& args) {
  const int64_t width = args.table.shape[1];
  with_compute_type(args.table.dtype, [&]<class T>(T) {
    parallel_for(args.index.numel(), width, [&](int64_t begin, int64_t end) {
      Rows<T> table(args.table, width);
      Rows<T> items(args.items, width);
      for (int64_t i = begin; i < end; ++i) {
        items.write(i, table.read(checked(args.op, args.index.as<int64_t>()[i], args.table.shape[0])));
      }
    });
  });
}

void CpuBackend::scatter_add_rows(const RowsArgs& args) {
  const int64_t width = args.table.shape[1];
  const int64_t count = args.index.numel();
  const int parts = part_count(count, width);
  with_compute_type(args.table.dtype, [&]<class T>(T) {
    // Each thread owns some rows of the table.
    parallel_parts(parts, [&](int part) {
      Rows<T> items(args.items, width);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = checked(args.op, args.index.as<int64_t>()[i], args.table.shape[0]);
        if (row % parts == part) add_to(args.table.as<T>() + row * width, items.read(i), width);
      }
    });
  });
}

}  // namespace flashgrad::detail::cpu
