#include "../backend.h"
#include "../check.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

int64_t checked(const char* op, int64_t index, int64_t size) {
  check(index >= 0 && index < size, "{}: index {} is out of range for size {}", op, index, size);
  return index;
}

/// Calls `pair(table element, item)` for every item. One thread takes a whole line along `dim`, and lines meet
/// different elements of the table, so additions neither race nor change their order.
template <class T, class Pair>
void for_each_pair(const IndexArgs& args, Pair pair) {
  if (args.items.numel() == 0) return;
  const int dim = args.dim;
  const int rank = args.items.shape.size();
  const int64_t length = args.items.shape[dim];
  View table = args.table;
  View index = args.index;
  View items = args.items;
  items.shape[dim] = 1;
  table.shape = index.shape = items.shape;

  parallel_for(items.numel(), 4 * length, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      T* table_line = table.as<T>() + offset_of(table, line, rank);
      T* item_line = items.as<T>() + offset_of(items, line, rank);
      const int64_t* index_line = index.as<int64_t>() + offset_of(index, line, rank);
      for (int64_t i = 0; i < length; ++i) {
        const int64_t chosen = checked(args.op, index_line[i * index.strides[dim]], args.table.shape[dim]);
        pair(table_line[chosen * table.strides[dim]], item_line[i * items.strides[dim]]);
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
