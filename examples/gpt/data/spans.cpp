#include "spans.h"

#include <algorithm>
#include <bit>

namespace flashgrad::gpt::detail {
namespace {

/// Of so many spans, one in this many is kept, so that a few million remain. A span's own hash decides, so equal spans
/// are kept or dropped together. It is a power of two.
uint64_t sampling_rate(int64_t spans) { return std::bit_ceil(static_cast<uint64_t>(spans >> 22) + 1); }

/// Calls `visit(hash, end)` for one in `rate` of the spans that lie wholly within a range.
template <class Visit>
void for_each_span_within(const Text& text, const CharacterRanges& ranges, uint64_t rate, Visit visit) {
  auto range = ranges.begin();
  for_each_span(text, [&](int64_t position, char32_t /*character*/, uint64_t hash) {
    if ((hash & (rate - 1)) != 0) return;
    while (range != ranges.end() && range->end <= position) ++range;
    if (range != ranges.end() && position + 1 - span_length >= range->begin) visit(hash, position + 1);
  });
}

void sort_and_drop_repeats(std::vector<uint64_t>& hashes) {
  std::ranges::sort(hashes);
  hashes.erase(std::unique(hashes.begin(), hashes.end()), hashes.end());
}

}  // namespace

int64_t total_length(const CharacterRanges& ranges) {
  int64_t total = 0;
  for (const auto& [begin, end] : ranges) total += end - begin;
  return total;
}

CharacterRanges without(const CharacterRanges& ranges, const CharacterRanges& removed) {
  CharacterRanges left;
  auto next = removed.begin();
  for (auto [begin, end] : ranges) {
    for (; next != removed.end() && next->begin < end; ++next) {
      if (next->begin > begin) left.push_back({begin, next->begin});
      begin = std::max(begin, next->end);
      if (next->end > end) break;  // It reaches into the next range too.
    }
    if (begin < end) left.push_back({begin, end});
  }
  return left;
}

int64_t distinct_length(const Text& text) {
  const uint64_t rate = std::max<uint64_t>(sampling_rate(text.size()), 16);
  std::vector<uint64_t> hashes;
  for_each_span_within(text, {{0, text.size()}}, rate, [&](uint64_t hash, int64_t /*end*/) {
    if (hashes.empty() || hashes.back() != hash) hashes.push_back(hash);
  });
  sort_and_drop_repeats(hashes);
  return static_cast<int64_t>(hashes.size() * rate);
}

CharacterRanges repeated_parts(const Text& text, const CharacterRanges& ranges, const Text& other,
                               const CharacterRanges& other_ranges) {
  const uint64_t rate = sampling_rate(total_length(ranges));
  std::vector<std::pair<uint64_t, int64_t>> spans;
  for_each_span_within(text, ranges, rate, [&](uint64_t hash, int64_t end) { spans.emplace_back(hash, end); });
  std::ranges::sort(spans);

  // One bit rules out most of the other text's spans, without a search.
  std::vector<bool> may_occur(std::bit_ceil(32 * spans.size() + 1));
  const auto bit_of = [mask = may_occur.size() - 1](uint64_t hash) { return (hash >> 24) & mask; };
  for (const auto& [hash, end] : spans) may_occur[bit_of(hash)] = true;
  std::vector<int64_t> ends;
  for_each_span_within(other, other_ranges, rate, [&](uint64_t hash, int64_t /*end*/) {
    if (!may_occur[bit_of(hash)]) return;
    auto found = std::ranges::lower_bound(spans, hash, {}, [](const auto& span) { return span.first; });
    for (; found != spans.end() && found->first == hash && found->second > 0; ++found)
      ends.push_back(std::exchange(found->second, 0));
  });

  // Where only some spans were looked at, a repeat may reach as far as the next that was.
  const auto margin = static_cast<int64_t>(8 * (rate - 1));
  std::ranges::sort(ends);
  CharacterRanges repeats;
  for (const int64_t end : ends) {
    const CharacterRange around{end - span_length - margin, end + margin};
    if (repeats.empty() || repeats.back().end < around.begin) repeats.push_back(around);
    repeats.back().end = around.end;
  }
  return without(ranges, without(ranges, repeats));
}

}  // namespace flashgrad::gpt::detail
