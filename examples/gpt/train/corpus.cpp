#include "corpus.h"

#include <flashgrad/ops/views.h>
#include <fmt/format.h>

#include "../store/sweep_record.h"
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

Tokenizer Texts::vocabulary(const std::optional<Tokenizer>& pretrained) const {
  const Tokenizer tokenizer = pretrained ? pretrained->extended(main) : Tokenizer(main);
  return val ? tokenizer.extended(*val) : tokenizer;
}

Corpus Texts::encode(const Tokenizer& tokenizer) const {
  const Tensor tokens = tokenizer.encode(main);
  if (val) return {tokens, tokenizer.encode(*val)};
  const int64_t split = tokens.numel() * 9 / 10;
  return {slice(tokens, 0, 0, split), slice(tokens, 0, split)};
}

void Texts::check_length(const Corpus& corpus, int64_t context, const Tokenizer& tokenizer) const {
  const auto require = [&](const Text& text, int64_t found, int64_t needed, const char* reason) {
    if (found >= needed) return;
    throw Error(fmt::format("{} has {} {}s, but --context {} needs at least {}{}", text.name(), found, tokenizer.unit(),
                            context, needed, reason));
  };
  if (!val) return require(main, corpus.size(), 10 * context + 1, ", so that the last tenth fills a validation window");
  require(main, corpus.train.numel(), context + 1, "");
  require(*val, corpus.val.numel(), context + 1, "");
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
