// sample: texts, items or answers from a model.
#include <chrono>
#include <random>
#include <unordered_set>

#include "../model/answers.h"
#include "../model/generation.h"
#include "../store/private_file.h"
#include "../util/json.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

using detail::SampledItem;
using detail::with_commas;
using IsLate = std::function<bool()>;

/// --new gives up once it has drawn this many items for each new one.
constexpr int64_t most_draws_for_one = 50;

void write_texts(const SampleCommand& command, const LoadedAnyModel& loaded, const SampleOptions& first,
                 const Show& show, const IsLate& is_late) {
  SampleOptions options = first;
  for (int64_t sample = 0; sample < command.samples; ++sample, ++options.seed) {
    if (command.json) {
      const std::string text = command.prompt + generate(*loaded.model, loaded.tokenizer, command.prompt, options);
      show(detail::json_line({{"text", text}}));
      continue;
    }
    if (sample > 0) show("---\n");
    show(command.prompt);
    std::string pending;  // A model of bytes writes a character in parts.
    generate(*loaded.model, loaded.tokenizer, command.prompt, options, [&](std::string_view bytes) {
      pending += bytes;
      const size_t whole = pending.size() - detail::unfinished_utf8(pending);
      show(std::string_view(pending).substr(0, whole));
      pending.erase(0, whole);
      return !is_late();
    });
    show(pending + "\n");
  }
}

std::string as_json_lines(const std::vector<SampledItem>& items, const Tensor& known) {
  std::string lines;
  for (const SampledItem& item : items) {
    nlohmann::ordered_json json = {{"text", item.text}, {"whole", item.whole}};
    if (known.defined()) json["copy"] = detail::is_among(item, known);
    lines += detail::json_line(json);
  }
  return lines;
}

detail::KnownItems items_known_to(const SampleCommand& command, const LoadedAnyModel& loaded) {
  const bool needs_first_tokens = command.prompt.empty() && !loaded.tokenizer.start_of_text();
  if (!command.only_new && !command.json && !needs_first_tokens) return {};
  detail::KnownItems known = detail::read_known_items(loaded.path);
  if (command.only_new && (!known.all.defined() || !loaded.tokenizer.is_for_items()))
    fail("--new needs a run of train --items, whose {} knows its training items; {} has none beside it",
         detail::private_file_name, loaded.path.string());
  if (needs_first_tokens && !known.first_tokens.defined()) {
    tell(
        fmt::format("note: this model needs an item's first token to start from. The run's {} lists those, but is "
                    "missing; give --prompt",
                    detail::private_file_name));
  }
  return known;
}

/// Writes each batch as it is drawn. Under --new, it stops short if the model keeps repeating itself or its items.
void write_items(const SampleCommand& command, const LoadedAnyModel& loaded, const SampleOptions& options,
                 const Show& show, const IsLate& is_late) {
  const detail::KnownItems known = items_known_to(command, loaded);
  detail::ItemSampler sampler(*loaded.model, loaded.tokenizer, command.prompt, options, known.first_tokens);
  detail::ItemJoiner joiner;
  std::unordered_set<int64_t> seen;
  int64_t drawn = 0;
  int64_t written = 0;
  int64_t cut = 0;
  while (written < command.samples && drawn < most_draws_for_one * (written + 4) && !is_late()) {
    const int64_t missing = command.samples - written;
    std::vector<SampledItem> items = sampler.next(std::max(missing, command.only_new ? drawn / 8 : 0), is_late);
    drawn += std::ssize(items);
    if (command.only_new) {
      std::erase_if(items, [&](const SampledItem& item) {
        return detail::is_among(item, known.all) || !seen.insert(item.hash).second;
      });
    }
    items.resize(std::min(std::ssize(items), missing));
    show(command.json ? as_json_lines(items, known.all) : joiner.join(items));
    written += std::ssize(items);
    cut += std::ranges::count(items, false, &SampledItem::whole);
  }
  if (cut > 0 && !command.model.quiet) {
    tell(fmt::format("note: {} of the items had not ended at --tokens {}, and were cut there", with_commas(cut),
                     options.tokens));
  }
  if (written == command.samples || !command.only_new) return;
  fail(
      "found only {} new items of the {} asked for, in {} draws: the rest were repeats or copies. A "
      "higher --temperature, or more items to train on, gives more",
      with_commas(written), with_commas(command.samples), with_commas(drawn));
}

/// The answers alone, each with a line end.
void write_answers(const SampleCommand& command, const LoadedAnyModel& loaded, const SampleOptions& first,
                   const Show& show, const IsLate& is_late) {
  detail::Answerer answerer(*loaded.model, loaded.tokenizer, detail::ItemRule(loaded.settings.items));
  const detail::Dialogue question = answerer.question(command.prompt);
  detail::ItemJoiner joiner;
  // One answer is shown as it comes. Several need to be whole, to know what to put between them.
  const bool streams = command.samples == 1 && !command.json && !loaded.tokenizer.reads_bytes();
  SampleOptions options = first;
  for (int64_t sample = 0; sample < command.samples; ++sample, ++options.seed) {
    const SampledItem answer = answerer.answer(
        question, options,
        [&](std::string_view piece) {
          if (streams) show(piece);
          return true;
        },
        is_late);
    if (command.json) {
      show(detail::json_line({{"input", command.prompt}, {"answer", answer.text}, {"whole", answer.whole}}));
    } else {
      show(streams ? "\n" : joiner.join({&answer, 1}));
    }
    if (answer.whole) continue;
    tell(fmt::format("note: the answer was cut, as it had not ended within --tokens {} and the context of {}",
                     options.tokens, loaded.model->config().context));
  }
}

/// Most tokens of a BPE begin with their space, so a model has seldom seen one that ends a text.
bool ends_with_loose_space(const std::string& prompt, const Tokenizer& tokenizer) {
  return tokenizer.kind() == Tokenizer::Kind::bpe && prompt.ends_with(' ');
}

void advise_on_prompt(const std::string& prompt, const LoadedAnyModel& loaded) {
  const int64_t tokens = std::ssize(loaded.tokenizer.encode(prompt, "the prompt"));
  if (const int64_t context = loaded.model->config().context; tokens > context) {
    tell(fmt::format("The prompt has {} {}s, of which the model sees the last {}.", tokens, loaded.tokenizer.unit(),
                     context));
  }
  if (ends_with_loose_space(prompt, loaded.tokenizer)) {
    tell(
        "note: the prompt ends with a space, which this model expects at the start of the next word; without that "
        "space it may answer better");
  }
}

}  // namespace

SampleOptions SamplingCommand::checked_options() const {
  SampleOptions checked = options;
  checked.tokens = tokens.value_or(options.tokens);
  checked.seed = seed ? *seed : std::random_device()();
  checked.check();
  return checked;
}

int64_t SamplingCommand::tokens_for(const LoadedAnyModel& loaded) const {
  return tokens.value_or(std::max(options.tokens, 2 * loaded.progress.longest_item));
}

int run(const SampleCommand& command, const Show& show) {
  SampleOptions options = command.checked_options();
  if (command.samples < 1) fail("--samples must be 1 or more, not {}", command.samples);

  const LoadedAnyModel loaded = open_model(command.model);
  options.tokens = command.tokens_for(loaded);
  const detail::ItemRule rule(loaded.settings.items);
  if (rule.has_answers() && command.prompt.empty())
    fail("{} was trained with --items {}, so it needs a --prompt to answer", command.model.path, loaded.settings.items);
  if (rule.has_answers() && command.only_new)
    throw Error("--new is for a model that was trained on a list, not on pairs or chats");
  if (rule.kind == detail::ItemRule::pairs && !command.has_temperature) options.temperature = 0;
  if (!rule.has_answers()) advise_on_prompt(command.prompt, loaded);
  if (!command.seed && options.temperature > 0) tell(fmt::format("--seed {} repeats this text.", options.seed));
  const auto is_late = [&, start = std::chrono::steady_clock::now()] {
    return command.seconds > 0 &&
           std::chrono::steady_clock::now() - start > std::chrono::duration<double>(command.seconds);
  };
  const auto write = rule.has_answers()                                    ? write_answers
                     : loaded.tokenizer.is_for_items() || command.only_new ? write_items
                                                                           : write_texts;
  write(command, loaded, options, show, is_late);
  return 0;
}

}  // namespace flashgrad::gpt::cli
