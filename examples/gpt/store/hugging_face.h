// Models in the layouts of Hugging Face's transformers, both ways.
#pragma once

#include "../checkpoint.h"

namespace flashgrad::gpt {

/// Whether the folder has a config.json or a PEFT adapter, and no checkpoint of a run.
bool is_hugging_face_folder(const std::filesystem::path& path);

struct ExportOptions {
  bool overwrite = false;       ///< whether to replace a model that is already in the folder
  std::string items = "lines";  ///< what --items a model of items was trained with, which its export then reads by
};

/// Writes what AutoModelForCausalLM and AutoTokenizer load. A model that no layout can express is refused with
/// the reason, before anything is written. A model that the folder holds stays until the new one is whole.
void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const std::filesystem::path& folder,
                         const ExportOptions& options = {});

namespace detail {
/// Reads a GPT-2, Llama, Qwen 2, Qwen 3 or NanoChat, with its tokenizer. A setting that would change the result, and
/// that our model lacks, is refused by name.
LoadedAnyModel read_hugging_face(const std::filesystem::path& folder, const LoadModelOptions& options);
}  // namespace detail

}  // namespace flashgrad::gpt
