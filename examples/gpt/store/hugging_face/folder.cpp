#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/tensor/safetensors.h>
#include <fmt/format.h>

#include "../../hugging_face.h"
#include "../errors.h"
#include "config.h"
#include "tokenizer_files.h"
#include "weights.h"

namespace flashgrad::gpt {

namespace fs = std::filesystem;
using detail::config_file;
using detail::Json;

namespace {

void prepare_folder(const fs::path& folder, bool overwrite) {
  std::error_code error;
  create_directories(folder, error);
  if (error) throw Error(fmt::format("cannot create the folder {}: {}", folder.string(), error.message()));
  std::vector<const char*> names = {config_file, detail::weights_file};
  names.insert(names.end(), detail::tokenizer_file_names.begin(), detail::tokenizer_file_names.end());
  for (const char* name : names) {
    if (overwrite || !exists(folder / name)) continue;
    throw Error(fmt::format("{} already holds {}; give --overwrite to replace it", folder.string(), name));
  }
}

/// An earlier model's tokens would be mixed in with this one's.
void remove_other_tokenizer_files(const Tokenizer& tokenizer, const fs::path& folder) {
  const BpeVocabulary* bpe = tokenizer.bpe_vocabulary();
  for (const char* name : detail::tokenizer_file_names) {
    std::error_code ignored;
    if (exists(folder / config_file) && (bpe == nullptr || !bpe->files.contains(name))) remove(folder / name, ignored);
  }
}

}  // namespace

bool is_hugging_face_folder(const fs::path& path) {
  std::error_code ignored;
  return exists(path / config_file, ignored) && !exists(checkpoint_path(path, Which::last), ignored) &&
         !exists(checkpoint_path(path, Which::best), ignored);
}

LoadedModel detail::read_hugging_face(const fs::path& folder, const LoadModelOptions& options) {
  const std::string refusal = fmt::format("cannot use the model in {}: ", folder.string());
  const auto load = [&]() -> LoadedModel {
    const NoGrad no_grad;
    const Json json = read_json(folder / config_file);
    const ModelConfig config = config_from_json(json);
    const std::vector<fs::path> files = weight_files(folder);
    Gpt model = GptLoader::adopt(config, read_weights(files, config), options.device, options.keep_bfloat16);
    model.eval();
    return {std::move(model), read_tokenizer_files(folder, json, config.vocabulary), {.model = config}, {}, files[0]};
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
  const Json kept = detail::kept_config(tokenizer);
  auto [config, json] = detail::config_for_export(model.config(), kept);
  prepare_folder(folder, options.overwrite);

  const NoGrad no_grad;
  save_safetensors(folder / detail::weights_file,
                   {detail::to_their_layout(model.weights_for(config), model.config(), config), {{"format", "pt"}}});
  remove_other_tokenizer_files(tokenizer, folder);
  detail::write_tokenizer_files(tokenizer, config.context, folder);

  const std::optional<int64_t> end = tokenizer.end_of_text();
  json["bos_token_id"] = json["eos_token_id"] = end ? Json(*end) : Json();
  if (config.architecture != Architecture::gpt2) json["pad_token_id"] = nullptr;  // NanoChat's default is a token
  for (const char* key : {"tokenizer_class", "bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (kept.contains(key)) json[key] = kept[key];
  }
  detail::write_json(folder / config_file, json);
}

}  // namespace flashgrad::gpt
