#include "../sampler.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "../data/text_stream.h"
#include "generation.h"

namespace flashgrad::gpt {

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
  std::vector<int64_t> generated;
  detail::generate_rows(model, {std::move(prompt), {options.seed}}, options, [&](size_t /*row*/, int64_t id) {
    generated.push_back(id);
    return !sink || sink(id);
  });
  return generated;
}

std::string generate(const LanguageModel& model, const Tokenizer& tokenizer, std::string_view prompt,
                     const SampleOptions& options, const TextSink& sink) {
  detail::TextStream stream(tokenizer.encoding_for() == Encoding::bytes, options.stop, sink);
  generate_ids(model, detail::prompt_ids(model, tokenizer, prompt), options,
               [&](int64_t id) { return !tokenizer.is_end(id) && stream.add(tokenizer.token(id)); });
  return stream.finish();
}

}  // namespace flashgrad::gpt
