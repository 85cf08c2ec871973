// eval and score: a model's loss on a text, in all and item by item.

#include <cmath>

#include "../data/corpus.h"
#include "../data/items.h"
#include "../train/evaluator.h"
#include "../util/json.h"
#include "commands.h"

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
    const detail::Tokens parts = detail::encode_parts(tokenizer, text, {}, {.replacement = command.replace_unseen});
    if (const auto unseen = tokenizer.unseen(text); !unseen.empty())
      tell("note: replaced characters that the model has not seen: " + describe_characters(unseen));
    if (text.item_count() > 0) return parts.as_items(detail::marks_of(tokenizer));
    if (parts.size() >= 2) return detail::Tokens(parts.ids());
    fail("{} has {} {}(s), and a loss needs at least 2", text.name(), parts.size(), tokenizer.unit());
  }
};

}  // namespace

int run(const EvalCommand& command) {
  const Measurement measured(command, "none");
  const auto [sum, tokens] = measured.evaluator.measure(*measured.loaded.model);
  const double loss = measured.mean(sum, tokens);
  const double bits = loss / std::log(2.0);
  const double bits_per_byte = bits / measured.evaluator.bytes_per_token(measured.loaded.tokenizer);
  const char* unit = measured.loaded.tokenizer.unit();
  const int64_t windows = measured.evaluator.windows();
  const int64_t items = measured.text.item_count();
  if (command.json) {
    nlohmann::ordered_json json = {{"loss", loss}, {"bits", bits},       {"bits_per_byte", bits_per_byte},
                                   {"unit", unit}, {"windows", windows}, {"tokens", tokens}};
    if (items > 0) json["items"] = items;
    print(detail::json_line(json));
  } else {
    const std::string over = items > 0
                                 ? detail::with_commas(items) + " items"
                                 : fmt::format("{} windows of {}", detail::with_commas(windows), tokens / windows);
    print(fmt::format("loss {:.4f} nats a {} ({:.4f} bits, {:.4f} a byte, perplexity {:.2f}) over {}\n", loss, unit,
                      bits, bits_per_byte, std::exp(loss), over));
  }
  return 0;
}

int run(const ScoreCommand& command) {
  if (command.items == "none") throw Error("score needs items; eval gives the loss of one text");
  const Measurement measured(command, "lines");
  std::vector<double> sums(measured.text.item_count());
  measured.evaluator.measure(*measured.loaded.model, 0, 1,
                             [&](const detail::Piece& piece, double loss) { sums[piece.part] += loss; });

  std::string lines;
  int64_t item = 0;
  measured.text.for_each_piece([&](std::u32string_view characters) {
    const std::string text = detail::bytes_of(characters, measured.text.is_bytes());
    const int64_t tokens = measured.evaluator.tokens().targets(item);
    const double loss = measured.mean(sums.at(item++), tokens);
    if (command.json) {
      lines += detail::json_line({{"text", text}, {"tokens", tokens}, {"loss", loss}});
    } else {
      lines += fmt::format("{:.4f}\t", loss);
      for (const char byte : text) lines += byte == '\n' ? std::string_view("\\n") : std::string_view(&byte, 1);
      lines += '\n';
    }
    if (lines.size() > output_buffer_bytes) print(std::exchange(lines, {}));
  });
  print(lines);
  return 0;
}

}  // namespace flashgrad::gpt::cli
