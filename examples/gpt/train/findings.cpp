#include "findings.h"

#include <flashgrad/flashgrad.h>

#include <cmath>
#include <unordered_map>

#include "../model/answers.h"
#include "../model/generation.h"
#include "../run.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr int64_t sample_tokens = 160;
/// Longer items take too long to draw by the dozen, and are seldom copied whole.
constexpr int64_t longest_mean_item = 256;

/// Hides each first token that was drawn from the training items, and not by the model. It is the user's own text, and
/// samples go into files that are passed on.
std::vector<SampledItem> without_counted_starts(std::vector<SampledItem> items) {
  for (SampledItem& item : items) {
    if (item.counted_bytes > 0) item.text = repair_utf8(item.text.replace(0, item.counted_bytes, "..."));
  }
  return items;
}

bool has_short_items(const Tokens& train) {
  return train.are_items() && train.size() <= longest_mean_item * train.parts();
}

/// Returns the ids of the sample.
std::vector<int64_t> sample_text(Metric& metric, const LanguageModel& model, const CheckpointInfo& run,
                                 const Corpus& corpus, const std::function<bool()>& interrupted) {
  const auto goes_on = [&](int64_t id) {
    return (!corpus.train.are_items() || id != run.tokenizer.end_of_text()) && !interrupted();
  };
  const Tensor& first_tokens = corpus.items.first_tokens;
  const int64_t first = first_tokens.defined() ? argmax(first_tokens, 0).item<int64_t>() : opening_token(run.tokenizer);
  std::vector<int64_t> ids = generate_ids(model, {first}, {.tokens = sample_tokens}, goes_on);
  metric.sample = (first_tokens.defined() ? "..." : "") + run.tokenizer.decode(ids);
  return ids;
}

void sample_items(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                  const std::function<bool()>& interrupted) {
  const int64_t step_tokens = run.settings.batch * run.settings.model.context;
  const int64_t mean = std::max<int64_t>(corpus.train.size() / corpus.train.parts(), 1);
  const int64_t most = std::min(std::max(run.progress.longest_item, sample_tokens), 8 * longest_mean_item);
  const int64_t wanted = std::clamp<int64_t>(std::max<int64_t>(step_tokens, 2048) / mean, 8, 1000);
  const int64_t shown = std::clamp<int64_t>(sample_tokens / mean, 1, std::min<int64_t>(wanted, 12));
  ItemSampler sampler(model, run.tokenizer, "", {.tokens = most}, corpus.items.first_tokens);
  // Batches grow, so that a slow model finishes some. One that is cut short would count too few copies.
  for (int64_t count = shown; metric.sampled_items < wanted; count *= 8) {
    const std::vector<SampledItem> items = sampler.next(std::min(count, wanted - metric.sampled_items), interrupted);
    if (metric.sample.empty()) metric.sample = ItemJoiner().join(without_counted_starts(items));
    if (interrupted()) return;
    metric.sampled_items += std::ssize(items);
    metric.copied_items +=
        std::ranges::count_if(items, [&](const auto& item) { return is_among(item, corpus.items.all); });
    count = std::min(count, wanted);
  }
}

void answer_questions(Metric& metric, const LanguageModel& model, const CheckpointInfo& run,
                      std::span<const Dialogue> questions, const std::function<bool()>& interrupted) {
  const ItemRule rule(run.settings.items);
  Answerer answerer(model, run.tokenizer, rule);
  if (rule.kind == ItemRule::chat) {
    const SampleOptions greedy{.tokens = sample_tokens, .temperature = 0};
    Answered& turn = metric.answers.emplace_back(last_turn(questions[0]));
    const SampledItem reply = answerer.answer(before_last_reply(questions[0]), greedy, {}, interrupted);
    turn.answer = reply.text + (reply.whole ? "" : "...");
    if (run.settings.report_answers > 0) metric.sample = turn.answer;
    return;
  }
  Grades grades{.most_examples = std::max(static_cast<size_t>(run.settings.report_answers), shown_answers)};
  // Rounds grow, so that a slow model finishes some.
  for (size_t count = shown_answers; !questions.empty(); count = std::min<size_t>(3 * count, 1000)) {
    count = std::min(count, questions.size());
    if (!answerer.grade(questions.first(count), grades, interrupted)) break;
    questions = questions.subspan(count);
  }
  metric.answered_items = grades.answered;
  metric.right_answers = grades.right;
  metric.answers = grades.examples();
}

double guessing_loss(const CheckpointInfo& run) { return std::log(static_cast<double>(run.settings.model.vocabulary)); }
double loss_at_start(const CheckpointInfo& run) { return std::max({run.progress.first_loss, guessing_loss(run), 1.0}); }

[[noreturn]] void diverge(int64_t step, const std::string& how) {
  throw Diverged(fmt::format("training diverged at step {}: {}", step, how));
}

void check_number(const char* what, double value, bool is_too_high, int64_t step, const CheckpointInfo& run) {
  if (!std::isfinite(value)) {
    const bool is_scaled = run.settings.dtype == name(float16);
    diverge(step, fmt::format("{} is NaN or infinite{}", what, is_scaled ? ", whatever the loss scale" : ""));
  }
  if (is_too_high)
    diverge(step, fmt::format("{} is {:.4g}, where guessing gives {:.2f}", what, value, guessing_loss(run)));
}

/// Of the best evaluation, and of the latest of which `describe` has something to say.
std::string describe_best_and_latest(const std::vector<Metric>& metrics,
                                     const std::function<std::string(const Metric&)>& describe) {
  const Metric* best = nullptr;
  const Metric* latest = nullptr;
  for (const Metric& metric : metrics) {
    if (!metric.val_loss) continue;
    if (best == nullptr || metric.val_loss < best->val_loss) best = &metric;
    if (!describe(metric).empty()) latest = &metric;
  }
  if (latest == nullptr) return "";
  const std::string at_best = describe(*best);
  std::string text = at_best.empty() ? "" : fmt::format("At the best step, {}, {}.", best->step, at_best);
  if (best == latest) return text;
  return fmt::format("{}{}At step {}, {}.", text, text.empty() ? "" : " ", latest->step, describe(*latest));
}

}  // namespace

void check_train_loss(const Metric& metric, CheckpointInfo& run) {
  const double loss = metric.train_loss;
  if (run.progress.first_loss == 0 && std::isfinite(loss)) run.progress.first_loss = loss;
  check_number("the training loss", loss, loss > 10 * loss_at_start(run), metric.step, run);
  for (const auto& [name, value] : metric.aux_losses)
    check_number(("the auxiliary loss \"" + name + "\"").c_str(), value, false, metric.step, run);
}

void check_val_loss(const Metric& metric, const CheckpointInfo& run) {
  const double loss = metric.val_loss.value_or(0);
  // A model that has memorised its text validates badly too, but its training loss is low.
  const bool ends_worse =
      metric.step == run.settings.steps && std::min(loss, metric.train_loss) > 1.5 * loss_at_start(run);
  check_number("the validation loss", loss, ends_worse || loss > 20 * loss_at_start(run), metric.step, run);
}

void check_loss_scale(double scale, const CheckpointInfo& run) {
  if (scale < 1) diverge(run.progress.step, "the gradients overflow at every loss scale");
}

// A sum is finite only if each of its terms is.
void check_finite(const StateDict& tensors, const CheckpointInfo& run) {
  const NoGrad no_grad;
  std::map<Device, Tensor> totals;
  for (const auto& [name, tensor] : tensors) {
    if (!is_floating(tensor.dtype())) continue;
    Tensor& total = totals[tensor.device()];
    total = (total.defined() ? total : zeros({}, {float64, tensor.device()})) + sum(tensor);
  }
  for (const auto& [device, total] : totals)
    check_number("a weight or a moment", total.item(), false, run.progress.step, run);
}

void sample_into(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                 const std::function<bool()>& interrupted) {
  if (corpus.train.has_answers()) return answer_questions(metric, model, run, corpus.questions, interrupted);
  if (has_short_items(corpus.train)) return sample_items(metric, model, run, corpus, interrupted);
  metric.longest_copy = longest_shared(sample_text(metric, model, run, corpus, interrupted), corpus.train);
}

void preview_into(Metric& metric, const LanguageModel& model, const CheckpointInfo& run, const Corpus& corpus,
                  const std::function<bool()>& interrupted) {
  Metric drawn;
  if (corpus.train.has_answers()) {
    const size_t count = std::min<size_t>(corpus.questions.size(), 2);
    answer_questions(drawn, model, run, std::span(corpus.questions).first(count), interrupted);
  } else if (has_short_items(corpus.train)) {
    sample_items(drawn, model, run, corpus, [&] { return !drawn.sample.empty() || interrupted(); });
  } else {
    sample_text(drawn, model, run, corpus, interrupted);
  }
  metric.sample = drawn.sample;
  metric.answers = drawn.answers;
}

int64_t longest_shared(std::span<const int64_t> sample, const Tokens& parts) {
  std::unordered_map<int64_t, std::vector<int64_t>> places;
  for (int64_t i = 0; i < std::ssize(sample); ++i) places[sample[i]].push_back(i);
  int64_t longest = 0;
  with_ids(parts.ids(), [&](auto text) {
    for (int64_t i = 0; i < parts.parts() && longest < std::ssize(sample); ++i) {
      const int64_t first = parts.begin(i);
      // A match grows by at most one token per position, so skip to the first position that could beat `longest`.
      for (int64_t last = first + longest, shared = 0; last < parts.end(i); last += longest + 1 - shared) {
        shared = 0;
        const auto found = places.find(text[last]);
        if (found == places.end()) continue;
        for (const int64_t place : found->second) {
          int64_t length = 1;
          while (length <= std::min(place, last - first) && sample[place - length] == text[last - length]) ++length;
          shared = std::max(shared, length);
        }
        longest = std::max(longest, shared);
      }
    }
  });
  return longest;
}

std::optional<Overfitting> find_overfitting(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  // Dropout would harm a pretrained model that has never met it.
  const bool takes_dropout = run.progress.source_digest.empty() || run.settings.model.dropout > 0;
  const std::string advice =
      fmt::format("more text{} or fewer --steps would help", takes_dropout ? ", a higher --dropout" : "");
  // Only evaluations on the same sequences can be compared.
  const Metric* best = nullptr;
  const Metric* latest = nullptr;
  int64_t evaluations = 0;
  for (const Metric& metric : metrics) {
    if (!metric.val_loss) continue;
    if (best == nullptr || metric.val_windows != latest->val_windows || metric.val_loss < best->val_loss)
      best = &metric;
    latest = &metric;
    ++evaluations;
  }
  if (latest == nullptr) return {};
  const double val_loss = latest->val_loss.value_or(0);
  const double train_loss = recent_train_loss(metrics, latest - metrics.data());
  // The loss of answers comes near 0, and wavers by far more than a hundredth of itself.
  const double lowest = best->val_loss.value_or(0);
  const double margin = std::max(0.01 * lowest, ItemRule(run.settings.items).has_answers() ? 0.03 : 0);
  if (val_loss > lowest + margin && train_loss < recent_train_loss(metrics, best - metrics.data())) {
    return Overfitting{best->step,
                       fmt::format("the training loss falls, but the validation loss has risen from {:.4f} at step {} "
                                   "to {:.4f}. best.safetensors keeps the best model; {}",
                                   lowest, best->step, val_loss, advice)};
  }
  // Before the text has repeated, a gap only shows that the validation text is unlike it.
  const double epochs = static_cast<double>(latest->step) *
                        static_cast<double>(run.settings.batch * run.settings.model.context) /
                        static_cast<double>(run.progress.text_tokens);
  if (evaluations > 1 || epochs < 2 || val_loss < 1.25 * train_loss + 0.1) return {};
  return Overfitting{latest->step,
                     fmt::format("the validation loss, {:.4f}, is far above the training loss, {:.4f}; {}", val_loss,
                                 train_loss, advice)};
}

std::string copied_share(const Metric& metric) {
  return fmt::format("{:.0f}%",
                     100 * static_cast<double>(metric.copied_items) / static_cast<double>(metric.sampled_items));
}

std::string right_share(int64_t right, int64_t answered) {
  // Rounded down, so that 100% means all.
  const int64_t thousandths = 1000 * right / answered;
  return fmt::format("{}.{}%", thousandths / 10, thousandths % 10);
}

std::string describe_answers(const std::vector<Metric>& metrics) {
  return describe_best_and_latest(metrics, [](const Metric& metric) -> std::string {
    if (metric.answered_items == 0) return "";
    return fmt::format("{} of {} answers to validation inputs ({}) were exactly right",
                       with_commas(metric.right_answers), with_commas(metric.answered_items),
                       right_share(metric.right_answers, metric.answered_items));
  });
}

std::string describe_copying(const std::vector<Metric>& metrics, const Tokenizer& tokenizer) {
  return describe_best_and_latest(metrics, [&](const Metric& metric) -> std::string {
    if (metric.longest_copy) {
      return fmt::format("the sample copied at most {} {}s in a row", *metric.longest_copy, tokenizer.unit());
    }
    if (metric.sampled_items == 0) return "";
    return fmt::format("{} of {} sampled items ({}) were copies of training items", with_commas(metric.copied_items),
                       with_commas(metric.sampled_items), copied_share(metric));
  });
}

}  // namespace flashgrad::gpt::detail
