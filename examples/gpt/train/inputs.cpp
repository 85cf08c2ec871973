// What runs read: their texts, and the model that they start from.
#include <flashgrad/flashgrad.h>

#include "../store/private_file.h"
#include "../store/sweep_record.h"
#include "../util/strings.h"
#include "plan.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

Texts read_texts(const Settings& settings, TextOptions options, bool holds_out) {
  const auto read = [&](const std::vector<std::string>& paths) {
    for (const fs::path path : paths) {
      std::error_code missing;
      if (!std::filesystem::equivalent(path, options.exclude, missing)) continue;
      throw Error("--out " + options.exclude.string() + " is also the text's folder; give the run a folder of its own");
    }
    return Text::read({paths.begin(), paths.end()}, options);
  };
  if (settings.data.empty()) throw Error("--data is needed: the files or folders of text to learn");
  std::optional<Text> val;
  if (!settings.val_data.empty()) val = read(settings.val_data);
  if (val && holds_out) {
    for (const auto& [path, fingerprint] : val->files()) options.held_out.push_back(path);
  }
  return {read(settings.data), std::move(val)};
}

/// As in "; new: a.txt; changed: b.txt". Empty if that is not known.
std::string describe_differences(const Texts& texts, const std::map<std::string, std::string>& fingerprints) {
  const std::map<std::string, std::string> now = file_fingerprints(texts);
  if (now.empty() || fingerprints.empty()) return "";
  std::map<std::string, std::vector<std::string>> kinds;
  for (const auto& [path, fingerprint] : now) {
    const auto before = fingerprints.find(path);
    if (before == fingerprints.end() || before->second != fingerprint)
      kinds[before == fingerprints.end() ? "new" : "changed"].push_back(path);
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

}  // namespace

std::map<std::string, std::string> file_fingerprints(const Texts& texts) {
  std::map<std::string, std::string> found;
  for (const Text* text : {&texts.main, texts.val ? &*texts.val : &texts.main}) {
    for (const auto& [path, fingerprint] : text->files())
      found[repair_utf8(absolute(path).lexically_normal().string())] = fingerprint;
  }
  if (found.size() > 10'000) found.clear();
  return found;
}

std::shared_ptr<const Texts> Inputs::texts(const Settings& settings, const std::string& encoding,
                                           const fs::path& run_folder, RunObserver& observer,
                                           const std::string& digest) {
  std::shared_ptr<const Texts> texts = texts_[{settings.encoding, settings.items}];
  if (!texts) {
    const TextOptions options{
        .encoding = encoding, .exclude = enclosing_sweep(run_folder).value_or(run_folder), .items = settings.items};
    texts = std::make_shared<const Texts>(read_texts(settings, options, true));
    // A run from before format 3 also trained on validation files inside its folders, and resumes on that same text.
    if (!digest.empty() && texts->digest() != digest && texts->val && !texts->main.skipped().empty()) {
      Texts whole = read_texts(settings, options, false);
      if (whole.digest() == digest) texts = std::make_shared<const Texts>(std::move(whole));
    }
    if (shared_) texts_[{settings.encoding, settings.items}] = texts;
  }
  for (const std::string& notice : texts->main.notices()) observer.notice(notice);
  for (const std::string& notice : texts->val ? texts->val->notices() : std::vector<std::string>())
    observer.notice(notice);
  return texts;
}

std::shared_ptr<const SourceModel> Inputs::source(const fs::path& path) {
  if (path.empty() || source_) return source_;
  const auto source = std::make_shared<SourceModel>(SourceModel{load_any_model(path, {.keep_bfloat16 = true})});
  source->items = read_known_items(source->path);
  source->digest = checksum(source->model->weights());
  if (shared_) source_ = source;
  return source;
}

Error changed_text(const Texts& texts, const std::string& differences, const fs::path& folder) {
  return Error(
      fmt::format("the text in {} has changed since the run began{}. Put it back or give it with --data, or train on "
                  "the new text with --init-from {}",
                  texts.name(), differences, shell_word(folder.string())));
}

std::vector<std::string> absolute_paths(const std::vector<std::string>& paths) {
  std::vector<std::string> result;
  result.reserve(paths.size());
  for (const std::string& path : paths) result.push_back(path.empty() ? path : fs::absolute(path).string());
  return result;
}

std::shared_ptr<const Texts> read_same_texts(const fs::path& folder, const CheckpointInfo& info, Inputs& inputs,
                                             RunObserver& observer) {
  const Settings& settings = info.settings;
  if (settings.data.empty())
    fail("{} lacks its {}, which says where the text is; give --data, and any --val-data", folder.string(),
         private_file_name);
  for (const auto& [flag, paths] : {std::pair{"--data", settings.data}, std::pair{"--val-data", settings.val_data}}) {
    for (const std::string& path : paths) {
      if (!fs::exists(path)) fail("{} does not exist; if the text has moved, give {}", path, flag);
    }
  }
  const std::string& digest = info.progress.text_digest;
  const std::string encoding = info.tokenizer.encoding_for(settings.encoding);
  std::shared_ptr<const Texts> texts = inputs.texts(settings, encoding, folder, observer, digest);
  check_ranks_agree("text", texts->digest());
  if (digest.empty() || texts->digest() == digest) return texts;
  throw changed_text(*texts, describe_differences(*texts, info.progress.text_files), folder);
}

void check_ranks_agree(const std::string& what, const std::string& value) {
  if (distributed::world_size() == 1) return;
  std::vector<double> hashes(distributed::world_size());
  hashes[distributed::rank()] = static_cast<double>(std::hash<std::string>()(value) >> 12);  // 52 bits fit a double
  hashes = distributed::all_reduce(tensor(hashes)).to_vector<double>();
  const auto other = std::ranges::find_if(hashes, [&](double hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return;
  fail("the {} of rank {} differs from that of rank 0; every process needs the same", what, other - hashes.begin());
}

void check_ranks_agree(const Settings& settings) {
  check_ranks_agree("model", settings.model.architecture_name() + " " + settings.model.attention);
  for (const Setting& setting : list_settings(settings)) {
    if (setting.name != "device" && setting.name != "threads") check_ranks_agree("--" + setting.name, setting.value);
  }
}

}  // namespace flashgrad::gpt::detail
