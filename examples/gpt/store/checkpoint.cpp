#include "../checkpoint.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/views.h>
#include <flashgrad/tensor/safetensors.h>
#include <zlib.h>

#include "../attention_registry.h"
#include "../data/items.h"
#include "../model/model_registry.h"
#include "../model/registry.h"
#include "../util/json.h"
#include "hugging_face/internal.h"
#include "private_file.h"

namespace flashgrad::gpt {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SettingChange, step, name, before, after)

namespace {

namespace fs = std::filesystem;
using Metadata = std::map<std::string, std::string>;

constexpr const char* format_name = "flashgrad-gpt";
constexpr int64_t format_version = 3;
constexpr const char* model_section = "model";
constexpr const char* optimizer_section = "optimizer";
const std::string text_file_key = "text_file:";
constexpr const char* built_in_key = "replaceable_attention";
constexpr const char* seal_key = "metadata_crc32";

template <class T>
uLong extend_crc(uLong crc, std::span<const T> values) {
  return values.empty() ? crc : crc32_z(crc, reinterpret_cast<const Bytef*>(values.data()), values.size_bytes());
}

template <class T>
uLong extend_crc_as(uLong crc, const Tensor& tensor) {
  // In pieces, so that a large tensor of another dtype is never held twice.
  constexpr int64_t piece = 1 << 20;
  const Tensor all = reshape(tensor, {tensor.numel()});
  for (int64_t first = 0; first < all.numel(); first += piece) {
    const Tensor on_host =
        contiguous(to(to(slice(all, 0, first, first + piece), cpu), flashgrad::detail::dtype_of<T>()));
    crc = extend_crc(crc, on_host.span<const T>());
  }
  return crc;
}

std::string checksum_of_metadata(const Metadata& metadata) {
  uLong crc = 0;
  for (const auto& [key, value] : metadata) {
    if (key == seal_key) continue;
    // Each with the zero byte that ends it.
    for (const std::string* text : {&key, &value}) crc = extend_crc(crc, std::span(text->c_str(), text->size() + 1));
  }
  return fmt::format("{:08x}", crc);
}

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

/// Visits each field with its key, and whether it is required. The others are not stored while they are 0 or empty.
template <class Visit>
void for_each_entry(Progress& progress, Visit visit) {
  visit("step", progress.step, true);
  visit("elapsed_s", progress.elapsed_s, true);
  visit("batch_draws", progress.batch_draws, true);
  visit("dropout_draws", progress.dropout_draws, true);
  visit("text_tokens", progress.text_tokens, true);
  visit("longest_item", progress.longest_item, false);
  visit("val_tokens", progress.val_tokens, false);
  visit("first_loss", progress.first_loss, false);
  visit("source_context", progress.source_context, false);
  visit("source_digest", progress.source_digest, false);
  visit("dtype_chosen_for", progress.dtype_chosen_for, false);
}

Metadata to_metadata(CheckpointInfo info) {
  info.settings.data = info.settings.val_data = {};
  info.settings.init_from.clear();
  Metadata metadata = {{"format", format_name},
                       {"format_version", std::to_string(format_version)},
                       {"run_id", info.progress.run_id},
                       {"model", info.settings.model.architecture_name()},
                       {"settings", to_json(info.settings)},
                       {"vocabulary", info.tokenizer.serialize()}};
  for_each_entry(info.progress, [&]<class T>(const char* key, const T& value, bool is_required) {
    if (is_required || value != T()) metadata[key] = fmt::to_string(value);
  });
  if (info.progress.val_loss) metadata["val_loss"] = fmt::to_string(*info.progress.val_loss);
  if (const nlohmann::json changes = info.progress.changes; !changes.empty())
    metadata["changes"] = changes.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return metadata;
}

/// Throws unless the metadata is a checkpoint's, and whole.
int64_t version_of(const Metadata& metadata) {
  if (!metadata.contains("format") || metadata.at("format") != format_name)
    throw Error("it is a safetensors file, but flashgrad-gpt did not write it");
  const auto version = number<int64_t>(metadata, "format_version");
  if (version < 1 || version > format_version)
    fail("it has format {}, and this version reads formats 1 to {}", version, format_version);
  // The damage may be to the version itself.
  if (version >= 3 || metadata.contains("run_id")) detail::check_metadata(metadata);
  return version;
}

CheckpointInfo from_metadata(const Metadata& metadata) try {
  const int64_t version = version_of(metadata);
  CheckpointInfo info{detail::stored_settings(entry(metadata, "settings")),
                      Tokenizer::deserialize(entry(metadata, "vocabulary"))};
  if (version < 3) info.settings.items = detail::with_exact_separator(info.settings.items);
  Progress& progress = info.progress;
  for_each_entry(progress, [&]<class T>(const char* key, T& value, bool is_required) {
    if (!is_required && !metadata.contains(key)) return;
    if constexpr (std::is_arithmetic_v<T>) {
      value = number<T>(metadata, key);
    } else {
      value = entry(metadata, key);
    }
  });
  for (const auto& [key, value] : metadata) {
    if (key == "val_loss") progress.val_loss = number<double>(metadata, key);
    if (key == "run_id") progress.run_id = value;
    if (key == "changes") detail::parse_json(value).get_to(progress.changes);
    // From format 3 on, these are in the private file.
    if (key == "text_digest") progress.text_digest = value;
    if (key.starts_with(text_file_key)) progress.text_files[key.substr(text_file_key.size())] = value;
  }
  if (info.tokenizer.size() != info.settings.model.vocabulary)
    fail("its vocabulary has {} tokens, but its settings say {}", info.tokenizer.size(),
         info.settings.model.vocabulary);
  return info;
} catch (const nlohmann::json::exception& error) {
  throw Error(std::string("its metadata is malformed: ") + error.what());
}

/// With RoPE, fine-tuning on short sequences does not shorten the context for inference.
ModelConfig config_for_reading(const CheckpointInfo& info) {
  ModelConfig config = info.settings.model;
  if (!config.has_rope()) return config;
  const auto published = detail::field_or<int64_t>(detail::kept_config(info.tokenizer), "max_position_embeddings", 0);
  config.context = std::max({config.context, info.progress.source_context, published});
  return config;
}

/// Runs `read`, and prefixes the file's name to any Error.
template <class Read>
auto naming(const fs::path& file, Read read) {
  return detail::explaining(file.string() + " cannot be used as a checkpoint: ", read);
}

Metadata read_metadata(const fs::path& file) { return load_safetensors(file, {.metadata_only = true}).metadata; }

void add_section(Safetensors& content, const std::string& section, const StateDict& tensors) {
  for (const auto& [name, tensor] : tensors) content.tensors[fmt::format("{}.{}", section, name)] = tensor;
  content.metadata[section + "_crc32"] = detail::checksum(tensors);
}

/// The section's tensors under their own names, and all the metadata.
Safetensors read_section(const fs::path& file, const std::string& section, Device device) {
  Safetensors stored = load_safetensors(file, {.device = device, .prefix = section + "."});
  Safetensors content{.metadata = std::move(stored.metadata)};
  for (auto& [name, tensor] : stored.tensors) content.tensors[name.substr(section.size() + 1)] = std::move(tensor);
  naming(file, [&] {
    const bool has_checksums = content.metadata.contains("format_version") && version_of(content.metadata) >= 2;
    if (!has_checksums || entry(content.metadata, section + "_crc32") == detail::checksum(content.tensors)) return;
    throw Error("it is damaged: the " + section + "'s tensors do not match their checksum");
  });
  return content;
}

bool is_built_in_attention(const ModelConfig& config) {
  return detail::attention_registry().is_built_in(detail::attention_name(config.attention));
}

void check_code(const ModelConfig& config, const Metadata& metadata) {
  const auto refuse = [](const std::string& what, const std::string& instead) {
    fail("it needs {}, which this program lacks ({}). Use the program that trained it", what, instead);
  };
  if (detail::model_registry().find(config.architecture_name()) == nullptr)
    refuse("--architecture " + config.registered_name, "it has " + detail::model_registry().choices());
  const std::string attention = "--attention " + config.attention;
  const std::string kind = detail::attention_name(config.attention);
  if (detail::attention_registry().find(kind) == nullptr)
    refuse(attention, "it has " + detail::attention_registry().choices());

  // The same weights would give other results under other code. In a file that does not say, these five were built in.
  const std::set<std::string> first_kinds = {"alibi", "causal", "relative", "softcap", "window"};
  const bool was_ours =
      metadata.contains(built_in_key) ? metadata.at(built_in_key) == "true" : first_kinds.contains(kind);
  if (!was_ours && is_built_in_attention(config))
    refuse("a program's own " + attention, "it has the built-in one of that name");
  if (was_ours && detail::attention_registry().has_replaced(kind))
    refuse("the built-in " + attention, "it has its own under that name");
  config.check();
}

int64_t count_elements(const StateDict& tensors) {
  int64_t count = 0;
  for (const auto& [name, tensor] : tensors) count += tensor.numel();
  return count;
}

/// Settings that ask for more than the file holds are refused before the model takes any memory.
void check_size(const ModelConfig& config, const StateDict& weights) {
  if (!detail::model_registry().at(config.architecture_name()).size) return;
  const double needed = model_size(config).parameters;
  if (static_cast<double>(count_elements(weights)) >= needed) return;
  fail("its settings need {:.0f} weights, but it holds {}", needed, count_elements(weights));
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

std::string detail::checksum(const StateDict& tensors) {
  const NoGrad no_grad;
  uLong crc = 0;
  for (const auto& [name, tensor] : tensors) {
    crc = extend_crc(crc, std::span(name));
    if (!tensor.defined()) continue;
    crc = tensor.dtype() == float64     ? extend_crc_as<double>(crc, tensor)
          : is_floating(tensor.dtype()) ? extend_crc_as<float>(crc, tensor)
                                        : extend_crc_as<int64_t>(crc, tensor);
  }
  return fmt::format("{:08x}", crc);
}

void detail::seal_metadata(Metadata& metadata) { metadata[seal_key] = checksum_of_metadata(metadata); }

void detail::check_metadata(const Metadata& metadata) {
  if (metadata.contains(seal_key) && metadata.at(seal_key) == checksum_of_metadata(metadata)) return;
  throw Error("it is damaged: its metadata does not match its checksum");
}

fs::path checkpoint_path(const fs::path& folder, Which which) {
  return folder / (which == Which::best ? "best.safetensors" : "last.safetensors");
}

CheckpointInfo read_checkpoint_info(const fs::path& file) {
  const Metadata metadata = read_metadata(file);
  return naming(file, [&] {
    CheckpointInfo info = from_metadata(metadata);
    if (metadata.contains("run_id")) detail::add_private_info(file, info);
    return info;
  });
}

CheckpointInfo detail::read_whole_checkpoint(const fs::path& file) {
  CheckpointInfo info = read_checkpoint_info(file);
  for (const char* section : {model_section, optimizer_section}) read_section(file, section, cpu);
  return info;
}

StateDict detail::read_stored_tensors(const fs::path& file, const std::string& section) {
  return read_section(file, section, cpu).tensors;
}

void detail::check_can_build(const fs::path& file) {
  const Metadata metadata = read_metadata(file);
  naming(file, [&] { check_code(from_metadata(metadata).settings.model, metadata); });
}

int64_t detail::count_stored_weights(const fs::path& file) {
  const Metadata metadata = read_metadata(file);
  if (metadata.contains("parameters")) return naming(file, [&] { return number<int64_t>(metadata, "parameters"); });
  return count_elements(read_section(file, model_section, cpu).tensors);
}

std::unique_ptr<LanguageModel> read_any_model(const fs::path& file, const ModelConfig& config, Device device,
                                              bool keep_bfloat16) {
  Safetensors stored = read_section(file, model_section, cpu);
  return naming(file, [&] {
    check_code(config, stored.metadata);
    check_size(config, stored.tensors);
    return make_model(config, std::move(stored.tensors), device, keep_bfloat16);
  });
}

StateDict read_optimizer_state(const fs::path& file, Device device) {
  return read_section(file, optimizer_section, device).tensors;
}

LoadedModel load_model(const fs::path& path, const LoadModelOptions& options) {
  LoadedAnyModel loaded = load_any_model(path, options);
  auto* gpt = dynamic_cast<Gpt*>(loaded.model.get());
  if (gpt == nullptr)
    fail("{} holds --architecture {}, which is not a Gpt; load_any_model opens it", path.string(),
         loaded.settings.model.architecture_name());
  return {std::move(*gpt), loaded.tokenizer, loaded.settings, loaded.progress, loaded.path};
}

LoadedAnyModel load_any_model(const fs::path& path, const LoadModelOptions& options) {
  if (is_hugging_face_folder(path)) return detail::read_hugging_face(path, options);
  const fs::path file = find_checkpoint(path, options.checkpoint);
  const CheckpointInfo info = read_checkpoint_info(file);
  std::unique_ptr<LanguageModel> model =
      read_any_model(file, config_for_reading(info), options.device, options.keep_bfloat16);
  model->eval();
  return {std::move(model), info.tokenizer, info.settings, info.progress, file};
}

void save_checkpoint(const fs::path& file, const CheckpointInfo& info, const LanguageModel& model,
                     const StateDict& optimizer_state) {
  CheckpointInfo stored = info;
  stored.settings.model = model.config();
  Safetensors content{.metadata = to_metadata(stored)};
  content.metadata["parameters"] = std::to_string(detail::count_weights(model));
  content.metadata[built_in_key] = is_built_in_attention(model.config()) ? "true" : "false";
  add_section(content, model_section, model.weights());
  add_section(content, optimizer_section, optimizer_state);
  detail::seal_metadata(content.metadata);
  save_safetensors(file, content);
}

}  // namespace flashgrad::gpt
