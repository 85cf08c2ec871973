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
  // Neighbours in reverse, as from `flip`, move as whole vectors.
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

/// Runs go along the last dimension, so a short one changes places with the longest.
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

/// Calls `pair(table element, item)` for every item. One thread takes whole lines along `dim`,
/// and lines meet different elements of the table, so additions neither race nor change their order.
template <class T, class Pair>
void for_each_pair(const IndexArgs& given, Pair pair) {
  if (given.items.numel() == 0) return;
  const IndexArgs args = with_long_runs(given);
  const int dim = args.dim;
  const int last = args.items.shape.size() - 1;
  const int64_t length = dim == last ? 1 : args.items.shape[dim];
  const int64_t columns = args.items.shape[last];
  // Narrow bands keep the part of the table that scattered indices meet in cache.
  const int64_t width = dim == last ? columns : args.index.strides[last] == 0 ? 512 : 64;
  const int64_t bands = ceil_div(columns, width);
  View table = args.table, index = args.index, items = args.items;
  items.shape[dim] = items.shape[last] = 1;
  table.shape = index.shape = items.shape;

  parallel_for(items.numel() * bands, 2 * length * std::min(width, columns), [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t first = item % bands * width;
      const auto start = [&](const View& view) {
        return offset_of(view, item / bands, last) + first * view.strides[last];
      };
      T* table_band = table.as<T>() + start(table);
      T* item_band = items.as<T>() + start(items);
      const int64_t* index_band = index.as<int64_t>() + start(index);
      for (int64_t i = 0; i < length; ++i) {
        pair_run(args, table_band, index_band + i * index.strides[dim], item_band + i * items.strides[dim],
                 std::min(width, columns - first), pair);
      }
    }
  });
}

}  // namespace

void CpuBackend::gather(const IndexArgs& args) {
  with_stored_type(args.table.dtype,
                   [&]<class T>(T) { for_each_pair<T>(args, [](const T& entry, T& item) { item = entry; }); });
}

void CpuBackend::scatter_add(const IndexArgs& args) {
  with_wide_type(args.table.dtype,
                 [&]<class T>(T) { for_each_pair<T>(args, [](T& entry, const T& item) { entry += item; }); });
}

void CpuBackend::gather_rows(const RowsArgs& args) {
  const int64_t width = args.table.shape[1];
  with_real_type(args.table.dtype, [&]<class T>(T) {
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
  with_real_type(args.table.dtype, [&]<class T>(T) {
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
