#include "private_file.h"

#include <flashgrad/ops/views.h>
#include <flashgrad/tensor/safetensors.h>

#include "../util/json.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* private_format_name = "flashgrad-gpt private";

/// Empty unless the file exists, is undamaged and belongs to this run. A model is usable without it.
std::optional<Safetensors> read_private_file(const fs::path& checkpoint, const std::string& run_id,
                                             bool metadata_only) try {
  Safetensors content =
      load_safetensors(checkpoint.parent_path() / private_file_name, {.metadata_only = metadata_only});
  check_metadata(content.metadata);
  if (content.metadata["format"] != private_format_name || content.metadata["run_id"] != run_id) return {};
  if (!metadata_only && content.metadata["items_crc32"] != checksum(content.tensors)) return {};
  return content;
} catch (const OutOfMemory&) {
  throw;
} catch (const Error&) {
  return {};
}

/// Format 2 has all the hashes in the checkpoint, and its run validated on the lowest tenth.
KnownItems items_of_format2(const fs::path& checkpoint, const Settings& settings) {
  const Tensor all = read_stored_tensors(checkpoint, "items")["hashes"];
  return {all, slice(all, 0, settings.val_data.empty() ? std::max<int64_t>(all.numel() / 10, 1) : 0)};
}

}  // namespace

void save_private_file(const fs::path& folder, const CheckpointInfo& info, const KnownItems& items) {
  Safetensors content{
      .tensors = {{"all", items.all}, {"trained", items.trained}, {"first_tokens", items.first_tokens}}};
  std::erase_if(content.tensors, [](const auto& entry) { return !entry.second.defined(); });
  const nlohmann::json inputs = {{"data", paths_to_json(info.settings.data)},
                                 {"val-data", paths_to_json(info.settings.val_data)},
                                 {"init-from", path_to_json(info.settings.init_from)},
                                 {"text_digest", info.progress.text_digest},
                                 {"text_files", info.progress.text_files}};
  content.metadata = {{"format", private_format_name},
                      {"run_id", info.progress.run_id},
                      {"inputs", inputs.dump()},
                      {"items_crc32", checksum(content.tensors)}};
  seal_metadata(content.metadata);
  save_safetensors(folder / private_file_name, content);
}

void add_private_info(const fs::path& checkpoint, CheckpointInfo& info) try {
  std::optional<Safetensors> content = read_private_file(checkpoint, info.progress.run_id, true);
  if (!content) return;
  const nlohmann::json inputs = parse_json(content->metadata["inputs"]);
  info.settings.data = paths_from_json(inputs.at("data"));
  info.settings.val_data = paths_from_json(inputs.at("val-data"));
  info.settings.init_from = path_from_json(inputs.at("init-from"));
  inputs.at("text_digest").get_to(info.progress.text_digest);
  inputs.at("text_files").get_to(info.progress.text_files);
} catch (const nlohmann::json::exception& error) {
  throw Error(std::string(private_file_name) + " beside it is malformed: " + error.what());
}

KnownItems read_known_items(const fs::path& checkpoint) {
  auto metadata = load_safetensors(checkpoint, {.metadata_only = true}).metadata;
  if (metadata.contains("items_crc32")) return items_of_format2(checkpoint, read_checkpoint_info(checkpoint).settings);
  // A Hugging Face model's weights belong to no run.
  if (!metadata.contains("run_id")) return {};
  StateDict tensors = read_private_file(checkpoint, metadata["run_id"], false).value_or(Safetensors{}).tensors;
  return {tensors["all"], tensors["trained"], tensors["first_tokens"]};
}

bool holds_private_data(const fs::path& checkpoint) {
  return load_safetensors(checkpoint, {.metadata_only = true}).metadata.contains("text_digest");
}

}  // namespace flashgrad::gpt::detail
