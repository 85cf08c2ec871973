#include "answers.h"

#include <algorithm>

#include "../data/corpus.h"

namespace flashgrad::gpt::detail {
namespace {

/// A wrong answer that will be shown is cut at twice the true one's length, plus this many bytes.
constexpr size_t spare_answer_bytes = 40;

}  // namespace

std::vector<Answered> Grades::examples() const {
  std::vector<Answered> all = wrong_examples;
  all.insert(all.end(), right_examples.begin(), right_examples.end());
  all.resize(std::min(all.size(), most_examples));
  return all;
}

Answerer::Answerer(const LanguageModel& model, const Tokenizer& tokenizer, const ItemRule& rule,
                   const EncodeOptions& options)
    : model_(model), tokenizer_(tokenizer), is_chat_(rule.kind == ItemRule::chat), encoder_(tokenizer, rule, options) {}

Dialogue Answerer::question(const std::string& prompt) const {
  const std::string input = is_chat_ || tokenizer_.reads_bytes() ? prompt : in_nfc(prompt);
  const std::vector<int64_t> ids = tokenizer_.encode(input, "the prompt");
  // `encode` has normalised any CR LF, so pass on the text that it checked.
  return {{"user", tokenizer_.kind() == Tokenizer::Kind::characters ? tokenizer_.decode(ids) : input}};
}

std::string Answerer::text_of(int64_t id, bool is_first) const {
  return is_first ? without_prefix_space(tokenizer_, tokenizer_.token(id)) : tokenizer_.token(id);
}

SampledItem Answerer::answer(std::span<const Message> messages, SampleOptions options, const TextSink& sink,
                             const std::function<bool()>& interrupted) {
  std::vector<int64_t> prompt = encoder_.encode(messages, true).ids;
  const int64_t context = model_.config().context;
  if (std::ssize(prompt) > context)
    fail("the prompt has {} tokens, counting special tokens, but the model's context is {}", prompt.size(), context);
  options.tokens = std::min(options.tokens, context + 1 - std::ssize(prompt));
  TextStream stream(tokenizer_.reads_bytes(), options.stop, sink);
  bool is_first = true;
  bool has_ended = false;
  generate_ids(model_, std::move(prompt), options, [&](int64_t id) {
    has_ended = encoder_.ends_reply(id) || !stream.add(text_of(id, std::exchange(is_first, false)));
    return !has_ended && !(interrupted && interrupted());
  });
  return {.text = stream.finish(), .whole = has_ended};
}

bool Answerer::grade(std::span<const Dialogue> pairs, Grades& grades, const std::function<bool()>& interrupted) {
  std::vector<Question> questions;
  for (const Dialogue& pair : pairs) questions.push_back({&pair, encoder_.encode({pair.data(), 1}, true).ids});
  std::ranges::stable_sort(questions, std::greater(), [](const Question& question) { return question.prompt.size(); });

  const ModelConfig& m = model_.config();
  Grades with_these = grades;
  for (std::span<const Question> left = questions; !left.empty();) {
    // Batch as many prompts of similar length as fit in memory.
    const size_t longest = left[0].prompt.size();
    int64_t count = 0;
    for (int64_t length = 0; count < std::ssize(left); ++count) {
      const auto& [pair, prompt] = left[count];
      length = std::max(length, std::ssize(prompt) + std::ssize(pair->back().content));
      if (count >= generation_batch(m, length) || 2 * prompt.size() < longest) break;
    }
    if (!grade_batch(left.first(count), with_these, interrupted)) return false;
    left = left.subspan(count);
  }
  grades = std::move(with_these);
  return true;
}

bool Answerer::grade_batch(std::span<const Question> questions, Grades& grades,
                           const std::function<bool()>& interrupted) {
  struct Row {
    std::string text;
    bool has_begun = false;
    bool is_wrong = false;
    bool is_example = false;
    bool has_ended = false;
  };
  std::vector<Row> rows(questions.size());
  RowsToGenerate request{.seeds = std::vector<uint64_t>(rows.size())};
  size_t longest = 0;
  for (const auto& [pair, prompt] : questions) {
    request.prompts.push_back(prompt);
    longest = std::max(longest, pair->back().content.size());
  }

  size_t examples = grades.wrong_examples.size();
  bool is_late = false;
  const SampleOptions greedy{.tokens = static_cast<int64_t>(2 * longest + spare_answer_bytes), .temperature = 0};
  RowSampler(model_).generate(std::move(request), greedy, [&](size_t index, int64_t id) {
    Row& row = rows[index];
    const std::string& truth = questions[index].pair->back().content;
    row.has_ended = encoder_.ends_reply(id);
    if (!row.has_ended) row.text += text_of(id, !std::exchange(row.has_begun, true));
    // Stop a wrong answer at its first wrong token, unless it will be shown.
    if (!row.is_wrong && (row.has_ended ? truth != row.text : !truth.starts_with(row.text))) {
      row.is_wrong = true;
      row.is_example = examples++ < grades.most_examples;
    }
    if (row.has_ended || (row.is_wrong && !row.is_example)) return false;
    is_late = is_late || (interrupted && interrupted());
    return !is_late && row.text.size() < 2 * truth.size() + spare_answer_bytes;
  });
  if (is_late) return false;

  for (size_t index = 0; index < rows.size(); ++index) {
    const Row& row = rows[index];
    const Dialogue& pair = *questions[index].pair;
    const bool is_right = row.has_ended && !row.is_wrong;
    ++grades.answered;
    if (is_right) ++grades.right;
    if (is_right ? grades.right_examples.size() == grades.most_examples : !row.is_example) continue;
    const std::string text =
        (tokenizer_.reads_bytes() ? row.text : repair_utf8(row.text)) + (row.has_ended ? "" : "...");
    (is_right ? grades.right_examples : grades.wrong_examples).push_back({pair[0].content, text, pair[1].content});
  }
  return true;
}

}  // namespace flashgrad::gpt::detail
