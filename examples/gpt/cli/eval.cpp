// eval and score: a model's loss on a text, in all and item by item.

#include <cmath>

#include "../data/corpus.h"
#include "../data/items.h"
#include "../model/answers.h"
#include "../train/evaluator.h"
#include "../train/findings.h"
#include "../util/json.h"
#include "commands.h"
#include "excerpts.h"

namespace flashgrad::gpt::cli {
namespace {

/// A row's mask costs the square of its length, so short items do not fill a long context.
constexpr int64_t most_packed_tokens = 2048;
constexpr size_t output_buffer_bytes = 1 << 16;

/// A model, and the text to measure it on.
struct Measurement {
  /// `fallback` is the rule for items if neither the command nor the model has one.
  Measurement(const EvalCommand& command, const char* fallback)
      : loaded(open(command)),
        text(read(command, fallback)),
        evaluator(encode(command), {.context = context(command)}, most_packed_tokens) {}

  double mean(double loss, int64_t tokens) const {
    if (!std::isfinite(loss)) throw Error(loaded.path.string() + " gives a loss that is NaN or infinite");
    return loss / static_cast<double>(tokens);
  }

  LoadedAnyModel loaded;
  Text text;
  detail::Evaluator evaluator;

 private:
  static LoadedAnyModel open(const EvalCommand& command) {
    if (command.data.empty()) throw Error("--data is needed: the files or folders of text to measure the loss on");
    parse_encoding(command.encoding);
    return open_model(command.model);
  }

  int64_t context(const EvalCommand& command) const {
    const int64_t most = loaded.model->config().context;
    if (command.context >= 0 && command.context <= most) return command.context > 0 ? command.context : most;
    fail("--context must be from 1 to the model's {}, not {}", most, command.context);
  }

  Text read(const EvalCommand& command, const char* fallback) const {
    const std::string own = loaded.settings.items != "none"   ? loaded.settings.items
                            : loaded.tokenizer.is_for_items() ? "lines"
                                                              : fallback;
    Text text = Text::read({command.data.begin(), command.data.end()},
                           {.encoding = loaded.tokenizer.encoding_for(command.encoding),
                            .items = command.items.empty() ? own : command.items});
    for (const std::string& notice : text.notices()) tell("note: " + notice);
    return text;
  }

  detail::Tokens encode(const EvalCommand& command) const {
    const Tokenizer& tokenizer = loaded.tokenizer;
    const EncodeOptions options{.replacement = command.replace_unseen};
    detail::Tokens parts = text.item_count() > 0 ? detail::encode_items(tokenizer, text, options)
                                                 : detail::encode_parts(tokenizer, text, {}, options);
    if (const auto unseen = tokenizer.unseen(text); !unseen.empty())
      tell("note: replaced characters that the model has not seen: " + describe_characters(unseen));
    if (parts.has_answers()) detail::check_dialogues_fit(text, parts, context(command));
    if (parts.are_items()) return parts;
    if (parts.size() >= 2) return detail::Tokens(parts.ids());
    fail("{} has {} {}(s), and a loss needs at least 2", text.name(), parts.size(), tokenizer.unit());
  }
};

/// Has the model answer every pair. Other items get no grades.
detail::Grades grade_pairs(const Measurement& measured, const EvalCommand& command) {
  constexpr size_t most_in_a_round = 8192;
  const detail::ItemRule rule(measured.text.items());
  detail::Grades grades;
  if (rule.kind != detail::ItemRule::pairs) return grades;
  detail::Answerer answerer(*measured.loaded.model, measured.loaded.tokenizer, rule,
                            {.replacement = command.replace_unseen});
  std::vector<detail::Dialogue> pairs;
  measured.text.for_each_piece([&](std::u32string_view item) {
    pairs.push_back(detail::dialogue_of(item, rule, measured.text.is_bytes()));
    if (pairs.size() == most_in_a_round) answerer.grade(std::exchange(pairs, {}), grades);
  });
  answerer.grade(pairs, grades);
  return grades;
}

/// What `score` prints of an item: its text, or the last answer of a pair or a chat and what that replies to.
nlohmann::ordered_json scored_texts(std::u32string_view item, const detail::ItemRule& rule, bool is_bytes) {
  if (!rule.has_answers()) return {{"text", detail::bytes_of(item, is_bytes)}};
  const Answered turn = detail::last_turn(detail::dialogue_of(item, rule, is_bytes));
  return {{"input", turn.input}, {"answer", turn.truth}};
}

}  // namespace

int run(const EvalCommand& command) {
  const Measurement measured(command, "none");
  const auto [sum, tokens] = measured.evaluator.measure(*measured.loaded.model);
  const double loss = measured.mean(sum, tokens);
  const double bits = loss / std::log(2.0);
  const double bits_per_byte = bits / measured.evaluator.bytes_per_token(measured.loaded.tokenizer);
  const char* unit = measured.loaded.tokenizer.unit();
  const int64_t sequences = measured.evaluator.sequences();
  const int64_t items = measured.text.item_count();
  const detail::Grades grades = grade_pairs(measured, command);
  if (command.json) {
    nlohmann::ordered_json json = {{"loss", loss}, {"bits", bits},         {"bits_per_byte", bits_per_byte},
                                   {"unit", unit}, {"windows", sequences}, {"tokens", tokens}};
    if (items > 0) json["items"] = items;
    if (grades.answered > 0) {
      json["right_answers"] = grades.right;
      json["right_share"] = static_cast<double>(grades.right) / static_cast<double>(grades.answered);
      json["wrong"] = nlohmann::ordered_json::array();
      for (const auto& [input, answer, truth] : grades.wrong_examples)
        json["wrong"].push_back({{"input", input}, {"answer", answer}, {"truth", truth}});
    }
    print(detail::json_line(json));
  } else {
    const std::string over =
        items > 0 ? detail::with_commas(items) + " items"
                  : fmt::format("{} sequences of {}", detail::with_commas(sequences), tokens / sequences);
    print(fmt::format("loss {:.4f} nats per {}, over {}\n", loss, unit, over));
    print(fmt::format("{:.4f} bits per {}, {:.4f} bits per byte, perplexity {:.2f}\n", bits, unit, bits_per_byte,
                      std::exp(loss)));
    if (grades.answered > 0) {
      print(fmt::format("{} of {} answers ({}) are exactly right\n{}", detail::with_commas(grades.right),
                        detail::with_commas(grades.answered), detail::right_share(grades.right, grades.answered),
                        list_answers(grades.wrong_examples)));
    }
  }
  return 0;
}

int run(const ScoreCommand& command) {
  if (command.items == "none") throw Error("score needs items; eval gives the loss of one text");
  const Measurement measured(command, "lines");
  std::vector<double> sums(measured.text.item_count());
  measured.evaluator.measure(*measured.loaded.model, 0, 1,
                             [&](const detail::Piece& piece, double loss) { sums[piece.part] += loss; });

  const detail::ItemRule rule(measured.text.items());
  const detail::Tokens& items = measured.evaluator.tokens();
  std::string lines;
  int64_t item = 0;
  measured.text.for_each_piece([&](std::u32string_view characters) {
    nlohmann::ordered_json json = scored_texts(characters, rule, measured.text.is_bytes());
    const int64_t tokens = items.learned({item, 0, items.targets(item)});
    const double loss = measured.mean(sums.at(item++), tokens);
    if (command.json) {
      json.update({{"tokens", tokens}, {"loss", loss}});
      lines += detail::json_line(json);
    } else {
      lines += fmt::format("{:.4f}", loss);
      for (const auto& text : json)
        lines += '\t' + detail::on_one_line(text.get_ref<const std::string&>(), json.size() > 1);
      lines += '\n';
    }
    if (lines.size() > output_buffer_bytes) print(std::exchange(lines, {}));
  });
  print(lines);
  return 0;
}

}  // namespace flashgrad::gpt::cli
