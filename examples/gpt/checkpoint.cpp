#include "checkpoint.h"

#include <flashgrad/tensor/safetensors.h>
#include <fmt/format.h>

#include "errors.h"
#include "hugging_face.h"
#include "parse.h"

namespace flashgrad::gpt {
namespace {

namespace fs = std::filesystem;
using Metadata = std::map<std::string, std::string>;

constexpr const char* format_name = "flashgrad-gpt";
constexpr int64_t format_version = 1;
constexpr const char* model_prefix = "model.";
constexpr const char* optimizer_prefix = "optimizer.";

const std::string& entry(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) throw Error("its metadata has no \"" + key + "\"");
  return found->second;
}

template <class T>
T number(const Metadata& metadata, const std::string& key) {
  const T value = detail::parse_number<T>(entry(metadata, key), key);
  if (!(value >= 0)) throw Error(key + " must not be " + entry(metadata, key));
  return value;
}

Metadata to_metadata(const CheckpointInfo& info) {
  const Progress& progress = info.progress;
  Metadata metadata = {{"format", format_name},
                       {"format_version", std::to_string(format_version)},
                       {"settings", to_json(info.settings)},
                       {"vocabulary", info.tokenizer.serialize()},
                       {"step", std::to_string(progress.step)},
                       {"elapsed_s", fmt::to_string(progress.elapsed_s)},
                       {"batch_draws", std::to_string(progress.batch_draws)},
                       {"dropout_draws", std::to_string(progress.dropout_draws)},
                       {"text_digest", progress.text_digest},
                       {"text_tokens", std::to_string(progress.text_tokens)}};
  if (progress.val_loss) metadata["val_loss"] = fmt::to_string(*progress.val_loss);
  return metadata;
}

CheckpointInfo from_metadata(const Metadata& metadata) {
  if (!metadata.contains("format") || metadata.at("format") != format_name) {
    throw Error("it is a safetensors file, but flashgrad-gpt did not write it");
  }
  if (const auto version = number<int64_t>(metadata, "format_version"); version != format_version) {
    throw Error(fmt::format("it has format {}, and this version reads format {}", version, format_version));
  }
  CheckpointInfo info{settings_from_json(entry(metadata, "settings")),
                      Tokenizer::deserialize(entry(metadata, "vocabulary")),
                      {.step = number<int64_t>(metadata, "step"),
                       .elapsed_s = number<double>(metadata, "elapsed_s"),
                       .batch_draws = number<uint64_t>(metadata, "batch_draws"),
                       .dropout_draws = number<uint64_t>(metadata, "dropout_draws"),
                       .text_digest = entry(metadata, "text_digest"),
                       .text_tokens = number<int64_t>(metadata, "text_tokens")}};
  if (metadata.contains("val_loss")) info.progress.val_loss = number<double>(metadata, "val_loss");
  if (info.tokenizer.size() != info.settings.model.vocabulary) {
    throw Error(fmt::format("its vocabulary has {} tokens, but its settings say {}", info.tokenizer.size(),
                            info.settings.model.vocabulary));
  }
  return info;
}

/// Runs `read`, and puts the file's name before whatever it finds wrong.
template <class Read>
auto naming(const fs::path& file, Read read) {
  return detail::explaining(file.string() + " cannot be used as a checkpoint: ", read);
}

StateDict read_section(const fs::path& file, const std::string& prefix, Device device) {
  StateDict section;
  for (auto& [name, tensor] : load_safetensors(file, {.device = device, .prefix = prefix}).tensors) {
    section[name.substr(prefix.size())] = std::move(tensor);
  }
  return section;
}

/// Settings that ask for more than the file holds are refused before the model takes any memory.
void check_size(const ModelConfig& config, const StateDict& weights) {
  double stored = 0;
  for (const auto& [name, tensor] : weights) stored += static_cast<double>(tensor.numel());
  if (stored < config.matrix_elements()) {
    throw Error(fmt::format("its settings need {:.0f} weights, but it holds {:.0f}", config.matrix_elements(), stored));
  }
}

fs::path find_checkpoint(const fs::path& path, std::optional<Which> which) {
  if (!fs::exists(path)) throw Error(path.string() + " does not exist");
  if (!fs::is_directory(path)) {
    if (which) throw Error("--checkpoint chooses within a run's folder, but " + path.string() + " is a file");
    return path;
  }
  const bool has_best = fs::exists(checkpoint_path(path, Which::best));
  fs::path file = checkpoint_path(path, which.value_or(has_best ? Which::best : Which::last));
  if (!fs::exists(file)) throw Error(path.string() + " holds no model: there is no " + file.string());
  return file;
}

}  // namespace

fs::path checkpoint_path(const fs::path& folder, Which which) {
  return folder / (which == Which::best ? "best.safetensors" : "last.safetensors");
}

CheckpointInfo read_checkpoint_info(const fs::path& file) {
  const Metadata metadata = load_safetensors(file, {.metadata_only = true}).metadata;
  return naming(file, [&] { return from_metadata(metadata); });
}

Gpt read_model(const fs::path& file, const ModelConfig& config, Device device) {
  const StateDict weights = read_section(file, model_prefix, cpu);
  return naming(file, [&] {
    check_size(config, weights);
    return Gpt(config, weights, device);
  });
}

StateDict read_optimizer_state(const fs::path& file, Device device) {
  return read_section(file, optimizer_prefix, device);
}

LoadedModel load_model(const fs::path& path, const LoadModelOptions& options) {
  if (is_hugging_face_folder(path)) return load_hugging_face(path, options.device);
  const fs::path file = find_checkpoint(path, options.checkpoint);
  const CheckpointInfo info = read_checkpoint_info(file);
  Gpt model = read_model(file, info.settings.model, options.device);
  model.eval();
  return {std::move(model), info.tokenizer, info.settings, info.progress, file};
}

void save_checkpoint(const fs::path& file, const CheckpointInfo& info, const Gpt& model,
                     const StateDict& optimizer_state) {
  CheckpointInfo stored = info;
  stored.settings.model = model.config();
  Safetensors content{.metadata = to_metadata(stored)};
  for (const auto& [name, tensor] : model.weights()) content.tensors[model_prefix + name] = tensor;
  for (const auto& [name, tensor] : optimizer_state) content.tensors[optimizer_prefix + name] = tensor;
  save_safetensors(file, content);
}

}  // namespace flashgrad::gpt
