// GPT-2 models in the layout of Hugging Face's transformers, both ways.
#pragma once

#include "checkpoint.h"

namespace flashgrad::gpt {

/// Whether the folder has a config.json, and no checkpoint of a run.
bool is_hugging_face_folder(const std::filesystem::path& path);

/// Reads config.json, model.safetensors, and either tokenizer.json or vocab.json with merges.txt. A model that differs
/// from GPT-2 in more than its sizes is refused with the reason.
LoadedModel load_hugging_face(const std::filesystem::path& folder, Device device = cpu);

struct ExportOptions {
  bool overwrite = false;  ///< whether to replace a model that is already in the folder
};

/// Writes what AutoModelForCausalLM and AutoTokenizer load. A model that GPT-2's layout cannot express is refused with
/// the reason, before anything is written.
void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const std::filesystem::path& folder,
                         const ExportOptions& options = {});

}  // namespace flashgrad::gpt
