#include "../item_sampler.h"

#include "../text/hash.h"
#include "../text/items.h"
#include "../text/text_stream.h"
#include "generation.h"

namespace flashgrad::gpt::detail {

ItemSampler::ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt,
                         SampleOptions options)
    : model_(model),
      tokenizer_(tokenizer),
      prompt_(std::move(prompt)),
      prompt_ids_(prompt_ids(model, tokenizer, prompt_)),
      options_(std::move(options)) {}

std::vector<SampledItem> ItemSampler::next(int64_t count) {
  // As many rows at once as keep the cache and the logits within some hundred megabytes.
  const ModelConfig& m = model_.config();
  const int64_t length = std::min(m.context, std::ssize(prompt_ids_) + std::min(options_.tokens, m.context));
  const int64_t batch = std::clamp<int64_t>((1 << 25) / (m.layers * m.width * length + m.vocabulary), 1, 512);
  std::vector<SampledItem> items(count);
  for (int64_t first = 0; first < count; first += batch)
    draw(std::span(items).subspan(first, std::min(batch, count - first)));
  return items;
}

void ItemSampler::draw(std::span<SampledItem> items) {
  RowsToGenerate request{.prompt = prompt_ids_,
                         .never_first = prompt_.empty() ? tokenizer_.end_of_text() : std::nullopt};
  std::vector<TextStream> streams;
  for (SampledItem& item : items) {
    item.whole = false;
    request.seeds.push_back(scrambled(scrambled(options_.seed) + drawn_++));
    streams.emplace_back(tokenizer_.encoding_for() == Encoding::bytes, options_.stop, nullptr);
  }
  generate_rows(model_, std::move(request), options_, [&](size_t row, int64_t id) {
    items[row].whole = tokenizer_.is_end(id) || !streams[row].add(tokenizer_.token(id));
    return !items[row].whole;
  });
  for (size_t row = 0; row < items.size(); ++row) items[row].text = prompt_ + streams[row].finish();
}

std::string join_items(std::span<const SampledItem> items) {
  const bool has_lines =
      std::ranges::any_of(items, [](const auto& item) { return item.text.find('\n') != std::string::npos; });
  std::string text;
  for (const SampledItem& item : items) text += (has_lines && !text.empty() ? "---\n" : "") + item.text + "\n";
  return text;
}

bool is_among(const std::string& text, const Tensor& hashes) {
  return std::ranges::binary_search(hashes.span<const int64_t>(), item_hash(text));
}

}  // namespace flashgrad::gpt::detail
