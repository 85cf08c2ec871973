// Reading and writing by index. Writing in a fixed order is a sort by destination, then a merge of each run.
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

/// Writes the last of each run of sorted entries, or moves the table's element back to it.
struct Replace {
  const Entry* entries;
  int64_t count, width;
  Elements items, table;
  bool moves_back;

  FG_DEVICE void operator()(int64_t i) const {
    const int64_t at = i / width;
    const Entry pair = entries[at];
    const bool is_last = at + 1 == count || entries[at + 1].key != pair.key;
    if (pair.key == nowhere) return;
    with_stored_type(table.dtype, [&](auto type) {
      using T = decltype(type);
      T& item = static_cast<T*>(items.data)[pair.payload + i % width];
      T& element = static_cast<T*>(table.data)[pair.key + i % width];
      if (moves_back) item = is_last ? element : T{};
      if (is_last) element = moves_back ? T{} : item;
    });
  }
};

template <Merge How, class T>
FG_DEVICE T merged(T a, T b) {
  if (How == Merge::add) return a + b;
  if (How == Merge::multiply) return a * b;
  return How == Merge::max ? math::formula_maximum{}(a, b) : math::formula_minimum{}(a, b);
}

/// The value that changes nothing when it is merged.
template <Merge How, class T>
FG_DEVICE T neutral() {
  if constexpr (How == Merge::add || How == Merge::multiply) {
    return How == Merge::add ? 0 : 1;
  } else if constexpr (same_type<T, int64_t>) {
    return How == Merge::max ? INT64_MIN : INT64_MAX;
  } else {
    return How == Merge::max ? -math::infinity<T>() : math::infinity<T>();
  }
}

constexpr int chunk_entries = 8;

/// A thread takes one chunk of sorted entries, for one pack of columns. It merges each run of equal keys into the
/// table, except a run that began in an earlier chunk, whose total it leaves as an entry for the next pass. So no two
/// threads touch the same element, and a frequent key is no slower than a rare one.
template <class Item, int N, Merge How>
struct ReduceRuns {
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
    const Pack<W, N> nothing = make_pack<N>([](int) { return neutral<How, W>(); });
    Pack<W, N> total = nothing;
    const auto merge = [&](const Pack<W, N>& more) {
      total = make_pack<N>([&](int j) { return merged<How>(total[j], more[j]); });
    };
    FG_UNROLL
    for (int k = 0; k < chunk_entries; ++k) {
      if (keys[k] == nowhere) continue;
      merge(fetched[k].values());
      if (keys[k + 1] == keys[k]) continue;
      if (keys[k] != continued) merge(load<N>(table + keys[k] + column));
      store(keys[k] == continued ? left_items + left_at + column : table + keys[k] + column, total);
      total = nothing;
    }
  }
};

template <class Item, int N, Merge How>
void reduce_runs(const View& table, const Item* items, Entries& entries, int64_t count, int64_t width) {
  using W = Wide<Item>;
  const int64_t chunks = ceil_div<int64_t>(count, chunk_entries);
  const Buffer left(Device::cuda, chunks * width * sizeof(W));
  for_each("scatter", chunks * (width / N),
           ReduceRuns<Item, N, How>{table.as<W>(), items, entries.data(), left.data<W>(), entries.spare(), count,
                                    width / N});
  entries.flip();
  if (chunks > 1) reduce_runs<W, N, How>(table, left.data<W>(), entries, chunks, width);
}

/// The sort is stable, so items with one destination keep their order.
void list_by_destination(const Pairing& pairing, Entries& entries) {
  for_each("scatter", entries.count(), ListPairs{entries.data(), pairing});
  entries.sort_rows(entries.count());
}

template <class Item, int N, Merge How = Merge::add>
void merge_in_order(const Pairing& pairing, const View& table, const View& items, int64_t width) {
  Entries entries(items.numel() / width);
  list_by_destination(pairing, entries);
  reduce_runs<Item, N, How>(table, items.as<Item>(), entries, entries.count(), width);
}

/// How many neighbours in a row share an index, and so an entry.
int64_t shared_width(const IndexArgs& args) {
  const bool whole_rows = args.dim < args.items.shape.size() - 1 && args.index.strides.back() == 0 &&
                          args.table.strides.back() == 1 && args.items.strides.back() == 1;
  return whole_rows ? args.items.shape.back() : 1;
}

Pairing pair_shared(const IndexArgs& args) { return pair_columns(args, args.items.shape.back() / shared_width(args)); }

void replace(const IndexArgs& args) {
  const int64_t width = shared_width(args);
  Entries entries(args.items.numel() / width);
  list_by_destination(pair_shared(args), entries);
  for_each(args.moves ? "gather" : "scatter", args.items.numel(),
           Replace{entries.data(), entries.count(), width, elements(args.items), elements(args.table), args.moves});
}

template <Merge How>
void merge_sorted(const IndexArgs& args) {
  with_wide_type(args.table.dtype, [&](auto type) {
    merge_in_order<decltype(type), 1, How>(pair_shared(args), args.table, args.items, shared_width(args));
  });
}

}  // namespace

void CudaBackend::gather(const IndexArgs& args) {
  if (args.items.numel() == 0) return;
  if (args.moves) return replace(args);
  if (chooses_packs(args)) return gather_packs(args);
  for_each("gather", args.items.numel(), Gather{pair_elements(args), elements(args.items), elements(args.table)});
}

void CudaBackend::scatter(const IndexArgs& args) {
  if (args.items.numel() == 0) return;
  if (args.merge == Merge::replace) return replace(args);
  if (args.merge == Merge::multiply) return merge_sorted<Merge::multiply>(args);
  if (args.merge == Merge::max) return merge_sorted<Merge::max>(args);
  if (args.merge == Merge::min) return merge_sorted<Merge::min>(args);
  if (chooses_packs(args)) {
    constexpr int each = 4;
    const int64_t width = args.items.shape.back();
    if (deterministic()) return merge_in_order<float, pack_size>(pair_columns(args, 1), args.table, args.items, width);
    return for_each("scatter", args.items.numel() / each,
                    AddAtomically<float, each>{pair_columns(args, width / each), args.table.as<float>(),
                                               args.items.as<float>(), width / each});
  }
  const Pairing pairing = pair_elements(args);
  with_wide_type(args.table.dtype, [&](auto type) {
    using T = decltype(type);
    if (deterministic()) return merge_in_order<T, 1>(pairing, args.table, args.items, 1);
    for_each("scatter", args.items.numel(), AddAtomically<T, 1>{pairing, args.table.as<T>(), args.items.as<T>()});
  });
}

void CudaBackend::gather_rows(const RowsArgs& args) { gather_packs(by_element(args)); }

void CudaBackend::scatter_add_rows(const RowsArgs& args) {
  if (args.items.numel() == 0) return;
  with_packs(args.items.dtype, in_packs({args.table, args.items}), [&](auto type, auto n) {
    merge_in_order<decltype(type), n>(pair_columns(by_element(args), 1), args.table, args.items, args.items.shape[1]);
  });
}

}  // namespace flashgrad::detail::cuda
