// A run's checkpoints, and models in the layouts of Hugging Face's transformers. docs/formats.md describes the
// format.
#pragma once

#include <filesystem>

#include "config/settings.h"
#include "data/tokenizer.h"
#include "model.h"

namespace flashgrad::gpt {

/// A run folder's two checkpoints: the one with the lowest validation loss, and the latest.
enum class Which : unsigned char { best, last };

std::filesystem::path checkpoint_path(const std::filesystem::path& folder, Which which);

/// A setting that `--resume` changed.
struct SettingChange {
  int64_t step = 0;  ///< the steps that had been taken with the old value
  std::string name;
  std::string before;
  std::string after;
};

/// Where a run stood when a checkpoint was written.
struct Progress {
  int64_t step = 0;
  double elapsed_s = 0;
  std::optional<double> val_loss;  ///< if this step was evaluated
  uint64_t batch_draws = 0;        ///< the data loader's RNG counter; for items, the tokens consumed
  uint64_t dropout_draws = 0;      ///< dropout's RNG counter
  std::string text_digest;         ///< of the training and validation text; empty without the run's private file
  int64_t text_tokens = 0;
  std::map<std::string, std::string> text_files{};  ///< each file's fingerprint by its path, to name those that change
  int64_t longest_item = 0;                         ///< in tokens, with its end
  int64_t val_tokens = 0;                           ///< of `text_tokens`; 0 before format 3
  double first_loss = 0;                 ///< the training loss that divergence is measured against; 0 until it is known
  std::vector<SettingChange> changes{};  ///< in the order in which they were made
  std::string source_digest{};           ///< of the weights that the run started from, if any
  int64_t source_context = 0;            ///< that model's context, if the run chose a shorter one for training
  /// Random, to tell this run's files from another's; empty before format 3.
  std::string run_id{};
  std::string dtype_chosen_for{};  ///< the device for which --dtype auto chose: "cpu" or "cuda"
};

/// A checkpoint's metadata: everything except its tensors.
struct CheckpointInfo {
  Settings settings;
  Tokenizer tokenizer;
  Progress progress;
};

template <class Model>
struct Loaded {
  Model model;  ///< in eval mode; with RoPE, it keeps the context of the model that it was tuned from
  Tokenizer tokenizer;
  Settings settings;  ///< for a Hugging Face model, only `settings.model` is filled in
  Progress progress;
  std::filesystem::path path;  ///< the file that held the weights
};
using LoadedModel = Loaded<Gpt>;
using LoadedAnyModel = Loaded<std::unique_ptr<LanguageModel>>;

struct LoadModelOptions {
  Device device = cpu;
  /// In a run folder. By default the best, or the last while the run has not been evaluated.
  std::optional<Which> checkpoint;
  bool keep_bfloat16 = false;  ///< leaves a Llama's bfloat16 weights as they are, instead of widening them
};

/// `path` is a run folder, a checkpoint file or a folder with a Hugging Face model.
LoadedAnyModel load_any_model(const std::filesystem::path& path, const LoadModelOptions& options = {});
/// The same, for a model that is a Gpt.
LoadedModel load_model(const std::filesystem::path& path, const LoadModelOptions& options = {});

/// Checks the file's header and reads no tensor. It needs none of the model's code.
CheckpointInfo read_checkpoint_info(const std::filesystem::path& file);

/// Replaces `file` atomically and durably. It stores no path, and no fingerprint of the text.
void save_checkpoint(const std::filesystem::path& file, const CheckpointInfo& info, const LanguageModel& model,
                     const StateDict& optimizer_state = {});

/// The stored weights in a model of this configuration, which may differ from the stored one in its dropout.
std::unique_ptr<LanguageModel> read_any_model(const std::filesystem::path& file, const ModelConfig& config,
                                              Device device = cpu, bool keep_bfloat16 = false);
/// What `save_checkpoint` was given as `optimizer_state`.
StateDict read_optimizer_state(const std::filesystem::path& file, Device device = cpu);

namespace detail {
/// Throws, naming what is missing, unless this program has the stored model's code.
void check_can_build(const std::filesystem::path& file);
/// Reads all of the file, and throws if any of it is damaged.
CheckpointInfo read_whole_checkpoint(const std::filesystem::path& file);
/// The tensors under one prefix, such as "model", with that prefix removed from their names.
StateDict read_stored_tensors(const std::filesystem::path& file, const std::string& section);
/// The number of stored parameters. It does not need the model's code.
int64_t count_stored_weights(const std::filesystem::path& file);
}  // namespace detail

/// Whether the folder has a config.json or a PEFT adapter, and no checkpoint of a run.
bool is_hugging_face_folder(const std::filesystem::path& path);

struct ExportOptions {
  bool overwrite = false;       ///< whether to replace a model that is already in the folder
  std::string items = "lines";  ///< the --items that the model was trained with, if any; the export stores it
};

/// Writes a folder that AutoModelForCausalLM and AutoTokenizer load. If no transformers architecture matches the model,
/// it throws before writing anything. An old model in the folder stays until the new one is complete.
void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const std::filesystem::path& folder,
                         const ExportOptions& options = {});

namespace detail {
/// Reads a GPT-2, Llama, Qwen 2, Qwen 3 or NanoChat, with its tokenizer. A setting that would change the result, and
/// that our model lacks, is refused by name.
LoadedAnyModel read_hugging_face(const std::filesystem::path& folder, const LoadModelOptions& options);
}  // namespace detail

}  // namespace flashgrad::gpt
