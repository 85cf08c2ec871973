#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/tensor/safetensors.h>
#include <fmt/format.h>

#include <cctype>

#include "../../data/items.h"
#include "../../util/strings.h"
#include "../hugging_face.h"
#include "config.h"
#include "replacement.h"
#include "tokenizer_files.h"
#include "weights.h"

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
  throw Error(fmt::format(
      "it holds a PEFT adapter ({}), which flashgrad does not apply. Merge it with PEFT's merge_and_unload, "
      "and save the result into a new folder",
      detail::adapter_file));
}

/// Such a name asks for one file in another format, which is not what would come.
void check_names_a_folder(const fs::path& folder) {
  std::string ending = folder.extension();
  for (char& letter : ending) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  for (const char* format : {".gguf", ".ggml", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5",
                             ".tflite", ".zip", ".tar", ".gz", ".tgz"}) {
    if (ending != format) continue;
    throw Error(fmt::format("--to {} names a {} file, but export writes a folder for transformers{}", folder.string(),
                            ending,
                            ending == ".gguf" ? ". llama.cpp's convert_hf_to_gguf.py takes such a folder" : ""));
  }
}

}  // namespace

bool is_hugging_face_folder(const fs::path& path) {
  std::error_code ignored;
  const bool has_model =
      exists(detail::whole_model_in(path) / config_file, ignored) || exists(path / detail::adapter_file, ignored);
  return has_model && !exists(checkpoint_path(path, Which::last), ignored) &&
         !exists(checkpoint_path(path, Which::best), ignored);
}

LoadedModel detail::read_hugging_face(const fs::path& folder, const LoadModelOptions& options) {
  const std::string refusal = fmt::format("cannot use the model in {}: ", folder.string());
  const auto load = [&]() -> LoadedModel {
    const NoGrad no_grad;
    const fs::path whole = whole_model_in(folder);
    check_no_adapter(whole);
    Json json = read_json(whole / config_file);
    const ModelConfig config = config_from_json(json);
    // The tokenizer keeps this for the export, also where it was left to its default.
    if (config.architecture != Architecture::gpt2) json["max_position_embeddings"] = config.context;
    const Settings settings{.model = config, .items = item_rule_of(whole, json)};
    const std::vector<fs::path> files = weight_files(whole);
    Gpt model = GptLoader::adopt(config, read_weights(files, config), options.device, options.keep_bfloat16);
    model.eval();
    const Tokenizer tokenizer = read_tokenizer_files(whole, json, config.vocabulary);
    if (settings.items != "none" && !tokenizer.end_of_text())
      throw Error(fmt::format("{} has {}, but the tokenizer has no token to end an item", config_file, items_field));
    return {std::move(model), tokenizer.for_items(settings.items != "none"), settings, {}, files[0]};
  };
  try {
    return explaining(refusal, load);
  } catch (const Json::exception& error) {
    throw Error(refusal + "one of its JSON files is not as transformers writes it: " + error.what());
  }
}

LoadedModel load_hugging_face(const fs::path& folder, Device device) {
  return detail::read_hugging_face(folder, {device});
}

void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const fs::path& folder,
                         const ExportOptions& options) {
  check_names_a_folder(folder);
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
    save_safetensors(empty / detail::weights_file,
                     {detail::to_their_layout(model.weights_for(config), model.config(), config), {{"format", "pt"}}});
    detail::write_tokenizer_files(tokenizer, config.context, empty);
    detail::write_json(empty / config_file, json);
  });
}

}  // namespace flashgrad::gpt
