#include "corpus.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>

#include <cstring>

#include "../util/strings.h"
#include "hash.h"
#include "items.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {
namespace {

int64_t count_among(const std::vector<int64_t>& hashes, const Tensor& sorted) {
  const std::span set = sorted.span<const int64_t>();
  return std::ranges::count_if(hashes, [&](int64_t hash) { return std::ranges::binary_search(set, hash); });
}

/// Concatenates the parts into `target`. That may be their own storage, since they only move towards its start.
Tokens gather(const Tokens& parts, const Tensor& target) {
  std::vector<int64_t> bounds = {0};
  with_ids(parts.ids(), [&]<class Id>(std::span<const Id> ids) {
    for (int64_t i = 0; i < parts.parts(); ++i) {
      const int64_t count = parts.end(i) - parts.begin(i);
      std::memmove(target.span<Id>().data() + bounds.back(), ids.data() + parts.begin(i), count * sizeof(Id));
      bounds.push_back(bounds.back() + count);
    }
  });
  return {narrow(target, 0, 0, bounds.back()), bounds};
}

/// Removes the validation blocks and joins the rest. The gaps between blocks have any length, and a training sequence
/// would not fit in the short ones.
Corpus around_blocks(const Tokens& text, const Split& split) {
  const Tokens blocks = text.select(split.side(true));
  Tokens val = gather(blocks, empty({blocks.size()}, {text.ids().dtype()}));
  return {Tokens(gather(text.select(split.side(false)), text.ids()).ids()), std::move(val)};
}

std::vector<int64_t> hashes_of_side(const Split& split, bool validation) {
  const std::vector<uint32_t> items = split.side(validation);
  std::vector<int64_t> hashes(items.size());
  std::ranges::transform(items, hashes.begin(), [&](uint32_t item) { return split.item_hashes[item]; });
  return hashes;
}

KnownItems known_items(const Split& split, const Tokens& encoded, const Tokenizer& tokenizer,
                       const KnownItems& earlier) {
  const Tensor trained = hash_set(hashes_of_side(split, false), earlier.trained);
  std::vector<int64_t> all = split.item_hashes;
  if (encoded.has_answers()) return {hash_set(std::move(all), earlier.all), trained};
  std::vector<int64_t> first_tokens(tokenizer.size());
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  with_ids(encoded.ids(), [&](auto ids) {
    for (int64_t item = 0; bpe != nullptr && item < encoded.parts(); ++item) {
      const auto own = ids.subspan(encoded.begin(item), encoded.end(item) - encoded.begin(item));
      if (!own.empty() && !split.held_out[item]) ++first_tokens[own[0]];
      // The model writes an item as its tokens spell it, which differs from the file if the tokenizer normalises.
      const int64_t spelled =
          item_hash(without_prefix_space(tokenizer, tokenizer.decode(std::vector<int64_t>(own.begin(), own.end()))));
      if (spelled != all[item]) all.push_back(spelled);
    }
  });
  return {hash_set(std::move(all), earlier.all), trained, tokenizer.start_of_text() ? Tensor() : tensor(first_tokens)};
}

/// Enough to measure accuracy to within a percent or two.
constexpr size_t most_questions = 2000;

/// Chooses among the items at these indices, in a fixed shuffled order.
std::vector<Dialogue> choose_questions(const Text& text, std::vector<uint32_t> places) {
  const ItemRule rule(text.items());
  std::ranges::sort(places, {}, scrambled);
  // A chat has no one right reply, so it gives only a sample.
  places.resize(std::min(places.size(), rule.kind == ItemRule::chat ? 1 : most_questions));
  std::map<uint32_t, size_t> ranks;
  for (const uint32_t place : places) ranks.emplace(place, ranks.size());
  std::vector<Dialogue> questions(places.size());
  uint32_t place = 0;
  text.for_each_piece([&](std::u32string_view item) {
    if (const auto rank = ranks.find(place++); rank != ranks.end())
      questions[rank->second] = dialogue_of(item, rule, text.is_bytes());
  });
  return questions;
}

Corpus split_items(const Texts& texts, const Split& split, const Tokenizer& tokenizer, const KnownItems& earlier,
                   const Notify& notify) {
  const Tokens items = encode_items(tokenizer, texts.main);
  Tokens train = items.select(split.side(false));
  if (train.parts() == 0) {
    fail("{} has only one different {}, and a run needs another to validate on. Is --items right?", texts.main.name(),
         items.has_answers() ? "input" : "item");
  }
  Corpus corpus{std::move(train), texts.val ? encode_items(tokenizer, *texts.val) : items.select(split.side(true)),
                known_items(split, items, tokenizer, earlier)};
  if (items.has_answers()) {
    const Split all{.held_out = std::vector<bool>(corpus.val.parts(), true)};
    corpus.questions = choose_questions(texts.val.value_or(texts.main), (texts.val ? all : split).side(true));
  }
  if (!texts.val && !earlier.trained.defined()) return corpus;

  const std::vector<int64_t> validated = texts.val ? hash_items(*texts.val) : hashes_of_side(split, true);
  if (const int64_t shared = count_among(validated, corpus.items.trained); shared > 0) {
    notify(fmt::format("{0} of the {1} validation {2} are also training {2}{3}", with_commas(shared),
                       with_commas(std::ssize(validated)), items.has_answers() ? "inputs" : "items",
                       earlier.trained.defined() ? ", of this run or of one that it started from" : ""));
  }
  return corpus;
}

Corpus encode_text(const Texts& texts, const Split& split, const Tokenizer& tokenizer, int64_t bpe_tokens) {
  const Text& text = texts.main;
  if (texts.val) return {Tokens(tokenizer.encode(text)), Tokens(tokenizer.encode(*texts.val))};
  if (split.rule == "content") return around_blocks(encode_parts(tokenizer, text, split.cuts), split);
  if (split.rule == "blocks") {
    const Tokens parts = encode_parts(tokenizer, text, split.cuts);
    return {parts.select(split.side(false)), parts.select(split.side(true))};
  }
  // "last" takes the last tenth of the tokens, as nanoGPT does. A newly trained BPE must not have seen the validation
  // text, so then it is the last tenth of the characters.
  const Tokens all = encode_parts(tokenizer, text, bpe_tokens > 0 ? split.cuts : std::vector<int64_t>());
  const int64_t cut = bpe_tokens > 0 ? all.end(0) : all.size() * 9 / 10;
  return {Tokens(slice(all.ids(), 0, 0, cut)), Tokens(slice(all.ids(), 0, cut))};
}

}  // namespace

Split choose_split(const Texts& texts, const std::string& rule, int64_t block_length, const KnownItems& earlier) {
  const Text& text = texts.main;
  const auto by_rule = [](Split split, const std::string& taken) {
    split.rule = taken;
    return split;
  };
  if (text.item_count() > 0) {
    if (!texts.val) return by_rule(Split::of_items(hash_items(text), earlier.trained), rule);
    return {.held_out = std::vector<bool>(text.item_count()), .item_hashes = hash_items(text), .rule = rule};
  }
  if (texts.val) return {.held_out = {false}, .rule = rule};
  if (rule == "blocks") return by_rule(Split::in_blocks(text.size()), rule);
  if (auto split = rule == "content" ? Split::by_content(text, block_length) : std::nullopt)
    return by_rule(*split, rule);
  return {.cuts = {text.size() * 9 / 10}, .held_out = {false, true}, .rule = "last"};
}

Tokenizer choose_tokenizer(const Texts& texts, const Split& split, int64_t bpe_tokens, const Tokenizer* pretrained) {
  const bool items = texts.main.item_count() > 0;
  if (ItemRule(texts.main.items()).kind == ItemRule::chat && pretrained == nullptr) {
    throw Error(
        "--items chat needs --init-from a chat model, whose template lays out the messages. From scratch, --items "
        "pairs:INPUT,ANSWER learns single turns");
  }
  if (bpe_tokens > 0 && pretrained == nullptr)
    return Tokenizer(train_bpe(texts.main, bpe_tokens - (items ? 1 : 0), split.cuts, split.held_out)).for_items(items);
  const Tokenizer tokenizer = pretrained != nullptr ? pretrained->extended(texts.main) : Tokenizer(texts.main);
  return (texts.val ? tokenizer.extended(*texts.val) : tokenizer).for_items(items);
}

Corpus encode_corpus(const Texts& texts, const Split& split, const Tokenizer& tokenizer, int64_t bpe_tokens,
                     const KnownItems& earlier, const Notify& notify) {
  if (texts.main.item_count() > 0) return split_items(texts, split, tokenizer, earlier, notify);
  Corpus corpus = encode_text(texts, split, tokenizer, bpe_tokens);
  corpus.items = {earlier.all, earlier.trained};  // Keep the source's items, for later runs on items.
  return corpus;
}

int64_t Corpus::item_length(double share) const {
  if (!train.are_items()) return 0;
  std::map<int64_t, int64_t> counts;
  for (int64_t i = 0; i < train.parts(); ++i) ++counts[train.targets(i)];
  int64_t within = 0;
  for (const auto& [length, count] : counts) {
    within += count;
    if (static_cast<double>(within) >= share * static_cast<double>(train.parts())) return length;
  }
  return 0;
}

int64_t Corpus::whole_item_length() const {
  if (!train.stay_whole()) return 0;
  // Validation may cut an item that has no answer.
  return std::max(item_length(1), val.has_answers() ? Corpus{val, val}.item_length(1) : 0);
}

Tokens encode_items(const Tokenizer& tokenizer, const Text& text, const EncodeOptions& options) {
  if (ItemRule(text.items()).has_answers()) return encode_dialogues(tokenizer, text, options);
  return encode_parts(tokenizer, text, {}, options).as_items(delimiters_of(tokenizer));
}

ItemDelimiters delimiters_of(const Tokenizer& tokenizer) {
  if (!tokenizer.is_for_items()) return {opening_token(tokenizer), find_token(tokenizer, "\n")};
  return {tokenizer.start_of_text(), tokenizer.end_of_text(), tokenizer.keeps_items_as_given()};
}

std::string without_prefix_space(const Tokenizer& tokenizer, std::string text) {
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  return bpe != nullptr && bpe->prefix_space && text.starts_with(' ') ? text.substr(1) : std::move(text);
}

void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) {
  const auto& [main, val] = texts;
  const auto require = [&](const Text& text, int64_t found, int64_t needed, const char* reason) {
    if (found >= needed) return;
    fail("{} has {} {}s, but --context {} needs at least {}{}", text.name(), found, tokenizer.unit(), context, needed,
         reason);
  };
  if (corpus.train.has_answers()) {
    check_dialogues_fit(main, corpus.train.unselected(), context);
    if (val) check_dialogues_fit(*val, corpus.val, context);
  }
  if (corpus.train.are_items()) return;
  if (val) {
    require(main, corpus.train.size(), context + 1, "");
    return require(*val, corpus.val.size(), context + 1, "");
  }
  require(main, corpus.size(), 10 * context + 1,
          ", so that a tenth fills a validation sequence. For a list, give --items lines");
  require(main, corpus.val.size(), 2, " to validate on");
  for (int64_t i = 0; i < corpus.train.parts(); ++i) {
    if (corpus.train.targets(i) >= context) return;
  }
  fail("--context {} is longer than what lies between the validation blocks of {}; give --split last", context,
       main.name());
}

}  // namespace flashgrad::gpt::detail
