#include "entries.h"
#include "grid.h"
#include "warp.h"

namespace flashgrad::detail::cuda {
namespace {

constexpr int64_t largest_key = 0x7FFFFFFFFFFFFFFF;

/// Sorts the runs that rows are cut into, with a bitonic network that has a thread for each entry. A row is padded to
/// whole runs. Ties go to the earlier entry, so the sort is stable and the padding stays last.
struct SortRuns : KernelOf<1024> {
  struct Held {
    int64_t key;
    int origin;  ///< the thread that read it
  };
  struct Shared {
    Pack<int64_t, threads> keys;
    Pack<int, threads> origins;
  };
  Entry* out;
  const Entry* in;
  int64_t rows, n;
  Divisor padded_n;
  int run;  ///< a power of two, up to `threads`

  /// Which entry a thread of this block reads and writes, or -1 for padding.
  FG_DEVICE int64_t entry_of(int thread) const {
    const int64_t i = int64_t{block_index()} * threads + thread;
    return i / padded_n < rows && i % padded_n < n ? i / padded_n * n + i % padded_n : -1;
  }

  /// Returns what the thread `thread_index() ^ mask` holds.
  static FG_DEVICE Held exchange(Held own, int mask) {
    if (mask < warp_size) return {shuffle_xor(own.key, mask), shuffle_xor(own.origin, mask)};
    auto& shared = shared_memory<Shared>();
    sync_block();  // the previous exchange has been read
    shared.keys[thread_index()] = own.key;
    shared.origins[thread_index()] = own.origin;
    sync_block();
    return {shared.keys[thread_index() ^ mask], shared.origins[thread_index() ^ mask]};
  }

  FG_DEVICE void operator()() const {
    const int64_t entry = entry_of(thread_index());
    Held own = {entry < 0 ? largest_key : in[entry].key, thread_index()};
    FG_UNROLL
    for (int half = 1; half < threads; half *= 2) {
      if (half >= run) break;
      FG_UNROLL
      for (int distance = half; distance > 0; distance /= 2) {
        // The first step of a merge mirrors the upper half, so that the lower thread always keeps the lesser.
        const Held other = exchange(own, distance == half ? 2 * half - 1 : distance);
        const bool is_less = other.key == own.key ? other.origin < own.origin : other.key < own.key;
        if (is_less == ((thread_index() & distance) == 0)) own = other;
      }
    }
    if (entry >= 0) out[entry] = in[entry_of(own.origin)];
  }
};

/// Merges sorted runs, `fan_in` at a time. An entry's place is the number of entries that go before it, which binary
/// searches of the other runs count. Ties go to the earlier run, so the sort is stable.
/// A search is a chain of dependent loads, so each has a thread: a block takes an entry for each lane, and a run for
/// each warp.
struct MergeRuns : KernelOf<16 * warp_size> {
  static constexpr int fan_in = threads / warp_size;
  using Counts = Pack<Pack<int64_t, warp_size>, fan_in>;
  Entry* out;
  const Entry* in;
  int64_t count, n, run;  ///< `run` is a power of two

  FG_DEVICE void operator()() const {
    const int64_t i = int64_t{block_index()} * warp_size + lane_index();
    const bool exists = i < count;
    const Entry entry = in[exists ? i : 0];
    const int64_t column = i % n;
    const int64_t own = i - (column & (run - 1));
    const int64_t group = i - (column & (run * fan_in - 1));
    const int64_t start = group + warp_index() * run;
    const int64_t left_in_row = i - column + n - start;
    const int64_t length = left_in_row < run ? left_in_row : run;

    // The search finds its count a bit at a time.
    int64_t before = start == own ? i - own : 0;
    for (int64_t step = exists && start != own && length > 0 ? run : 0; step > 0; step /= 2) {
      if (before + step > length) continue;
      const int64_t key = in[start + before + step - 1].key;
      if (key < entry.key || (key == entry.key && start < own)) before += step;
    }
    auto& counts = shared_memory<Counts>();
    counts[warp_index()][lane_index()] = before;
    sync_block();
    if (warp_index() != 0 || !exists) return;
    int64_t place = group;
    FG_UNROLL
    for (int r = 0; r < fan_in; ++r) place += counts[r][lane_index()];
    out[place] = entry;
  }
};

/// Makes integer keys that are ordered as the values are.
struct SortKeys {
  Entry* out;
  Elements in;
  int64_t n;
  bool floating, descending;

  FG_DEVICE void operator()(int64_t i) const {
    int64_t key = 0;
    if (floating) {
      const auto value = in.read<double>(i);
      const auto bits = bit_cast<int64_t>(value);
      key = value != value ? largest_key : bits < 0 ? -(bits & largest_key) : bits;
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

}  // namespace

void Entries::sort_rows(int64_t n) {
  const int first_run = threads_for(n, SortRuns::threads);
  const int64_t rows = count_ / n;
  const int64_t padded_n = ceil_div<int64_t>(n, first_run) * first_run;
  launch("sort", ceil_div<int64_t>(rows * padded_n, SortRuns::threads),
         SortRuns{{}, spare(), data(), rows, n, Divisor(padded_n), first_run}, sizeof(SortRuns::Shared));
  flip();
  for (int64_t run = first_run; run < n; run *= MergeRuns::fan_in) {
    launch("sort", ceil_div<int64_t>(count_, warp_size), MergeRuns{{}, spare(), data(), count_, n, run},
           sizeof(MergeRuns::Counts));
    flip();
  }
}

void CudaBackend::sort(const SortArgs& args) {
  if (args.in.numel() == 0) return;
  const int64_t n = args.in.shape[1];
  Entries entries(args.in.numel());
  for_each("sort", entries.count(),
           SortKeys{entries.data(), elements(args.in), n, is_floating(args.in.dtype), args.descending});
  entries.sort_rows(n);
  for_each("sort", entries.count(), Payloads{args.positions.as<int64_t>(), entries.data()});
}

}  // namespace flashgrad::detail::cuda
