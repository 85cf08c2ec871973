#include "corpus.h"

#include <flashgrad/ops/views.h>
#include <fmt/format.h>

namespace flashgrad::gpt::detail {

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

Texts read_texts(const std::vector<std::string>& data, const std::vector<std::string>& val_data, Encoding encoding,
                 const std::filesystem::path& run_folder, RunObserver& observer) {
  const auto read = [&](const std::vector<std::string>& paths) {
    for (const std::filesystem::path path : paths) {
      std::error_code missing;
      if (!std::filesystem::equivalent(path, run_folder, missing)) continue;
      throw Error("--out " + run_folder.string() + " is also the text's folder; give the run a folder of its own");
    }
    Text text = Text::read({paths.begin(), paths.end()}, {.encoding = encoding, .exclude = run_folder});
    for (const SkippedFile& file : text.skipped())
      observer.notice("skipped " + file.path.string() + ": " + file.reason);
    return text;
  };
  if (data.empty()) throw Error("--data is needed: the files or folders of text to learn");
  return {read(data), val_data.empty() ? std::nullopt : std::optional(read(val_data))};
}

}  // namespace flashgrad::gpt::detail
