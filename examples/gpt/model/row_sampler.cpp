// The decoding loop. The latest tokens, the position, the KV cache and the RNG counters all live on the model's device,
// so on a GPU each token is one launch of a CUDA graph. The sampler watches a real step first, and falls back to eager
// steps if that needed the host, so no part has to declare anything.
//
// The GPU runs one token ahead of the host. Its extra step after a reply's end token caches that token, which a chat's
// next turn needs anyway.
#include <flashgrad/flashgrad.h>

#include <cmath>
#include <deque>
#include <typeinfo>

#include "../data/hash.h"
#include "generation.h"

namespace flashgrad::gpt::detail {
namespace {

struct GrowingRow {
  size_t index;
  uint64_t seed;
  std::vector<int64_t> text;  ///< the prompt, and then the tokens that the host has read
  int64_t prompt_length;
  bool ended = false;
};

/// Picks each row's next token, on the device. Its few ops are not fused, so that sampling needs no JIT compile.
class TokenPicker {
 public:
  /// The first token that it picks is the one at `place` in each row's text.
  TokenPicker(const std::vector<GrowingRow>& rows, int64_t place, const SampleOptions& options,
              const LanguageModel& model)
      : sampling_{options.temperature, options.top_k, options.top_p}, penalty_(options.repetition_penalty) {
    const TensorOptions on_device{.device = model.device()};
    const int64_t count = std::ssize(rows), vocabulary = model.config().vocabulary;
    std::vector<int64_t> counters = {0, 0};
    int64_t ahead = 0;
    for (const GrowingRow& row : rows) {
      // A row's draws depend on its seed and on how many tokens it has made, and not on the other rows.
      counters.push_back(static_cast<int64_t>(scrambled(row.seed) + place - row.prompt_length));
      ahead = std::max(ahead, row.prompt_length - place);
    }
    counters_ = tensor(counters, {-1}, on_device);
    position = narrow(counters_, 0, 0, 1);
    picks_ = narrow(counters_, 0, 1, 1);
    seeds_ = narrow(counters_, 0, 2, count);
    latest = empty({count}, {int64, model.device()});

    if (ahead > 0) {
      std::vector<int64_t> given(count * (ahead + 1), -1);
      for (int64_t i = 0; i < count; ++i)
        std::copy(rows[i].text.begin() + place, rows[i].text.end(), given.begin() + i * (ahead + 1));
      given_ = tensor(given, {count, -1}, on_device);
    }
    if (penalty_ != 1) {
      std::vector<uint8_t> seen(count * vocabulary);
      for (int64_t i = 0; i < count; ++i) {
        for (const int64_t id : rows[i].text) seen[i * vocabulary + id] = 1;
      }
      seen_ = to(tensor(seen, {count, -1}, on_device), boolean);
      all_ids_ = arange(vocabulary, on_device);
    }
  }

  void pick(Tensor logits) const {
    const Fusion off(false);
    if (seen_.defined()) {
      logits = to(logits, float32);
      logits = where(seen_, where(logits < 0, logits * penalty_, logits / penalty_), logits);
    }
    Tensor picked = sample_logits(logits, seeds_, sampling_);
    if (given_.defined()) {
      const Tensor given = squeeze(index_select(given_, 1, minimum(picks_, given_.size(1) - 1)), 1);
      picked = where(given < 0, picked, given);
    }
    copy_(latest, picked);
    if (seen_.defined()) copy_(seen_, seen_ || all_ids_ == unsqueeze(latest, 1));
    add_(counters_, 1);
  }

  /// The next step's input. That step may run before the host has seen a -1, so the id is clamped to a valid one.
  Tensor next_ids() const {
    const Fusion off(false);
    return unsqueeze(maximum(latest, 0), 1);
  }

  Tensor latest;    ///< [rows]; -1 where the logits were not finite
  Tensor position;  ///< of the latest tokens, within the context

 private:
  SamplingOptions sampling_;
  double penalty_;
  Tensor counters_;  ///< holds `position`, `picks_` and `seeds_`, so that one add advances them all
  Tensor picks_;
  Tensor seeds_;
  Tensor given_;  ///< by step: the rest of a longer prompt, forced instead of sampled, and then -1
  Tensor seen_;   ///< [rows, vocabulary], for the repetition penalty
  Tensor all_ids_;
};

/// Only a Gpt reports when it needs the host. Another model may read the cache's length, which a graph would freeze.
bool is_plain_gpt(const LanguageModel& model) { return typeid(model) == typeid(Gpt); }

class Generation {
 public:
  Generation(const LanguageModel& model, KvCache& cache, RowsToGenerate request, const SampleOptions& options,
             const RowSink& sink)
      : model_(model), cache_(cache), request_(std::move(request)), options_(options), sink_(sink) {
    for (size_t i = 0; i < request_.prompts.size(); ++i) {
      const int64_t length = std::ssize(request_.prompts[i]);
      rows_.push_back({i, request_.seeds[i], std::move(request_.prompts[i]), length});
      place_ = std::min(place_, length);
      end_ = std::max(end_, length + std::min(options.tokens, INT64_MAX - length));
    }
  }

  /// Returns the tokens that the cache is left with, if it has one row.
  std::vector<int64_t> run() {
    for (;;) {
      picker_.emplace(rows_, place_, options_, model_);
      step_.reset();
      while (!most_have_ended()) fill_context();
      if (std::ranges::all_of(rows_, &GrowingRow::ended)) break;
      // Only the model knows its cache's layout, so the remaining rows are prefilled again.
      std::erase_if(rows_, [](const GrowingRow& row) { return row.ended; });
      cache_ = {};
    }
    synchronize(device_);  // It throws any index error of the model's.
    if (rows_.size() > 1) return {};
    const auto seen = rows_[0].text.begin() + context_start_;
    return {seen, seen + cache_.length};
  }

 private:
  bool most_have_ended() const { return 4 * std::ranges::count(rows_, false, &GrowingRow::ended) <= std::ssize(rows_); }

  /// Goes on until the context is full, or for a single token if the model keeps no cache.
  void fill_context() {
    if (place_ - context_start_ > context_) {
      // Drop half the context. Sliding by one would shift every position, and need a new prefill for each token.
      context_start_ = place_ - (context_ + 1) / 2;
      cache_.clear();
    }
    prefill();
    std::deque<PendingCopy> unread = {PendingCopy(picker_->latest)};
    const auto can_step = [&] {
      const int64_t picked = place_ + std::ssize(unread);
      return options_.cache && picked < end_ && cache_.length < context_ &&
             cache_.length == picked - 1 - context_start_;
    };
    const size_t most_unread = device_ == cpu ? 1 : 2;
    while (!most_have_ended()) {
      while (unread.size() < most_unread && can_step()) {
        step();
        unread.emplace_back(picker_->latest);
      }
      if (unread.empty()) return;
      take(unread.front().get().to_vector<int64_t>());
      unread.pop_front();
    }
  }

  /// Runs the model on the tokens that the cache lacks, and picks the next token.
  void prefill() {
    const int64_t count = std::ssize(rows_), length = place_ - context_start_;
    const int64_t capacity = cache_.capacity;
    // Growing the cache means capturing a new graph, so a GPU reserves some spare capacity.
    if (device_ != cpu) cache_.reserve(length + std::min<int64_t>(end_ - place_, 128));

    std::vector<int64_t> unseen;
    for (const GrowingRow& row : rows_)
      unseen.insert(unseen.end(), row.text.begin() + context_start_ + cache_.length, row.text.begin() + place_);
    Tensor logits;
    if (unseen.empty()) {
      logits = expand(tensor(request_.first_logits, {1, -1}, {.device = device_}), {count, -1});
    } else {
      const Fusion fusion;
      logits = model_.next_logits(tensor(unseen, {count, -1}, {.device = device_}), options_.cache ? &cache_ : nullptr);
    }
    if (cache_.capacity != capacity) step_.reset();

    const Fusion off(false);
    if (const auto never = std::exchange(request_.never_first, {}))
      logits = masked_fill(logits, arange(logits.size(1), {.device = device_}) == *never, -INFINITY);
    fill_(picker_->position, length - 1);
    picker_->pick(logits);
  }

  /// One decoding step: runs the model on the latest tokens alone, and picks the next.
  void step() {
    const int64_t length = cache_.length;
    const bool may_replay = device_ != cpu && is_plain_gpt(model_);
    if (!step_ || (may_replay && length >= cache_.capacity)) {
      const auto next_token = [this] {
        if (is_plain_gpt(model_)) cache_.position = picker_->position;
        const AtScopeEnd forget([this] { cache_.position = {}; });
        picker_->pick(model_.next_logits(picker_->next_ids(), &cache_));
      };
      step_.emplace(next_token, CaptureOptions{.device = device_, .enabled = may_replay, .falls_back = true});
    }
    const auto run = [this] { (*step_)(); };
    device_ == cpu ? with_weight_prefetch(run) : run();
    if (may_replay) cache_.length = length + 1;
  }

  void take(const std::vector<int64_t>& ids) {
    for (size_t i = 0; i < rows_.size(); ++i) {
      GrowingRow& row = rows_[i];
      if (place_ < row.prompt_length) continue;
      row.text.push_back(std::max<int64_t>(ids[i], 0));
      if (row.ended) continue;
      if (ids[i] < 0) {
        throw Error(
            "cannot sample: the model's logits are not finite, so its weights are damaged or its training diverged");
      }
      row.ended = !sink_(row.index, ids[i]) || place_ + 1 - row.prompt_length == options_.tokens;
    }
    ++place_;
  }

  const LanguageModel& model_;
  KvCache& cache_;
  RowsToGenerate request_;
  const SampleOptions& options_;
  const RowSink& sink_;
  const Device device_ = model_.device();
  const int64_t context_ = model_.config().context;

  std::vector<GrowingRow> rows_;
  // Indices into the rows' texts, which all advance together.
  int64_t context_start_ = 0;  ///< the first token that the model sees
  int64_t place_ = INT64_MAX;  ///< the next token that the host reads
  int64_t end_ = 0;            ///< where the last row reaches the limit on tokens
  std::optional<TokenPicker> picker_;
  std::optional<CapturedStep> step_;
};

}  // namespace

int64_t generation_batch(const ModelConfig& config, int64_t length) {
  const int64_t values_a_row = config.layers * config.width * std::min(length, config.context) + config.vocabulary;
  return std::clamp<int64_t>((1 << 25) / values_a_row, 1, 512);
}

void RowSampler::generate(RowsToGenerate request, const SampleOptions& options, const RowSink& sink) {
  options.check();
  if (model_.training()) throw Error("generate: the model is in training mode; call its eval() first");
  const ModelConfig& config = model_.config();
  for (std::vector<int64_t>& prompt : request.prompts) {
    if (prompt.empty() && request.first_logits.empty())
      throw Error("generate_ids: the prompt needs at least one token");
    if (std::ssize(prompt) > config.context) prompt.erase(prompt.begin(), prompt.end() - config.context);
    for (const int64_t id : prompt) {
      if (id < 0 || id >= config.vocabulary)
        fail("generate_ids: the prompt has the id {}, but the model has {} tokens", id, config.vocabulary);
    }
  }
  if (options.tokens == 0 || request.prompts.empty()) return;

  const NoGrad no_grad;
  keep_cached_start_of(request.prompts, options);
  cached_ = Generation(model_, cache_, std::move(request), options, sink).run();
}

void RowSampler::keep_cached_start_of(const std::vector<std::vector<int64_t>>& prompts, const SampleOptions& options) {
  const std::vector<int64_t> cached = std::exchange(cached_, {});
  const std::vector<int64_t>& prompt = prompts[0];
  if (prompts.size() > 1 || prompt.empty() || !options.cache) return cache_.clear();
  // The prompt's last token is always read, for its logits.
  const int64_t shared =
      std::mismatch(cached.begin(), cached.end(), prompt.begin(), prompt.end() - 1).first - cached.begin();
  // A KV cache can be cut to any length, but a recurrent state cannot be rewound.
  const bool can_cut = is_plain_gpt(model_) && std::ranges::all_of(cache_.states, &StateDict::empty);
  cache_.length = shared == cache_.length || can_cut ? shared : 0;
}

}  // namespace flashgrad::gpt::detail
