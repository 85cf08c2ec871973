#include "entries.h"
#include "grid.h"

namespace flashgrad::detail::cuda {
namespace {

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

}  // namespace

void Entries::sort_rows(int64_t n) {
  for (int64_t run = 1; run < n; run *= MergeRuns::fan_in) {
    for_each("sort", count_, MergeRuns{spare(), data(), n, run});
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
