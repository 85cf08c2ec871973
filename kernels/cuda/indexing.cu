// Reading and adding by index. Adding in a fixed order is a sort by destination, then a sum of each run.
#include "entries.h"
#include "grid.h"
#include "index_error.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int64_t nowhere = -1;

/// Pairs item i's offset, as the payload, with its offset in the table, as the key.
struct Pairing {
  Layout<3> layout;  ///< of the items, the index, and the table but for the indexed dimension
  const int64_t* index;
  int64_t size, stride;
  IndexGuard guard;

  FG_DEVICE Entry operator()(int64_t i) const {
    const auto offsets = layout.offsets(i);
    const int64_t chosen = guard(index[offsets[1]], size);
    return {size == 0 ? nowhere : offsets[2] + chosen * stride, offsets[0]};
  }
};

Pairing pair_elements(const IndexArgs& args) {
  View table = args.table;
  int64_t size = 1;
  int64_t stride = 0;
  if (!table.shape.empty()) {
    size = table.shape[args.dim];
    std::swap(stride, table.strides[args.dim]);
  }
  return {Layout<3>({args.items, args.index, table}), args.index.as<int64_t>(), size, stride, index_guard(args.op)};
}

/// The same choice, made element by element.
IndexArgs by_element(const RowsArgs& args) {
  return {args.op, args.table, {args.index.data, int64, args.items.shape, {1, 0}}, args.items, 0};
}

/// Whether each index chooses a whole row, of whole packs.
bool chooses_packs(const IndexArgs& args) {
  return args.dim < args.items.shape.size() - 1 && args.index.strides.back() == 0 && in_packs({args.table, args.items});
}

/// Pairs only the first `columns` of each row.
Pairing pair_columns(IndexArgs args, int64_t columns) {
  args.items.shape.back() = columns;
  return pair_elements(args);
}

struct Gather {
  Pairing pairing;
  Elements items, table;

  FG_DEVICE void operator()(int64_t i) const {
    const Entry pair = pairing(i);
    if (pair.key == nowhere) return;
    with_stored_type(table.dtype, [&](auto type) {
      using T = decltype(type);
      static_cast<T*>(items.data)[pair.payload] = static_cast<const T*>(table.data)[pair.key];
    });
  }
};

template <class W, int N, class Half>
struct GatherPacks {
  Pairing pairing;
  Elements items, table;

  FG_DEVICE void operator()(int64_t i) const {
    const Entry pair = pairing(i);
    if (pair.key != nowhere) items.write<Half>(pair.payload, table.read<W, N, Half>(pair.key));
  }
};

/// For floating dtypes, which may differ.
void gather_packs(IndexArgs args) {
  with_packs(args.items.dtype, chooses_packs(args), [&](auto type, auto n) {
    using T = decltype(type);
    using Half = std::conditional_t<same_type<T, Float16> && (decltype(n)::value > 1), Float16, BFloat16>;
    if (n > 1) args = {args.op, counted_in_packs(args.table), args.index, counted_in_packs(args.items), args.dim};
    for_each("gather", args.items.numel(),
             GatherPacks<Wide<T>, n, Half>{pair_elements(args), elements(args.items), elements(args.table)});
  });
}

/// A thread takes N items that share an index. They lie `apart`, so that a warp's additions are to neighbours.
template <class T, int N>
struct AddAtomically {
  Pairing pairing;
  T* table;
  const T* items;
  int64_t apart = 0;

  FG_DEVICE void operator()(int64_t i) const {
    const Entry pair = pairing(i);
    if (pair.key == nowhere) return;
    const auto terms = make_pack<N>([&](int k) { return items[pair.payload + k * apart]; });
    FG_UNROLL
    for (int k = 0; k < N; ++k) atomic_add(table + pair.key + k * apart, terms[k]);
  }
};

struct ListPairs {
  Entry* out;
  Pairing pairing;

  FG_DEVICE void operator()(int64_t i) const { out[i] = pairing(i); }
};

constexpr int chunk_entries = 8;

/// A thread sums one chunk of sorted entries, for one pack of columns. It adds each run of equal keys to the table,
/// except a run that began in an earlier chunk, whose sum it leaves as an entry for the next pass. So no two threads
/// touch the same element, and a frequent key is no slower than a rare one.
template <class Item, int N>
struct AddRuns {
  using W = Wide<Item>;
  W* table;
  const Item* items;
  const Entry* entries;
  W* left_items;
  Entry* left_entries;
  int64_t count, packs;

  FG_DEVICE void operator()(int64_t i) const {
    const int64_t chunk = i / packs;
    const int64_t column = i % packs * N;
    const int64_t first = chunk * chunk_entries;
    int64_t keys[chunk_entries + 1];
    Stored<Item, N> fetched[chunk_entries] = {};
    FG_UNROLL
    for (int k = 0; k < chunk_entries; ++k) {
      const Entry entry = first + k < count ? entries[first + k] : Entry{nowhere, 0};
      keys[k] = entry.key;
      if (entry.key != nowhere) fetched[k] = fetch<N>(items + entry.payload + column);
    }
    keys[chunk_entries] = nowhere;

    const int64_t continued = first > 0 && entries[first - 1].key == keys[0] ? keys[0] : nowhere;
    const int64_t left_at = chunk * packs * N;
    if (column == 0) left_entries[chunk] = {continued, left_at};
    Pack<W, N> total{};
    const auto add = [&](const Pack<W, N>& more) { total = make_pack<N>([&](int j) { return total[j] + more[j]; }); };
    FG_UNROLL
    for (int k = 0; k < chunk_entries; ++k) {
      if (keys[k] == nowhere) continue;
      add(fetched[k].values());
      if (keys[k + 1] == keys[k]) continue;
      if (keys[k] != continued) add(load<N>(table + keys[k] + column));
      store(keys[k] == continued ? left_items + left_at + column : table + keys[k] + column, total);
      total = {};
    }
  }
};

template <class Item, int N>
void add_runs(const View& table, const Item* items, Entries& entries, int64_t count, int64_t width) {
  using W = Wide<Item>;
  const int64_t chunks = ceil_div<int64_t>(count, chunk_entries);
  const Buffer left(Device::cuda, chunks * width * sizeof(W));
  for_each("scatter_add", chunks * (width / N),
           AddRuns<Item, N>{table.as<W>(), items, entries.data(), left.data<W>(), entries.spare(), count, width / N});
  entries.flip();
  if (chunks > 1) add_runs<W, N>(table, left.data<W>(), entries, chunks, width);
}

template <class Item, int N>
void add_in_order(const Pairing& pairing, const View& table, const View& items, int64_t width) {
  Entries entries(items.numel() / width);
  for_each("scatter_add", entries.count(), ListPairs{entries.data(), pairing});
  entries.sort_rows(entries.count());
  add_runs<Item, N>(table, items.as<Item>(), entries, entries.count(), width);
}

}  // namespace

void CudaBackend::gather(const IndexArgs& args) {
  if (chooses_packs(args)) return gather_packs(args);
  for_each("gather", args.items.numel(), Gather{pair_elements(args), elements(args.items), elements(args.table)});
}

void CudaBackend::scatter_add(const IndexArgs& args) {
  if (args.items.numel() == 0) return;
  if (chooses_packs(args)) {
    constexpr int each = 4;
    const int64_t width = args.items.shape.back();
    if (deterministic()) return add_in_order<float, pack_size>(pair_columns(args, 1), args.table, args.items, width);
    return for_each("scatter_add", args.items.numel() / each,
                    AddAtomically<float, each>{pair_columns(args, width / each), args.table.as<float>(),
                                               args.items.as<float>(), width / each});
  }
  const Pairing pairing = pair_elements(args);
  with_wide_type(args.table.dtype, [&](auto type) {
    using T = decltype(type);
    if (deterministic()) return add_in_order<T, 1>(pairing, args.table, args.items, 1);
    for_each("scatter_add", args.items.numel(), AddAtomically<T, 1>{pairing, args.table.as<T>(), args.items.as<T>()});
  });
}

void CudaBackend::gather_rows(const RowsArgs& args) { gather_packs(by_element(args)); }

void CudaBackend::scatter_add_rows(const RowsArgs& args) {
  if (args.items.numel() == 0) return;
  with_packs(args.items.dtype, in_packs({args.table, args.items}), [&](auto type, auto n) {
    add_in_order<decltype(type), n>(pair_columns(by_element(args), 1), args.table, args.items, args.items.shape[1]);
  });
}

}  // namespace flashgrad::detail::cuda
