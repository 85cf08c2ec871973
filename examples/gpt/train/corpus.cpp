#include "corpus.h"

#include <flashgrad/ops/views.h>
#include <fmt/format.h>

#include "../store/sweep_record.h"
#include "../text/bpe_training.h"
#include "../text/phrasing.h"
#include "../text/utf8.h"

namespace flashgrad::gpt::detail {

std::map<std::string, std::string> Texts::file_fingerprints() const {
  std::map<std::string, std::string> found;
  for (const Text* text : {&main, val ? &*val : &main}) {
    const std::vector<std::string> fingerprints = text->file_fingerprints();
    for (size_t i = 0; const std::filesystem::path& file : text->files()) {
      found[repair_utf8(absolute(file).lexically_normal().string())] = fingerprints[i++];
    }
  }
  if (found.size() > 10'000) found.clear();
  return found;
}

std::string Texts::differences_from(const std::map<std::string, std::string>& fingerprints) const {
  const std::map<std::string, std::string> now = file_fingerprints();
  if (now.empty() || fingerprints.empty()) return "";
  std::map<std::string, std::vector<std::string>> kinds;
  for (const auto& [path, fingerprint] : now) {
    const auto before = fingerprints.find(path);
    if (before == fingerprints.end() || before->second != fingerprint) {
      kinds[before == fingerprints.end() ? "new" : "changed"].push_back(path);
    }
  }
  for (const auto& [path, fingerprint] : fingerprints) {
    if (!now.contains(path)) kinds["gone"].push_back(path);
  }
  constexpr size_t most_named = 5;
  std::string text;
  for (const auto& [kind, paths] : kinds) {
    for (size_t i = 0; i < std::min(paths.size(), most_named); ++i)
      text += (i == 0 ? "; " + kind + ": " : ", ") + paths[i];
    if (paths.size() > most_named) text += fmt::format(" and {} more", paths.size() - most_named);
  }
  return text;
}

Split Texts::split(const Settings& settings) const {
  Split split;
  if (main.item_count() > 0) {
    split = Split::of_items(main);
  } else if (!val) {
    split = settings.split == "blocks" ? Split::in_blocks(main.size()) : Split{{main.size() * 9 / 10}, {false, true}};
  }
  if (val) split.validates.assign(std::max<int64_t>(main.item_count(), 1), false);
  return split;
}

Tokenizer Texts::vocabulary(const Settings& settings, const std::optional<Tokenizer>& pretrained) const {
  const bool items = main.item_count() > 0;
  if (const int64_t size = bpe_size(settings.tokenizer); size > 0 && !pretrained) {
    const Split parts = split(settings);
    return Tokenizer(train_bpe(main, size - (items ? 1 : 0), parts.cuts, parts.validates)).for_items(items);
  }
  const Tokenizer tokenizer = pretrained ? pretrained->extended(main) : Tokenizer(main);
  return (val ? tokenizer.extended(*val) : tokenizer).for_items(items);
}

Corpus Texts::encode(const Tokenizer& tokenizer, const Settings& settings, RunObserver& observer) const {
  const bool items = main.item_count() > 0;
  if (!items && val) return {Passages(tokenizer.encode(main)), Passages(tokenizer.encode(*val))};
  const Split parts = split(settings);
  if (!items && settings.split == "last") {
    // A BPE of our own must not have seen any of the validation text.
    const bool by_character = bpe_size(settings.tokenizer) > 0;
    const auto [tokens, bounds] = encode_parts(tokenizer, main, by_character ? parts.cuts : std::vector<int64_t>());
    const int64_t cut = by_character ? bounds[1] : tokens.numel() * 9 / 10;
    return {Passages(slice(tokens, 0, 0, cut)), Passages(slice(tokens, 0, cut))};
  }
  const std::optional<ItemMarks> marks = items ? std::optional(marks_of(tokenizer)) : std::nullopt;
  const auto encoded = std::make_shared<const EncodedParts>(encode_parts(tokenizer, main, parts.cuts));
  const Passages train(encoded, parts.side(false), marks);
  if (train.count() == 0) {
    throw Error(main.name() +
                " has only one different item, and a run needs another to validate on. Is --items right?");
  }
  if (!val) return {train, {encoded, parts.side(true), marks}, parts.item_hashes};

  const auto is_known = [sorted = parts.item_hashes.span<const int64_t>()](int64_t hash) {
    return std::ranges::binary_search(sorted, hash);
  };
  if (const int64_t shared = std::ranges::count_if(hash_items(*val), is_known); shared > 0) {
    observer.notice(fmt::format("{} of the {} items in {} are also training items", with_commas(shared),
                                with_commas(val->item_count()), val->name()));
  }
  return {train, {encode_parts(tokenizer, *val), marks}, parts.item_hashes};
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
  return {opening_token(tokenizer), tokenizer.is_for_items() ? tokenizer.end_of_text() : find_token(tokenizer, "\n")};
}

void Texts::check_length(const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) const {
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

Texts read_texts(const std::vector<std::string>& data, const std::vector<std::string>& val_data, TextOptions options,
                 const std::filesystem::path& run_folder, RunObserver& observer) {
  const std::filesystem::path own_folder = enclosing_sweep(run_folder).value_or(run_folder);
  options.exclude = own_folder;
  const auto read = [&](const std::vector<std::string>& paths) {
    for (const std::filesystem::path path : paths) {
      std::error_code missing;
      if (!std::filesystem::equivalent(path, own_folder, missing)) continue;
      throw Error("--out " + own_folder.string() + " is also the text's folder; give the run a folder of its own");
    }
    Text text = Text::read({paths.begin(), paths.end()}, options);
    for (const std::string& notice : text.notices()) observer.notice(notice);
    return text;
  };
  if (data.empty()) throw Error("--data is needed: the files or folders of text to learn");
  return {read(data), val_data.empty() ? std::nullopt : std::optional(read(val_data))};
}

}  // namespace flashgrad::gpt::detail
