#include <bit>
#include <numeric>
#include <utility>

#include "../backend/backend.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

/// An unsigned number that orders as the value does, with NaN last and both zeros alike.
template <class T>
auto ordered_bits(T value) {
  using Bits = std::conditional_t<same_type<T, float>, uint32_t, uint64_t>;
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto bits = std::bit_cast<Bits>(static_cast<T>(value + 0));
  if constexpr (same_type<T, int64_t>) {
    return static_cast<Bits>(bits ^ sign);
  } else {
    return value != value ? ~Bits{0} : (bits & sign) != 0 ? ~bits : bits | sign;
  }
}

/// A stable sort of `n` entries by `bytes` bytes from bit `lowest` up. Returns which of the two arrays then holds them.
template <int bytes>
uint64_t* sort_by_bytes(uint64_t* from, uint64_t* to, int64_t n, int lowest) {
  int64_t starts[bytes][256] = {};
  for (int64_t i = 0; i < n; ++i) {
    const uint64_t digits = from[i] >> lowest;
    for (int byte = 0; byte < bytes; ++byte) ++starts[byte][digits >> 8 * byte & 255];
  }
  for (int byte = 0; byte < bytes; ++byte) {
    const auto digit = [shift = lowest + 8 * byte](uint64_t entry) { return entry >> shift & 255; };
    int64_t* start = starts[byte];
    if (start[digit(from[0])] == n) continue;
    std::exclusive_scan(start, start + 256, start, int64_t{0});
    for (int64_t i = 0; i < n; ++i) {
      const uint64_t entry = from[i];
      to[start[digit(entry)]++] = entry;
    }
    std::swap(from, to);
  }
  return from;
}

template <class T>
class Sorter {
  using Key = decltype(ordered_bits(T{}));
  static constexpr int64_t most_inserted = 128, most_cached = 32768;

 public:
  explicit Sorter(const SortArgs& args) : args_(args) {}

  void run(int64_t row) {
    const T* values = rows_.read(row);
    const Key flip = args_.descending ? ~Key{0} : 0;
    Key* keys = keys_.data<Key>();
    for (int64_t i = 0, n = n_; i < n; ++i) keys[i] = ordered_bits(values[i]) ^ flip;
    const int64_t needed = std::min(args_.needed, n_);
    int64_t* positions = args_.positions.as<int64_t>() + row * n_;
    if (n_ > 32 && (needed > most_inserted || needed * needed > n_)) return by_radix(positions);
    if (needed > 0) by_insertion(needed, positions);
  }

 private:
  /// For a small top-k: most keys are rejected by one comparison with the last of those that are kept.
  void by_insertion(int64_t needed, int64_t* positions) const {
    Key kept[most_inserted];
    const Key* keys = keys_.data<Key>();
    for (int64_t i = 0, n = n_; i < n; ++i) {
      if (i >= needed && keys[i] >= kept[needed - 1]) continue;
      int64_t at = std::min(i, needed - 1);
      for (; at > 0 && kept[at - 1] > keys[i]; --at) kept[at] = kept[at - 1], positions[at] = positions[at - 1];
      kept[at] = keys[i], positions[at] = i;
    }
  }

  /// A radix sort. An entry holds the leading bits in which keys differ, and then the position. Entries are sorted by
  /// those bits, a byte at a time from the lowest. A long row is first split by the highest, so that each share stays
  /// in the cache.
  void by_radix(int64_t* positions) {
    const int64_t n = n_;
    const Key* keys = keys_.data<Key>();
    Key differing = 0;
    for (int64_t i = 0; i < n; ++i) differing |= keys[i] ^ keys[0];
    const int lowest = position_bits_, width = static_cast<int>(std::bit_width(differing));
    const int dropped = std::max(width - (64 - lowest), 0);
    auto *entries = reinterpret_cast<uint64_t*>(positions), *other = entries_.data<uint64_t>();
    for (int64_t i = 0; i < n; ++i) entries[i] = uint64_t{keys[i]} >> dropped << lowest | i;
    if (n <= most_cached) return finish(sort_by_bytes<4>(entries, other, n, lowest), n, dropped > 0, positions);

    const int highest = lowest + std::max(width - dropped - 8, 0);
    if (sort_by_bytes<1>(entries, other, n, highest) == other) std::swap(entries, other);
    int64_t starts[257];
    for (uint64_t digit = 0; digit <= 256; ++digit) {
      const auto is_before = [=](uint64_t entry) { return (entry >> highest & 255) < digit; };
      starts[digit] = std::partition_point(entries, entries + n, is_before) - entries;
    }
    const int parts = args_.in.shape[0] == 1 ? part_count(n, 8) : 1;  // several rows are already parallel
    parallel_parts(parts, [&](int part) {
      for (int digit = 0; digit < 256; ++digit) {
        const int64_t first = starts[digit], count = starts[digit + 1] - first;
        if (count == 0 || first * parts / n != part) continue;
        finish(sort_by_bytes<3>(entries + first, other + first, count, lowest), count, dropped > 0, positions + first);
      }
    });
  }

  /// Writes the positions of the entries in `sorted`, which may be the same array. Ties are broken by the whole keys.
  void finish(uint64_t* sorted, int64_t count, bool keys_were_cut, int64_t* positions) const {
    const uint64_t position = (uint64_t{1} << position_bits_) - 1;
    const auto ties = [=](uint64_t a, uint64_t b) { return (a ^ b) <= position; };
    const auto whole = [=, keys = keys_.data<Key>()](uint64_t entry) {
      return std::pair(keys[entry & position], entry);
    };
    for (uint64_t *first = sorted, *end = sorted + count; keys_were_cut && first != end;) {
      first = std::adjacent_find(first, end, ties);
      uint64_t* last = std::find_if_not(first, end, [=](uint64_t entry) { return ties(*first, entry); });
      std::ranges::sort(first, last, {}, whole);
      first = last;
    }
    for (int64_t i = 0; i < count; ++i) positions[i] = static_cast<int64_t>(sorted[i] & position);
  }

  const SortArgs& args_;
  const int64_t n_ = args_.in.shape[1];
  const int position_bits_ = std::max(static_cast<int>(std::bit_width(static_cast<uint64_t>(n_))), 32);
  Rows<T> rows_{args_.in, n_};
  Buffer keys_{Device::cpu, n_ * sizeof(Key)}, entries_{Device::cpu, n_ * sizeof(uint64_t)};
};

}  // namespace

void CpuBackend::sort(const SortArgs& args) {
  with_wide_type(args.in.dtype, [&]<class T>(T) {
    parallel_for(args.in.shape[0], 8 * args.in.shape[1], [&](int64_t begin, int64_t end) {
      Sorter<T> sorter(args);
      for (int64_t row = begin; row < end; ++row) sorter.run(row);
    });
  });
}

}  // namespace flashgrad::detail::cpu
