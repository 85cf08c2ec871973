#include <fmt/format.h>

#include <random>
#include <unordered_set>

#include "../item_sampler.h"
#include "../text/json.h"
#include "../text/phrasing.h"
#include "../text/utf8.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

using detail::SampledItem;
using detail::with_commas;
using Show = void (*)(std::string_view);

/// --new gives up once it has drawn this many items for each new one.
constexpr int64_t most_draws_for_one = 50;

void write_texts(const SampleCommand& command, const LoadedAnyModel& loaded, const SampleOptions& first, Show show) {
  SampleOptions options = first;
  for (int64_t sample = 0; sample < command.samples; ++sample, ++options.seed) {
    if (command.json) {
      const std::string text = command.prompt + generate(*loaded.model, loaded.tokenizer, command.prompt, options);
      show(R"({"text":)" + detail::json_string(text) + "}\n");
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
      return true;
    });
    show(pending + "\n");
  }
}

/// Fewer than `wanted` if the model keeps repeating itself or its training items.
std::vector<SampledItem> new_items(detail::ItemSampler& sampler, int64_t wanted, const Tensor& known, int64_t& drawn) {
  std::vector<SampledItem> items;
  std::unordered_set<std::string> seen;
  while (std::ssize(items) < wanted && drawn < most_draws_for_one * (std::ssize(items) + 4)) {
    const int64_t count = std::min<int64_t>(wanted - std::ssize(items) + drawn / 8, 512);
    for (SampledItem& item : sampler.next(count)) {
      if (std::ssize(items) == wanted || detail::is_among(item.text, known) || !seen.insert(item.text).second) continue;
      items.push_back(std::move(item));
    }
    drawn += count;
  }
  return items;
}

void write_items(const SampleCommand& command, const LoadedAnyModel& loaded, const SampleOptions& options, Show show) {
  const Tensor known = command.only_new || command.json ? detail::read_item_hashes(loaded.path) : Tensor();
  if (command.only_new && !known.defined()) {
    throw Error("--new needs a checkpoint that train --items wrote, which knows its training items; " +
                loaded.path.string() + " does not");
  }
  detail::ItemSampler sampler(*loaded.model, loaded.tokenizer, command.prompt, options);
  int64_t drawn = 0;
  const std::vector<SampledItem> items =
      command.only_new ? new_items(sampler, command.samples, known, drawn) : sampler.next(command.samples);

  std::string lines = command.json ? "" : detail::join_items(items);
  for (const SampledItem& item : std::span(items).first(command.json ? items.size() : 0)) {
    const std::string copy = known.defined() ? fmt::format(R"(,"copy":{})", detail::is_among(item.text, known)) : "";
    lines += fmt::format(R"({{"text":{},"whole":{}{}}})"
                         "\n",
                         detail::json_string(item.text), item.whole, copy);
  }
  show(lines);
  const int64_t cut = std::ranges::count(items, false, &SampledItem::whole);
  if (cut > 0 && !command.model.quiet) {
    tell(fmt::format("note: {} of the items had not ended at --tokens {}, and were cut there", with_commas(cut),
                     options.tokens));
  }
  if (std::ssize(items) == command.samples) return;
  throw Error(
      fmt::format("found only {} new items of the {} asked for, in {} draws: the rest were repeats or copies. A "
                  "higher --temperature, or more items to train on, gives more",
                  with_commas(std::ssize(items)), with_commas(command.samples), with_commas(drawn)));
}

}  // namespace

int run(const SampleCommand& command, Show show) {
  SampleOptions options{.tokens = command.tokens.value_or(SampleOptions().tokens),
                        .temperature = command.temperature,
                        .top_k = command.top_k,
                        .top_p = command.top_p,
                        .stop = command.stop,
                        .seed = command.seed ? *command.seed : std::random_device()(),
                        .cache = !command.no_cache};
  options.check();
  if (command.samples < 1) throw Error(fmt::format("--samples must be 1 or more, not {}", command.samples));

  const LoadedAnyModel loaded = open_model(command.model);
  if (!command.tokens) options.tokens = std::max(options.tokens, 2 * loaded.progress.longest_item);
  const int64_t prompt_tokens = std::ssize(loaded.tokenizer.encode(command.prompt, "the prompt"));
  if (const int64_t context = loaded.model->config().context; prompt_tokens > context) {
    tell(fmt::format("The prompt has {} {}s, of which the model sees the last {}.", prompt_tokens,
                     loaded.tokenizer.unit(), context));
  }
  if (!command.seed && options.temperature > 0) tell(fmt::format("--seed {} repeats this text.", options.seed));
  (loaded.tokenizer.is_for_items() || command.only_new ? write_items : write_texts)(command, loaded, options, show);
  return 0;
}

}  // namespace flashgrad::gpt::cli
