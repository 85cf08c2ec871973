// Sorting, and reading and adding by index. Adding in a fixed order is a sort by destination, then a sum of each run.
#include "grid.h"
#include "index_error.h"

namespace flashgrad::detail::cuda {
namespace {

struct alignas(16) Entry {
  int64_t key;
  int64_t payload;
};

/// Merges sorted runs, `fan_in` at a time. An entry's place is the number of entries that go before it, which binary
/// searches of the other runs count. Ties go to the earlier run, so the sort is stable.
struct MergeRuns {
  static constexpr int fan_in = 16;
  Entry* out;
  const Entry* in;
  int64_t n, run;

  FG_DEVICE void operator()(int64_t i) const {
    const Entry entry = in[i];
    const int64_t row = i - i % n;
    const int64_t own = i - (i - row) % run;
    const int64_t group = i - (i - row) % (run * fan_in);
    // The searches advance together, so that their loads overlap. Each finds its count a bit at a time.
    int64_t before[fan_in] = {};
    for (int64_t step = run; step > 0; step /= 2) {
      FG_UNROLL
      for (int r = 0; r < fan_in; ++r) {
        const int64_t start = group + r * run;
        const int64_t count = before[r] + step;
        const bool exists = count <= run && start + count <= row + n && start != own;
        const int64_t key = in[exists ? start + count - 1 : i].key;
        if (exists && (key < entry.key || (key == entry.key && start < own))) before[r] = count;
      }
    }
    int64_t place = group + i - own;
    FG_UNROLL
    for (const auto count : before) place += count;
    out[place] = entry;
  }
};

/// Room for entries, and for as many again, which passes over them take turns to fill.
class Entries {
 public:
  explicit Entries(int64_t count) : count_(count), buffer_(Device::cuda, 2 * count * sizeof(Entry)) {}

  int64_t count() const { return count_; }
  Entry* data() const { return buffer_.data<Entry>() + (flipped_ ? count_ : 0); }
  Entry* spare() const { return buffer_.data<Entry>() + (flipped_ ? 0 : count_); }
  void flip() { flipped_ = !flipped_; }

  void sort_rows(int64_t n) {
    for (int64_t run = 1; run < n; run *= MergeRuns::fan_in) {
      for_each("sort", count_, MergeRuns{spare(), data(), n, run});
      flip();
    }
  }

 private:
  int64_t count_;
  Buffer buffer_;
  bool flipped_ = false;
};

/// Makes integer keys that are ordered as the values are.
struct SortKeys {
  Entry* out;
  Elements in;
  int64_t n;
  bool floating, descending;

  FG_DEVICE void operator()(int64_t i) const {
    constexpr int64_t magnitude = 0x7FFFFFFFFFFFFFFF;
    int64_t key = 0;
    if (floating) {
      const auto value = in.read<double>(i);
      const auto bits = bit_cast<int64_t>(value);
      key = value != value ? magnitude : bits < 0 ? -(bits & magnitude) : bits;
    } else {
      key = in.read<int64_t>(i);
    }
    out[i] = {descending ? ~key : key, i % n};
  }
};

struct Payloads {
  int64_t* out;
  const Entry* in;

  FG_DEVICE void operator()(int64_t i) const { out[i] = in[i].payload; }
};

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

/// Pairs the rows' first elements.
Pairing pair_rows(const RowsArgs& args) {
  const auto column = [](const View& view) { return View{view.data, view.dtype, {view.shape[0]}, {view.shape[1]}}; };
  return pair_elements({args.op, column(args.table), args.index, column(args.items), 0});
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

template <class W, int N>
struct GatherRows {
  Pairing pairing;
  Elements items, table;
  int64_t packs;  ///< in a row

  FG_DEVICE void operator()(int64_t i) const {
    const Entry pair = pairing(i / packs);
    const int64_t column = i % packs * N;
    if (pair.key != nowhere) items.write(pair.payload + column, table.read<W, N>(pair.key + column));
  }
};

template <class T>
struct AddAtomically {
  Pairing pairing;
  T* table;
  const T* items;

  FG_DEVICE void operator()(int64_t i) const {
    const Entry pair = pairing(i);
    if (pair.key != nowhere) atomic_add(table + pair.key, items[pair.payload]);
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

void CudaBackend::sort(const SortArgs& args) {
  if (args.in.numel() == 0) return;
  const int64_t n = args.in.shape[1];
  Entries entries(args.in.numel());
  for_each("sort", entries.count(),
           SortKeys{entries.data(), elements(args.in), n, is_floating(args.in.dtype), args.descending});
  entries.sort_rows(n);
  for_each("sort", entries.count(), Payloads{args.positions.as<int64_t>(), entries.data()});
}

void CudaBackend::gather(const IndexArgs& args) {
  for_each("gather", args.items.numel(), Gather{pair_elements(args), elements(args.items), elements(args.table)});
}

void CudaBackend::scatter_add(const IndexArgs& args) {
  if (args.items.numel() == 0) return;
  const Pairing pairing = pair_elements(args);
  with_wide_type(args.table.dtype, [&](auto type) {
    using T = decltype(type);
    if (deterministic()) return add_in_order<T, 1>(pairing, args.table, args.items, 1);
    for_each("scatter_add", args.items.numel(), AddAtomically<T>{pairing, args.table.as<T>(), args.items.as<T>()});
  });
}

void CudaBackend::gather_rows(const RowsArgs& args) {
  with_packs(args.table.dtype, in_packs({args.table, args.items}), [&](auto type, auto n) {
    for_each("gather_rows", args.items.numel() / n,
             GatherRows<Wide<decltype(type)>, n>{pair_rows(args), elements(args.items), elements(args.table),
                                                 args.items.shape[1] / n});
  });
}

void CudaBackend::scatter_add_rows(const RowsArgs& args) {
  if (args.items.numel() == 0) return;
  with_packs(args.items.dtype, in_packs({args.table, args.items}), [&](auto type, auto n) {
    add_in_order<decltype(type), n>(pair_rows(args), args.table, args.items, args.items.shape[1]);
  });
}

}  // namespace flashgrad::detail::cuda
