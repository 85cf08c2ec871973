#include <bit>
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

template <class T>
class Sorter {
  using Key = decltype(ordered_bits(T{}));
  static constexpr int64_t most_inserted = 128;

 public:
  explicit Sorter(const SortArgs& args) : args_(args) {}

  void run(int64_t row) {
    const T* values = rows_.read(row);
    const Key flip = args_.descending ? ~Key{0} : 0;
    for (int64_t i = 0; i < n_; ++i) keys_[i] = ordered_bits(values[i]) ^ flip;
    const int64_t needed = std::min(args_.needed, n_);
    int64_t* positions = args_.positions.as<int64_t>() + row * n_;
    if (n_ > 32 && (needed > most_inserted || needed * needed > n_)) return by_radix(positions);
    if (needed > 0) by_insertion(needed, positions);
  }

 private:
  /// Most keys lose at once to the last of those that are kept.
  void by_insertion(int64_t needed, int64_t* positions) const {
    Key kept[most_inserted];
    const Key* keys = keys_.data();
    for (int64_t i = 0, n = n_; i < n; ++i) {
      if (i >= needed && keys[i] >= kept[needed - 1]) continue;
      int64_t at = std::min(i, needed - 1);
      for (; at > 0 && kept[at - 1] > keys[i]; --at) kept[at] = kept[at - 1], positions[at] = positions[at - 1];
      kept[at] = keys[i], positions[at] = i;
    }
  }

  /// An entry is the leading bits in which keys differ, and then the position. Entries are sorted by those bits, a byte
  /// at a time from the lowest, and the few that tie by their whole keys.
  void by_radix(int64_t* positions) {
    const int64_t n = n_;
    const Key* keys = keys_.data();
    Key differing = 0;
    for (int64_t i = 0; i < n; ++i) differing |= keys[i] ^ keys[0];
    const int position_bits = std::max(static_cast<int>(std::bit_width(static_cast<uint64_t>(n))), 32);
    const int dropped = std::max(static_cast<int>(std::bit_width(differing)) - (64 - position_bits), 0);

    entries_.resize(2 * n);
    uint64_t *from = entries_.data(), *to = from + n;
    int64_t starts[4][256] = {};
    const auto digit = [=](uint64_t entry, int byte) { return entry >> position_bits >> 8 * byte & 255; };
    for (int64_t i = 0; i < n; ++i) {
      from[i] = uint64_t{keys[i]} >> dropped << position_bits | i;
      for (int byte = 0; byte < 4; ++byte) ++starts[byte][digit(from[i], byte)];
    }
    for (int byte = 0; byte < 4; ++byte) {
      int64_t* start = starts[byte];
      if (start[digit(from[0], byte)] == n) continue;
      for (int64_t value = 0, total = 0; value < 256; ++value) total += std::exchange(start[value], total);
      for (int64_t i = 0; i < n; ++i) to[start[digit(from[i], byte)]++] = from[i];
      std::swap(from, to);
    }
    for (int64_t i = 0; i < n; ++i) positions[i] = static_cast<int64_t>(from[i] & ((uint64_t{1} << position_bits) - 1));
    const auto is_before = [=](int64_t a, int64_t b) { return std::pair(keys[a], a) < std::pair(keys[b], b); };
    for (int64_t first = 0, end = 1; first < n && dropped > 0; first = end++) {
      while (end < n && (from[end] ^ from[first]) >> position_bits == 0) ++end;
      if (end - first > 1) std::sort(positions + first, positions + end, is_before);
    }
  }

  const SortArgs& args_;
  const int64_t n_ = args_.in.shape[1];
  Rows<T> rows_{args_.in, n_};
  std::vector<Key> keys_ = std::vector<Key>(n_);
  std::vector<uint64_t> entries_;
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
