#include "split.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>

#include <cmath>

#include "../text/items.h"

namespace flashgrad::gpt::detail {
namespace {

Tensor different(const std::vector<int64_t>& hashes) {
  const Tensor sorted = tensor(hashes);
  const std::span values = sorted.span<int64_t>();
  std::ranges::sort(values);
  return narrow(sorted, 0, 0, std::unique(values.begin(), values.end()) - values.begin());
}

}  // namespace

Split Split::in_blocks(int64_t characters) {
  const auto count = std::clamp<int64_t>(static_cast<int64_t>(std::sqrt(characters / 10)) / 8, 1, 1000);
  Split split;
  for (int64_t block = 1; block <= count; ++block) {
    split.cuts.push_back(characters * (10 * block - 1) / (10 * count));
    if (block < count) split.cuts.push_back(characters * block / count);
    split.validates.insert(split.validates.end(), {false, true});
  }
  return split;
}

Split Split::of_items(const Text& text) {
  const std::vector<int64_t> hashes = hash_items(text);
  Split split{.item_hashes = different(hashes)};
  const std::span sorted = split.item_hashes.span<const int64_t>();
  const int64_t highest = sorted[std::max<size_t>(sorted.size() / 10, 1) - 1];
  split.validates.reserve(hashes.size());
  for (const int64_t hash : hashes) split.validates.push_back(hash <= highest);
  return split;
}

std::vector<uint32_t> Split::side(bool validation) const {
  std::vector<uint32_t> parts;
  parts.reserve(std::count(validates.begin(), validates.end(), validation));
  for (uint32_t part = 0; part < validates.size(); ++part) {
    if (validates[part] == validation) parts.push_back(part);
  }
  return parts;
}

std::vector<int64_t> hash_items(const Text& text) {
  std::vector<int64_t> hashes;
  hashes.reserve(text.item_count());
  text.for_each_piece([&](std::u32string_view item) { hashes.push_back(item_hash(bytes_of(item, text.is_bytes()))); });
  return hashes;
}

}  // namespace flashgrad::gpt::detail
