// Reading a model's folder, and writing one so that it holds a complete model wherever the writer is killed.
#include <fcntl.h>
#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/tensor/safetensors.h>
#include <fnmatch.h>

#include <fstream>
#include <set>

#include "../../checkpoint.h"
#include "../../data/items.h"
#include "../../model/model_registry.h"
#include "../../util/json.h"
#include "internal.h"

namespace flashgrad::gpt::detail {

Json read_json(const std::filesystem::path& file) {
  const std::string text = read_text_file(file);
  try {
    return explaining(file.string() + " is refused: ", [&] { return parse_json(text); });
  } catch (const Json::exception& error) {
    fail("{} is damaged: {:.200}", file.string(), error.what());
  }
}

Json read_optional_json(const std::filesystem::path& file) { return exists(file) ? read_json(file) : Json::object(); }

void require_fields(const char* file, const Json& actual, const Json& expected) {
  for (const auto& [key, value] : expected.get_ref<const Json::object_t&>()) {
    const auto found = actual.find(key);
    if (found == actual.end() || found->is_null() || *found == value) continue;
    fail("in {}, {} is {}, and flashgrad has only {}", file, key, found->is_primitive() ? found->dump() : "set",
         value.dump());
  }
}

void check_names_a_folder(const std::filesystem::path& folder) {
  const std::string ending = lowercased(folder.extension());
  for (const char* format : {".gguf", ".ggml", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5",
                             ".tflite", ".zip", ".tar", ".gz", ".tgz"}) {
    if (ending != format) continue;
    fail("--to {} names a {} file, but export writes a folder for transformers{}", folder.string(), ending,
         ending == ".gguf" ? ". llama.cpp's convert_hf_to_gguf.py takes such a folder" : "");
  }
}

namespace {

namespace fs = std::filesystem;

/// Inside the folder, so that it is on the same file system, wherever that is mounted.
constexpr const char* workspace_name = ".export";

/// Beside the tokenizer's files, what transformers, PEFT or llama.cpp's converter would take for part of the model.
constexpr std::array model_file_patterns = {config_file,
                                            weights_file,
                                            "model*-of-*.safetensors",
                                            "model.safetensors.index.json",
                                            "pytorch_model.bin",
                                            "pytorch_model-*-of-*.bin",
                                            "pytorch_model.bin.index.json",
                                            "tf_model.h5",
                                            "flax_model.msgpack",
                                            adapter_file,
                                            adapter_weights_file,
                                            "adapter_model.bin",
                                            "tokenizer.model",
                                            "tiktoken.model",
                                            chat_templates_folder};

/// The file without which nothing reads the model or the adapter in this folder.
const char* key_file_in(const fs::path& folder) {
  std::error_code ignored;
  return exists(folder / adapter_file, ignored) ? adapter_file : config_file;
}

/// The folder itself, or the new model's complete copy if its writer was killed while moving the files in.
fs::path whole_model_in(const fs::path& folder) {
  std::error_code ignored;
  const fs::path whole = folder / workspace_name / "whole";
  const char* key = key_file_in(whole);
  const bool is_in_place = exists(folder / config_file, ignored) || exists(folder / key, ignored);
  return !is_in_place && exists(whole / key, ignored) ? whole : folder;
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Shards may have any name. A damaged index is replaced like any other.
std::set<std::string> indexed_shards(const fs::path& folder) try {
  const Json shards = read_json(folder / "model.safetensors.index.json").at("weight_map");
  return {shards.begin(), shards.end()};
} catch (const std::exception&) {
  return {};
}

std::set<std::string> model_files(const fs::path& folder) {
  const std::set<std::string> shards = indexed_shards(folder);
  std::set<std::string> names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) {
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
    return std::ranges::none_of(model_file_patterns, matches) && std::ranges::none_of(tokenizer_file_names, matches) &&
           !(shards.contains(name) && matches("*.safetensors"));
  });
  return names;
}

void check_may_replace(const fs::path& folder, bool overwrite) {
  const std::set<std::string> replaced = model_files(folder);
  if (!overwrite && !replaced.empty())
    fail("{} already holds {}; give --overwrite to replace it", folder.string(), *replaced.begin());
  // This may be someone's backup, so it is not ours to delete.
  for (const std::string& name : names_in(folder)) {
    if (replaced.contains(name) || fnmatch("model*.safetensors", name.c_str(), 0) != 0) continue;
    fail("{} holds {}, which llama.cpp would read as a part of the new model; move or rename it", folder.string(),
         name);
  }
}

/// Locks and writes a folder. It removes its workspace, unless that holds the only complete model.
class ModelWriter {
 public:
  explicit ModelWriter(fs::path folder)
      : folder_(std::move(folder)), handle_(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    if (handle_ < 0) fail_to("open the folder", folder_);
    if (!handle_.try_lock()) throw Error("another process is writing into " + folder_.string());
  }
  ~ModelWriter() {
    std::error_code ignored;
    if (whole_model_in(folder_) == folder_) remove_all(workspace_, ignored);
  }

  void prepare(const std::function<void(const fs::path&)>& write) const {
    remove_all(workspace_);
    create_directories(workspace_ / "partial");
    std::error_code ignored;
    permissions(workspace_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove, ignored);
    write(workspace_ / "partial");
    rename(workspace_ / "partial", workspace_ / "whole");
  }

  /// A model needs all of its files, so config.json (or the adapter's) is removed first and put in last. In between
  /// there are only renames, and the complete copy stays in the workspace.
  void put_in_place() const {
    const fs::path coming = workspace_ / "coming";
    const fs::path leaving = workspace_ / "leaving";
    link_or_copy(workspace_ / "whole", coming);
    remove_all(leaving);
    create_directory(leaving);
    std::set<std::string> old_names = model_files(folder_);
    std::set<std::string> new_names = names_in(coming);
    // A file that its owner has made private stays so.
    std::error_code ignored;
    for (const std::string& name : new_names) {
      if (!is_regular_file(folder_ / name)) continue;
      permissions(coming / name, status(folder_ / name).permissions() | fs::perms::owner_write, ignored);
    }

    for (const char* key : {config_file, adapter_file}) {
      if (old_names.erase(key) > 0) rename(folder_ / key, leaving / key);
    }
    for (const std::string& name : old_names) rename(folder_ / name, leaving / name);
    const char* key = key_file_in(coming);
    new_names.erase(key);
    for (const std::string& name : new_names) rename(coming / name, folder_ / name);
    rename(coming / key, folder_ / key);
    handle_.flush(folder_);
  }

 private:
  static void link_or_copy(const fs::path& from, const fs::path& to) {
    std::error_code no_links;
    remove_all(to);
    copy(from, to, fs::copy_options::recursive | fs::copy_options::create_hard_links, no_links);
    if (no_links) copy(from, to, fs::copy_options::recursive | fs::copy_options::skip_existing);
  }

  fs::path folder_;
  fs::path workspace_ = folder_ / workspace_name;
  FileDescriptor handle_;
};

}  // namespace

void replace_model(const fs::path& folder, bool overwrite, const std::function<void(const fs::path&)>& write) try {
  create_directories(folder);
  const ModelWriter writer(folder);
  if (whole_model_in(folder) != folder) writer.put_in_place();
  check_may_replace(folder, overwrite);
  writer.prepare(write);
  writer.put_in_place();
} catch (const fs::filesystem_error& error) {
  fail("cannot write into the folder {}: {}", folder.string(), error.code().message());
}

}  // namespace flashgrad::gpt::detail

namespace flashgrad::gpt {

namespace fs = std::filesystem;
using detail::config_file;
using detail::Json;

namespace {

/// In config.json, what --items the model was trained with.
constexpr const char* items_field = "flashgrad_items";

std::string item_rule_of(const fs::path& folder, const Json& config) {
  // The first exports noted only that there were items, among the tokenizer's options.
  const Json options = detail::read_optional_json(folder / "tokenizer_config.json");
  const std::string otherwise = detail::field_or(options, items_field, false) ? "lines" : "none";
  std::string rule = detail::field_or(config, items_field, otherwise);
  detail::explaining(fmt::format("in {}, {} is wrong: ", config_file, items_field), [&] { detail::ItemRule{rule}; });
  return rule;
}

void check_no_adapter(const fs::path& folder) {
  if (!exists(folder / detail::adapter_file)) return;
  fail(
      "it holds a PEFT adapter ({}), which flashgrad does not apply. Merge it with PEFT's merge_and_unload, "
      "and save the result into a new folder",
      detail::adapter_file);
}

}  // namespace

bool is_hugging_face_folder(const fs::path& path) {
  std::error_code ignored;
  const fs::path whole = detail::whole_model_in(path);
  const bool has_model = exists(whole / detail::key_file_in(whole), ignored);
  return has_model && !exists(checkpoint_path(path, Which::last), ignored) &&
         !exists(checkpoint_path(path, Which::best), ignored);
}

LoadedAnyModel detail::read_hugging_face(const fs::path& folder, const LoadModelOptions& options) {
  const std::string refusal = fmt::format("cannot use the model in {}: ", folder.string());
  const auto load = [&]() -> LoadedAnyModel {
    const NoGrad no_grad;
    const fs::path whole = whole_model_in(folder);
    check_no_adapter(whole);
    Json json = read_json(whole / config_file);
    const ModelConfig config = config_from_json(json);
    // The tokenizer keeps this for the export, also where it was left to its default.
    if (config.architecture != Architecture::gpt2) json["max_position_embeddings"] = config.context;
    const Settings settings{.model = config, .items = item_rule_of(whole, json)};
    const std::vector<fs::path> files = weight_files(whole);
    auto model = make_model(config, read_weights(files, config), options.device, options.keep_bfloat16);
    model->eval();
    const Tokenizer tokenizer = read_tokenizer_files(whole, json, config.vocabulary);
    if (settings.items != "none" && !tokenizer.end_of_text())
      fail("{} has {}, but the tokenizer has no token to end an item", config_file, items_field);
    return {std::move(model), tokenizer.for_items(settings.items != "none"), settings, {}, files[0]};
  };
  try {
    return explaining(refusal, load);
  } catch (const Json::exception& error) {
    throw Error(refusal + "one of its JSON files is not as transformers writes it: " + error.what());
  }
}

void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const fs::path& folder,
                         const ExportOptions& options) {
  detail::check_names_a_folder(folder);
  const Json kept = detail::kept_config(tokenizer);
  ModelConfig config;
  Json json;
  std::tie(config, json) = detail::config_for_export(model.config(), kept);
  const std::optional<int64_t> end = tokenizer.end_of_text();
  json["bos_token_id"] = json["eos_token_id"] = end ? Json(*end) : Json();
  if (config.architecture != Architecture::gpt2) json["pad_token_id"] = nullptr;  // NanoChat's default is a token
  for (const char* key : {"tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (kept.contains(key)) json[key] = kept[key];
  }
  const bool has_rule = detail::ItemRule(options.items).kind != detail::ItemRule::none;
  json[items_field] = !tokenizer.is_for_items() ? "none" : has_rule ? options.items : "lines";

  detail::replace_model(folder, options.overwrite, [&](const fs::path& empty) {
    const NoGrad no_grad;
    save_safetensors(
        empty / detail::weights_file,
        {detail::weights_for_export(model.weights_for(config), model.config(), config), {{"format", "pt"}}});
    detail::write_tokenizer_files(tokenizer, config.context, empty);
    detail::write_json(empty / config_file, json);
  });
}

}  // namespace flashgrad::gpt
