#include "../sampler.h"

#include <cmath>

#include "../data/corpus.h"
#include "../data/hash.h"
#include "../data/items.h"
#include "../data/token_encoder.h"
#include "../util/strings.h"
#include "generation.h"

namespace flashgrad::gpt::detail {

std::vector<int64_t> prompt_ids(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt) {
  if (tokenizer.size() != model.config().vocabulary)
    fail("generate: the tokenizer has {} tokens, but the model has {}", tokenizer.size(), model.config().vocabulary);
  std::vector<int64_t> ids = tokenizer.encode(prompt, "the prompt");
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  if (bpe != nullptr && bpe->last) ids.pop_back();  // the text goes on
  const bool has_start = bpe != nullptr && bpe->first;
  if (ids.empty() || (tokenizer.start_of_text() && !has_start)) ids.insert(ids.begin(), opening_token(tokenizer));
  return ids;
}

}  // namespace flashgrad::gpt::detail

namespace flashgrad::gpt {

void SampleOptions::check() const {
  if (tokens < 0) fail("--tokens must be 0 or more, not {}", tokens);
  if (!std::isfinite(temperature) || temperature < 0)
    fail("--temperature must be 0 or more, and finite, not {}", temperature);
  if (top_k < 0) fail("--top-k must be 0 (for all tokens) or more, not {}", top_k);
  if (std::isnan(top_p) || top_p <= 0 || top_p > 1) fail("--top-p must be above 0 and at most 1, not {}", top_p);
  if (!std::isfinite(repetition_penalty) || repetition_penalty <= 0)
    fail("--repetition-penalty must be above 0, and finite, not {}", repetition_penalty);
  if (std::find(stop.begin(), stop.end(), "") != stop.end()) throw Error("--stop must not be empty");
}

std::vector<int64_t> generate_ids(const LanguageModel& model, std::vector<int64_t> prompt, const SampleOptions& options,
                                  const std::function<bool(int64_t)>& sink) {
  std::vector<int64_t> generated;
  detail::RowSampler(model).generate({{std::move(prompt)}, {options.seed}}, options, [&](size_t /*row*/, int64_t id) {
    generated.push_back(id);
    return !sink || sink(id);
  });
  return generated;
}

std::string generate(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt,
                     const SampleOptions& options, const TextSink& sink) {
  detail::TextStream stream(tokenizer.reads_bytes(), options.stop, sink);
  generate_ids(model, detail::prompt_ids(model, tokenizer, prompt), options,
               [&](int64_t id) { return !tokenizer.is_end(id) && stream.add(tokenizer.token(id)); });
  return stream.finish();
}

}  // namespace flashgrad::gpt

namespace flashgrad::gpt::detail {

ItemSampler::ItemSampler(const LanguageModel& model, const Tokenizer& tokenizer, std::string prompt,
                         SampleOptions options, const Tensor& first_tokens)
    : model_(model),
      tokenizer_(tokenizer),
      prompt_(std::move(prompt)),
      prompt_ids_(prompt_ids(model, tokenizer, prompt_)),
      options_(std::move(options)) {
  if (!prompt_.empty() || !first_tokens.defined() || first_tokens.numel() != tokenizer.size()) return;
  prompt_ids_.clear();
  for (const float count : first_tokens.to_vector<float>()) first_logits_.push_back(std::log(count));
}

std::vector<SampledItem> ItemSampler::next(int64_t count, const std::function<bool()>& interrupted) {
  const ModelConfig& config = model_.config();
  const int64_t batch = generation_batch(config, std::ssize(prompt_ids_) + std::min(options_.tokens, config.context));
  std::vector<SampledItem> items(std::min(count, batch), {.whole = false});

  RowsToGenerate request{.prompts = std::vector(items.size(), prompt_ids_),
                         .never_first = prompt_.empty() ? tokenizer_.end_of_text() : std::nullopt,
                         .first_logits = first_logits_};
  std::vector<TextStream> streams;
  while (streams.size() < items.size()) {
    request.seeds.push_back(scrambled(scrambled(options_.seed) + drawn_++));
    streams.emplace_back(tokenizer_.reads_bytes(), options_.stop, nullptr);
  }
  RowSampler(model_).generate(std::move(request), options_, [&](size_t row, int64_t id) {
    if (prompt_ids_.empty() && items[row].counted_bytes == 0) items[row].counted_bytes = tokenizer_.token(id).size();
    items[row].whole = tokenizer_.is_end(id) || !streams[row].add(tokenizer_.token(id));
    return !items[row].whole && !(interrupted && interrupted());
  });

  const size_t starts = tokenizer_.start_of_text() ? 1 : 0;
  const std::string spelled =
      prompt_.empty() ? ""
                      : without_prefix_space(tokenizer_, tokenizer_.decode(std::span(prompt_ids_).subspan(starts)));
  for (size_t row = 0; row < items.size(); ++row) {
    std::string rest = streams[row].finish();
    const size_t written = rest.size();
    if (prompt_.empty()) rest = without_prefix_space(tokenizer_, rest);
    items[row].counted_bytes -= std::min(items[row].counted_bytes, written - rest.size());
    items[row].text = prompt_ + rest;
    items[row].hash = item_hash(spelled + rest);
  }
  return items;
}

std::string ItemJoiner::join(std::span<const SampledItem> items) {
  has_lines_ = has_lines_ ||
               std::ranges::any_of(items, [](const auto& item) { return item.text.find('\n') != std::string::npos; });
  std::string text;
  for (const SampledItem& item : items) {
    if (std::exchange(has_begun_, true) && has_lines_) text += "---\n";
    text += item.text + "\n";
  }
  return text;
}

bool is_among(const SampledItem& item, const Tensor& hashes) {
  return std::ranges::binary_search(hashes.span<const int64_t>(), item.hash);
}

}  // namespace flashgrad::gpt::detail
