#include "../sampler.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/creation.h>
#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <random>

#include "../text/utf8.h"

namespace flashgrad::gpt {

namespace {

/// Turns tokens' bytes into text, and holds back what may yet become a character or a stop string.
class TextStream {
 public:
  TextStream(bool raw_bytes, const std::vector<std::string>& stops, const TextSink& sink)
      : raw_bytes_(raw_bytes), stops_(stops), sink_(sink) {}

  /// Returns whether to go on.
  bool add(std::string_view bytes) {
    unfinished_ += bytes;
    take(unfinished_.size() - (raw_bytes_ ? 0 : detail::unfinished_utf8(unfinished_)));
    send_up_to(ended_ ? text_.size() : start_of_possible_stop());
    return !ended_;
  }

  std::string finish() {
    if (!ended_) {
      take(unfinished_.size());
      send_up_to(text_.size());
    }
    return text_.substr(0, sent_);
  }

 private:
  /// Moves bytes to the text, and cuts that at the first stop string.
  void take(size_t count) {
    const std::string bytes = unfinished_.substr(0, count);
    unfinished_.erase(0, count);
    text_ += raw_bytes_ ? bytes : detail::repair_utf8(bytes);
    size_t end = text_.size();
    for (const std::string& stop : stops_) end = std::min(end, text_.find(stop, sent_));
    ended_ = end < text_.size();
    text_.resize(end);
  }

  size_t start_of_possible_stop() const {
    for (size_t start = sent_; start < text_.size(); ++start) {
      const std::string_view tail = std::string_view(text_).substr(start);
      for (const std::string& stop : stops_) {
        if (stop.starts_with(tail)) return start;
      }
    }
    return text_.size();
  }

  void send_up_to(size_t end) {
    if (end > sent_ && sink_ && !sink_(std::string_view(text_).substr(sent_, end - sent_))) ended_ = true;
    sent_ = end;
  }

  bool raw_bytes_;
  const std::vector<std::string>& stops_;
  const TextSink& sink_;
  std::string unfinished_;
  std::string text_;
  size_t sent_ = 0;
  bool ended_ = false;
};

/// What stands in for an empty prompt: the start of a document, or else of a line or a word.
int64_t opening_token(const Tokenizer& tokenizer) {
  if (const auto id = tokenizer.end_of_text()) return *id;
  for (const char* opening : {"\n", " "}) {
    for (int64_t id = 0; id < tokenizer.size(); ++id) {
      if (tokenizer.token(id) == opening) return id;
    }
  }
  return 0;
}

void keep_latest(std::vector<int64_t>& window, int64_t count) {
  if (std::ssize(window) > count) window.erase(window.begin(), window.end() - count);
}

}  // namespace

void SampleOptions::check() const {
  if (tokens < 0) throw Error(fmt::format("--tokens must be 0 or more, not {}", tokens));
  if (!std::isfinite(temperature) || temperature < 0) {
    throw Error(fmt::format("--temperature must be 0 or more, and finite, not {}", temperature));
  }
  if (top_k < 0) throw Error(fmt::format("--top-k must be 0 (for all tokens) or more, not {}", top_k));
  if (std::isnan(top_p) || top_p <= 0 || top_p > 1) {
    throw Error(fmt::format("--top-p must be above 0 and at most 1, not {}", top_p));
  }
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
  options.check();
  if (prompt.empty()) throw Error("generate_ids: the prompt needs at least one token");
  if (model.training()) throw Error("generate: the model is in training mode; call its eval() first");

  const NoGrad no_grad;
  const int64_t context = model.config().context;
  std::vector<int64_t> window = std::move(prompt);
  keep_latest(window, context);
  KvCache cache;
  std::mt19937_64 random(options.seed);
  std::vector<int64_t> generated;
  while (std::ssize(generated) < options.tokens) {
    if (std::ssize(window) > context) {
      // Sliding by one would move every position, and so cost a whole pass for each token.
      keep_latest(window, (context + 1) / 2);
      cache.clear();
    }
    const Tensor unseen = tensor(std::span(window).subspan(cache.length), {1, -1}, {.device = model.device()});
    const std::vector<float> logits = model.next_logits(unseen, options.cache ? &cache : nullptr).to_vector<float>();
    // The standard fixes the engine's numbers but not a distribution's, so the top 53 bits are scaled here.
    const int64_t id = choose_token(logits, options, static_cast<double>(random() >> 11) * 0x1p-53);
    window.push_back(id);
    generated.push_back(id);
    if (sink && !sink(id)) break;
  }
  return generated;
}

std::string generate(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt,
                     const SampleOptions& options, const TextSink& sink) {
  if (tokenizer.size() != model.config().vocabulary) {
    throw Error(fmt::format("generate: the tokenizer has {} tokens, but the model has {}", tokenizer.size(),
                            model.config().vocabulary));
  }
  std::vector<int64_t> ids = tokenizer.encode(prompt, "the prompt");
  if (ids.empty()) ids = {opening_token(tokenizer)};
  const std::optional<int64_t> end_of_text = tokenizer.end_of_text();
  TextStream stream(tokenizer.kind() == Tokenizer::Kind::bytes, options.stop, sink);
  generate_ids(model, std::move(ids), options,
               [&](int64_t id) { return id != end_of_text && stream.add(tokenizer.token(id)); });
  return stream.finish();
}

}  // namespace flashgrad::gpt
