#include "../sampler.h"

#include <flashgrad/autograd/fusion.h>
#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/creation.h>

#include <cmath>
#include <numeric>
#include <random>

#include "../data/corpus.h"
#include "../data/hash.h"
#include "../data/items.h"
#include "../data/token_encoder.h"
#include "../util/strings.h"
#include "generation.h"

namespace flashgrad::gpt::detail {
namespace {

struct GrowingRow {
  size_t index;
  std::mt19937_64 random;
  std::vector<int64_t> window;
  bool ended = false;

  /// The standard fixes the engine's numbers but not a distribution's, so the top 53 bits are scaled here.
  double uniform() { return static_cast<double>(random() >> 11) * 0x1p-53; }
};

void keep_latest(std::vector<int64_t>& window, int64_t count) {
  if (std::ssize(window) > count) window.erase(window.begin(), window.end() - count);
}

}  // namespace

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

void RowSampler::generate(RowsToGenerate request, const SampleOptions& options, const RowSink& sink) {
  const LanguageModel& model = model_;
  options.check();
  if (request.prompts[0].empty() && request.first_logits.empty())
    throw Error("generate_ids: the prompt needs at least one token");
  if (model.training()) throw Error("generate: the model is in training mode; call its eval() first");

  const NoGrad no_grad;
  const int64_t context = model.config().context;
  size_t shortest = context;
  for (std::vector<int64_t>& prompt : request.prompts) {
    keep_latest(prompt, context);
    shortest = std::min(shortest, prompt.size());
  }
  std::vector<GrowingRow> rows;
  rows.reserve(request.seeds.size());
  for (const uint64_t seed : request.seeds) {
    const std::vector<int64_t>& prompt = request.prompts[rows.size()];
    rows.push_back({rows.size(), std::mt19937_64(seed), {prompt.begin(), prompt.begin() + shortest}});
  }
  KvCache cache;
  for (size_t place = shortest; options.tokens > 0 && !rows.empty(); ++place) {
    if (std::ssize(rows[0].window) > context) {
      // Sliding by one would move every position, and so cost a whole pass for each token.
      for (GrowingRow& row : rows) keep_latest(row.window, (context + 1) / 2);
      cache.clear();
    }
    std::vector<int64_t> unseen;
    for (const GrowingRow& row : rows) unseen.insert(unseen.end(), row.window.begin() + cache.length, row.window.end());
    std::vector<float> all_logits;
    if (!unseen.empty()) {
      const Tensor ids = tensor(unseen, {std::ssize(rows), -1}, {.device = model.device()});
      const Fusion fusion;
      all_logits = model.next_logits(ids, options.cache ? &cache : nullptr).to_vector<float>();
    }

    const size_t vocabulary = all_logits.size() / rows.size();
    for (size_t i = 0; i < rows.size(); ++i) {
      GrowingRow& row = rows[i];
      const std::span logits =
          unseen.empty() ? std::span(request.first_logits) : std::span(all_logits).subspan(i * vocabulary, vocabulary);
      const std::vector<int64_t>& prompt = request.prompts[row.index];
      if (place < prompt.size()) {
        row.window.push_back(prompt[place]);
        continue;
      }
      const auto made = static_cast<int64_t>(place - prompt.size());
      if (made == 0 && request.never_first) logits[*request.never_first] = -INFINITY;
      row.window.push_back(row.ended ? 0 : choose_token(logits, options, row.uniform()));
      row.ended = row.ended || !sink(row.index, row.window.back()) || made + 1 == options.tokens;
    }
    // Only the model knows its cache's layout, so the rows that go on are read again, once most have ended.
    if (4 * std::ranges::count(rows, false, &GrowingRow::ended) <= std::ssize(rows)) {
      std::erase_if(rows, [](const GrowingRow& row) { return row.ended; });
      cache = {};
    }
  }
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

int64_t choose_token(std::span<const float> logits, const SampleOptions& options, double uniform) {
  const auto best = std::max_element(logits.begin(), logits.end());
  const bool has_nan = std::any_of(logits.begin(), logits.end(), [](float logit) { return std::isnan(logit); });
  if (logits.empty() || has_nan || std::isinf(*best)) {
    throw Error(
        "cannot sample: the model's logits are not finite, so its weights are damaged or its training diverged");
  }
  if (options.temperature == 0) return best - logits.begin();

  std::vector<int64_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (options.top_k > 0 || options.top_p < 1) {
    const int64_t count = options.top_k > 0 ? std::min<int64_t>(options.top_k, std::ssize(ids)) : std::ssize(ids);
    std::partial_sort(ids.begin(), ids.begin() + count, ids.end(),
                      [&](int64_t a, int64_t b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
    ids.resize(count);
  }

  std::vector<double> sums(ids.size());
  double total = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    total += std::exp((double{logits[ids[i]]} - *best) / options.temperature);
    sums[i] = total;
  }
  const auto last = std::lower_bound(sums.begin(), sums.end(), options.top_p * total);
  return ids[std::upper_bound(sums.begin(), last, uniform * *last) - sums.begin()];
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
  // As many rows at once as keep the cache and the logits within some hundred megabytes.
  const ModelConfig& m = model_.config();
  const int64_t length = std::min(m.context, std::ssize(prompt_ids_) + std::min(options_.tokens, m.context));
  const int64_t batch = std::clamp<int64_t>((1 << 25) / (m.layers * m.width * length + m.vocabulary), 1, 512);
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
