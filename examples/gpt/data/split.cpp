// Which tenth of a text a run validates on.
#include <flashgrad/ops/creation.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "corpus.h"
#include "hash.h"
#include "items.h"

namespace flashgrad::gpt::detail {
namespace {

// A span is 64 consecutive characters. Its rolling hash identifies a passage wherever that occurs.
constexpr int64_t span_length = 64;

/// The characters from `begin` up to `end`.
struct CharacterRange {
  int64_t begin = 0;
  int64_t end = 0;
};
/// In rising order, and apart from each other.
using CharacterRanges = std::vector<CharacterRange>;

/// Calls `visit(position, character, hash)` for each character, with the hash of the span that it ends. Stored runs
/// choose their validation text by it, so the function is part of their format.
template <class Visit>
void for_each_span(const Text& text, Visit visit) {
  constexpr uint64_t base = 0x9E3779B97F4A7C15;
  uint64_t oldest_weight = 1;
  for (int64_t i = 0; i < span_length; ++i) oldest_weight *= base;
  std::array<uint64_t, span_length> window{};
  uint64_t sum = 0;
  int64_t position = 0;
  text.for_each_piece([&](std::u32string_view piece) {
    for (const char32_t character : piece) {
      const uint64_t symbol = uint64_t{character} + 1;
      sum = sum * base + symbol - oldest_weight * std::exchange(window[position % span_length], symbol);
      visit(position++, character, scrambled(sum));
    }
  });
}

/// Keeping one span in this many leaves a few million. It is a power of two. A span's hash decides, so equal spans are
/// kept or dropped together.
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

template <class T>
void sort_and_drop_repeats(std::vector<T>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

int64_t total_length(const CharacterRanges& ranges) {
  int64_t total = 0;
  for (const auto& [begin, end] : ranges) total += end - begin;
  return total;
}

/// What is in `ranges` and not in `removed`.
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

/// About how many characters the text would have without its repeats.
int64_t distinct_length(const Text& text) {
  const uint64_t rate = std::max<uint64_t>(sampling_rate(text.size()), 16);
  std::vector<uint64_t> hashes;
  for_each_span_within(text, {{0, text.size()}}, rate, [&](uint64_t hash, int64_t /*end*/) {
    if (hashes.empty() || hashes.back() != hash) hashes.push_back(hash);
  });
  sort_and_drop_repeats(hashes);
  return static_cast<int64_t>(hashes.size() * rate);
}

/// The parts of `ranges` in `text` whose spans also occur within `other_ranges` of `other`.
CharacterRanges repeated_parts(const Text& text, const CharacterRanges& ranges, const Text& other,
                               const CharacterRanges& other_ranges) {
  const uint64_t rate = sampling_rate(total_length(ranges));
  std::vector<std::pair<uint64_t, int64_t>> spans;
  for_each_span_within(text, ranges, rate, [&](uint64_t hash, int64_t end) { spans.emplace_back(hash, end); });
  std::ranges::sort(spans);

  // A one-hash Bloom filter rules out most of the other text's spans without a search.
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

  // If the spans were subsampled, a repeat may extend beyond the ones found, so widen it.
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

constexpr int64_t shortest_block = 16;
/// A text with fewer characters than this, not counting repeats, is too short to split by content.
constexpr int64_t least_distinct_length = 320;
/// A block's start or end moves forward by up to this many characters, to fall between words.
constexpr int64_t longest_wait = 16;

/// The validation blocks. One starts every 9.5 lengths on average, and overlapping ones merge, so they cover a tenth.
CharacterRanges content_blocks(const Text& text, int64_t length) {
  const uint64_t limit = UINT64_MAX / (19 * length / 2);
  CharacterRanges blocks;
  int64_t held_until = 0;
  int64_t waited = 0;
  bool is_inside = false;
  char32_t previous = 0;
  for_each_span(text, [&](int64_t position, char32_t character, uint64_t hash) {
    // The length salts the hash, so that trying another length gives independent blocks.
    if (scrambled(hash + length) < limit) held_until = position + length;
    const bool is_between_words = std::exchange(previous, character) == '\n' || character == ' ';
    waited = (position < held_until) != is_inside ? waited + 1 : 0;
    if (waited == 0 || (!is_between_words && waited < longest_wait)) return;
    waited = 0;
    is_inside = !is_inside;
    if (is_inside) {
      blocks.push_back({position, text.size()});
    } else {
      blocks.back().end = position;
    }
  });
  return blocks;
}

/// The held-out blocks of one length, and the parts of them that the training text does not repeat.
struct ContentBlocks {
  ContentBlocks(const Text& text, int64_t length)
      : length(length),
        size(text.size()),
        held_out(content_blocks(text, length)),
        validating(without(held_out, repeated_parts(text, held_out, text, without({{0, size}}, held_out)))) {}

  double share(const CharacterRanges& ranges) const {
    return static_cast<double>(total_length(ranges)) / static_cast<double>(size);
  }

  Split split() const {
    Split split{.block_length = length};
    for (const CharacterRanges* ranges : {&held_out, &validating}) {
      for (const auto& [begin, end] : *ranges) split.cuts.insert(split.cuts.end(), {begin, end});
    }
    sort_and_drop_repeats(split.cuts);
    std::erase_if(split.cuts, [&](int64_t cut) { return cut == 0 || cut == size; });
    for (size_t part = 0; part <= split.cuts.size(); ++part) {
      const auto is_in = [first = part == 0 ? 0 : split.cuts[part - 1]](const CharacterRanges& ranges) {
        const auto range = std::ranges::upper_bound(ranges, first, {}, &CharacterRange::end);
        return range != ranges.end() && range->begin <= first;
      };
      split.held_out.push_back(is_in(held_out));
      split.repeats.push_back(is_in(held_out) && !is_in(validating));
    }
    return split;
  }

  int64_t length;
  int64_t size;
  CharacterRanges held_out;
  CharacterRanges validating;
};

}  // namespace

std::optional<Split> Split::by_content(const Text& text, int64_t block_length) {
  if (text.size() == 0) return {};
  if (block_length > 0) {
    // Another length would move the blocks onto text that was trained on, so keep this one even if it fits poorly.
    const ContentBlocks blocks(text, block_length);
    if (blocks.share(blocks.validating) >= 0.01 && blocks.share(blocks.held_out) <= 0.3) return blocks.split();
  }
  const int64_t distinct = distinct_length(text);
  if (distinct < least_distinct_length) return {};
  // The block length grows with the square root of the text without its repeats: about 256 characters for 20,000, and
  // 2,048 for a million. It shrinks until 7% to 13% is held out, and at least a quarter of that is not repeated.
  auto length = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(8 * std::sqrt(distinct / 10))));
  while (length >= shortest_block) {
    const ContentBlocks blocks(text, length);
    const double held = blocks.share(blocks.held_out);
    const bool is_a_tenth = held >= 0.07 && held <= 0.13;
    if (is_a_tenth && blocks.share(blocks.validating) >= held / 4) return blocks.split();
    // Too much is repeated: shorter blocks are more likely to be held out whole in every copy.
    length = is_a_tenth ? length / 2 : length * 7 / 8;
  }
  return {};
}

Split Split::in_blocks(int64_t characters) {
  const auto count = std::clamp<int64_t>(static_cast<int64_t>(std::sqrt(characters / 10)) / 8, 1, 1000);
  Split split;
  for (int64_t block = 1; block <= count; ++block) {
    split.cuts.push_back(characters * (10 * block - 1) / (10 * count));
    if (block < count) split.cuts.push_back(characters * block / count);
    split.held_out.insert(split.held_out.end(), {false, true});
  }
  return split;
}

Split Split::of_items(std::vector<int64_t> hashes, const Tensor& trained) {
  const Tensor different = hash_set(hashes);
  const std::span all = different.span<const int64_t>();
  const size_t wanted = std::max<size_t>(all.size() / 10, 1);
  std::vector<int64_t> chosen;
  for (size_t i = 0; i < all.size() && chosen.size() < wanted; ++i) {
    if (!trained.defined() || !std::ranges::binary_search(trained.span<const int64_t>(), all[i]))
      chosen.push_back(all[i]);
  }
  if (chosen.empty()) return of_items(std::move(hashes), {});
  Split split{.item_hashes = std::move(hashes)};
  split.held_out.reserve(split.item_hashes.size());
  for (const int64_t hash : split.item_hashes) split.held_out.push_back(std::ranges::binary_search(chosen, hash));
  return split;
}

std::vector<uint32_t> Split::side(bool validation) const {
  std::vector<uint32_t> parts;
  parts.reserve(std::count(held_out.begin(), held_out.end(), validation));
  for (uint32_t part = 0; part < held_out.size(); ++part) {
    if (held_out[part] == validation && (repeats.empty() || !repeats[part])) parts.push_back(part);
  }
  return parts;
}

double repeated_share(const Texts& texts, const Split& split) {
  const auto ranges_of = [&, &cuts = split.cuts](bool validation) {
    CharacterRanges found;
    for (const uint32_t part : split.side(validation))
      found.push_back({part == 0 ? 0 : cuts[part - 1], part == cuts.size() ? texts.main.size() : cuts[part]});
    return found;
  };
  const Text& val = texts.val ? *texts.val : texts.main;
  const CharacterRanges validated = texts.val ? CharacterRanges{{0, val.size()}} : ranges_of(true);
  return static_cast<double>(total_length(repeated_parts(val, validated, texts.main, ranges_of(false)))) /
         static_cast<double>(std::max<int64_t>(total_length(validated), 1));
}

std::vector<int64_t> hash_items(const Text& text) {
  std::vector<int64_t> hashes;
  hashes.reserve(text.item_count());
  text.for_each_piece([&](std::u32string_view item) {
    std::vector<std::u32string_view> fields = fields_of(item);
    if (fields.size() > 1) fields.pop_back();
    std::string bytes = bytes_of(fields[0], text.is_bytes());
    for (size_t i = 1; i < fields.size(); ++i) (bytes += '\0') += bytes_of(fields[i], text.is_bytes());
    hashes.push_back(item_hash(bytes));
  });
  return hashes;
}

Tensor hash_set(std::vector<int64_t> hashes, const Tensor& more) {
  if (more.defined()) std::ranges::copy(more.span<const int64_t>(), std::back_inserter(hashes));
  sort_and_drop_repeats(hashes);
  return tensor(hashes);
}

}  // namespace flashgrad::gpt::detail
