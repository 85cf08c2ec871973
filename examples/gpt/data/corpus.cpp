#include "corpus.h"

#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/views.h>
#include <fmt/format.h>

#include <cstring>

#include "../model/generation.h"
#include "../util/strings.h"
#include "items.h"
#include "token_encoder.h"

namespace flashgrad::gpt::detail {
namespace {

int64_t count_among(const std::vector<int64_t>& hashes, const Tensor& sorted) {
  const std::span set = sorted.span<const int64_t>();
  return std::ranges::count_if(hashes, [&](int64_t hash) { return std::ranges::binary_search(set, hash); });
}

/// Copies the parts into `target`, one after another. That may be the text itself, since they only move forward.
EncodedParts gather_parts(const EncodedParts& text, const std::vector<uint32_t>& parts, const Tensor& target) {
  std::vector<int64_t> bounds = {0};
  with_ids(text.tokens, [&]<class Id>(std::span<const Id> ids) {
    for (const uint32_t part : parts) {
      const int64_t count = text.bounds[part + 1] - text.bounds[part];
      std::memmove(target.span<Id>().data() + bounds.back(), ids.data() + text.bounds[part], count * sizeof(Id));
      bounds.push_back(bounds.back() + count);
    }
  });
  return {narrow(target, 0, 0, bounds.back()), bounds};
}

/// The training text closes up over the blocks, as files are joined, so that any context fits between them.
Corpus around_blocks(const EncodedParts& text, const Split& split) {
  const std::vector<uint32_t> blocks = split.side(true);
  int64_t size = 0;
  for (const uint32_t block : blocks) size += text.bounds[block + 1] - text.bounds[block];
  Passages val(gather_parts(text, blocks, empty({size}, {text.tokens.dtype()})), std::nullopt);
  return {Passages(gather_parts(text, split.side(false), text.tokens).tokens), std::move(val)};
}

std::vector<int64_t> hashes_of_side(const Split& split, bool validation) {
  const std::vector<uint32_t> items = split.side(validation);
  std::vector<int64_t> hashes(items.size());
  std::ranges::transform(items, hashes.begin(), [&](uint32_t item) { return split.item_hashes[item]; });
  return hashes;
}

KnownItems known_items(const Split& split, const EncodedParts& encoded, const Tokenizer& tokenizer,
                       const KnownItems& earlier) {
  const Tensor trained = hash_set(hashes_of_side(split, false), earlier.trained);
  std::vector<int64_t> all = split.item_hashes;
  std::vector<int64_t> first_tokens(tokenizer.size());
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  with_ids(encoded.tokens, [&](auto ids) {
    for (size_t item = 0; bpe != nullptr && item < split.held_out.size(); ++item) {
      const auto own = ids.subspan(encoded.bounds[item], encoded.bounds[item + 1] - encoded.bounds[item]);
      if (!own.empty() && !split.held_out[item]) ++first_tokens[own[0]];
      // The model writes an item as its tokens spell it, which differs from the file if the tokenizer normalises.
      const int64_t spelled = item_hash(item_text(tokenizer, std::vector<int64_t>(own.begin(), own.end())));
      if (spelled != all[item]) all.push_back(spelled);
    }
  });
  return {hash_set(std::move(all), earlier.all), trained, tokenizer.start_of_text() ? Tensor() : tensor(first_tokens)};
}

Corpus encode_items(const Texts& texts, const Split& split, const Tokenizer& tokenizer, const KnownItems& earlier,
                    RunObserver& observer) {
  const ItemMarks marks = marks_of(tokenizer);
  const auto encoded = std::make_shared<const EncodedParts>(encode_parts(tokenizer, texts.main));
  const Passages train(encoded, split.side(false), marks);
  if (train.count() == 0) {
    throw Error(texts.main.name() +
                " has only one different item, and a run needs another to validate on. Is --items right?");
  }
  Corpus corpus{
      train,
      texts.val ? Passages(encode_parts(tokenizer, *texts.val), marks) : Passages(encoded, split.side(true), marks),
      known_items(split, *encoded, tokenizer, earlier)};
  if (!texts.val && !earlier.trained.defined()) return corpus;

  const std::vector<int64_t> validated = texts.val ? hash_items(*texts.val) : hashes_of_side(split, true);
  if (const int64_t shared = count_among(validated, corpus.items.trained); shared > 0) {
    observer.notice(fmt::format("{} of the {} validation items are also training items{}", with_commas(shared),
                                with_commas(std::ssize(validated)),
                                earlier.trained.defined() ? ", of this run or of one that it started from" : ""));
  }
  return corpus;
}

}  // namespace

Split choose_split(const Texts& texts, Settings& settings, const KnownItems& earlier) {
  const Text& text = texts.main;
  if (text.item_count() > 0) {
    if (!texts.val) return Split::of_items(hash_items(text), earlier.trained);
    return {.held_out = std::vector<bool>(text.item_count()), .item_hashes = hash_items(text)};
  }
  if (texts.val) return {.held_out = {false}};
  if (settings.split == "content") {
    const std::optional<Split> split = Split::by_content(text, settings.split_block);
    settings.split_block = split ? split->block_length : 0;
    if (split) return *split;
    settings.split = "last";
  }
  return settings.split == "blocks" ? Split::in_blocks(text.size()) : Split{{text.size() * 9 / 10}, {false, true}};
}

double repeated_share(const Texts& texts, const Split& split) {
  const Text& val = texts.val ? *texts.val : texts.main;
  const CharacterRanges validated = texts.val ? CharacterRanges{{0, val.size()}} : split.ranges(true, val.size());
  const CharacterRanges repeated = repeated_parts(val, validated, texts.main, split.ranges(false, texts.main.size()));
  return static_cast<double>(total_length(repeated)) /
         static_cast<double>(std::max<int64_t>(total_length(validated), 1));
}

Tokenizer choose_tokenizer(const Texts& texts, const Split& split, const Settings& settings,
                           const Tokenizer* pretrained) {
  const bool items = texts.main.item_count() > 0;
  if (const int64_t size = bpe_size(settings.tokenizer); size > 0 && pretrained == nullptr) {
    return Tokenizer(train_bpe(texts.main, size - (items ? 1 : 0), split.cuts, split.held_out)).for_items(items);
  }
  const Tokenizer tokenizer = pretrained != nullptr ? pretrained->extended(texts.main) : Tokenizer(texts.main);
  return (texts.val ? tokenizer.extended(*texts.val) : tokenizer).for_items(items);
}

Corpus encode_corpus(const Texts& texts, const Split& split, const Tokenizer& tokenizer, const Settings& settings,
                     const KnownItems& earlier, RunObserver& observer) {
  const Text& text = texts.main;
  if (text.item_count() > 0) return encode_items(texts, split, tokenizer, earlier, observer);
  // A model that now learns one text still knows the items that it has met.
  const auto knowing_items = [&](Corpus corpus) {
    corpus.items = {earlier.all, earlier.trained};
    return corpus;
  };
  if (texts.val) return knowing_items({Passages(tokenizer.encode(text)), Passages(tokenizer.encode(*texts.val))});
  if (settings.split == "content")
    return knowing_items(around_blocks(encode_parts(tokenizer, text, split.cuts), split));
  if (settings.split == "blocks") {
    const auto encoded = std::make_shared<const EncodedParts>(encode_parts(tokenizer, text, split.cuts));
    return knowing_items({{encoded, split.side(false)}, {encoded, split.side(true)}});
  }
  // A BPE of our own must not have seen any of the validation text.
  const bool by_character = bpe_size(settings.tokenizer) > 0;
  const auto [tokens, bounds] = encode_parts(tokenizer, text, by_character ? split.cuts : std::vector<int64_t>());
  const int64_t cut = by_character ? bounds[1] : tokens.numel() * 9 / 10;
  return knowing_items({Passages(slice(tokens, 0, 0, cut)), Passages(slice(tokens, 0, cut))});
}

int64_t Corpus::item_length(double share) const {
  if (!train.are_items()) return 0;
  std::map<int64_t, int64_t> counts;
  for (int64_t i = 0; i < train.count(); ++i) ++counts[train.targets(i)];
  int64_t within = 0;
  for (const auto& [length, count] : counts) {
    within += count;
    if (static_cast<double>(within) >= share * static_cast<double>(train.count())) return length;
  }
  return 0;
}

ItemMarks marks_of(const Tokenizer& tokenizer) {
  if (!tokenizer.is_for_items()) return {opening_token(tokenizer), find_token(tokenizer, "\n")};
  return {tokenizer.start_of_text(), tokenizer.end_of_text(), tokenizer.keeps_items_as_given()};
}

void check_length(const Texts& texts, const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) {
  const auto& [main, val] = texts;
  const auto require = [&](const Text& text, int64_t found, int64_t needed, const char* reason) {
    if (found >= needed) return;
    throw Error(fmt::format("{} has {} {}s, but --context {} needs at least {}{}", text.name(), found, tokenizer.unit(),
                            context, needed, reason));
  };
  if (corpus.train.are_items()) return;
  if (val) {
    require(main, corpus.train.size(), context + 1, "");
    return require(*val, corpus.val.size(), context + 1, "");
  }
  require(main, corpus.size(), 10 * context + 1,
          ", so that a tenth fills a validation window. For a list, give --items lines");
  require(main, corpus.val.size(), 2, " to validate on");
  for (int64_t i = 0; i < corpus.train.count(); ++i) {
    if (corpus.train.targets(i) >= context) return;
  }
  throw Error(
      fmt::format("--context {} is longer than what lies between the validation blocks of {}; give --split last",
                  context, main.name()));
}

}  // namespace flashgrad::gpt::detail
