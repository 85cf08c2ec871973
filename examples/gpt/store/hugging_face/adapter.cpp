#include "adapter.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/tensor/safetensors.h>

#include <set>

#include "../private_file.h"
#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

fs::path folder_started_from(const LoadedAnyModel& run) {
  const fs::path source = run.settings.init_from;
  if (source.empty()) {
    fail("without the run's {}, nothing says which model {} was tuned from; give that model's folder as --base",
         private_file_name, run.path.string());
  }
  if (is_hugging_face_folder(source.parent_path())) return source.parent_path();
  if (!exists(source))
    fail("the run started from {}, which is no longer there; give that model's folder as --base", source.string());
  fail(
      "the run started from {}, which PEFT cannot load as a base. Export that, and give the result as --base; or leave "
      "out --adapter",
      source.string());
}

/// An adapter on the wrong base would load without an error, and give wrong results.
void check_is_base_of(const LoadedAnyModel& run, const fs::path& folder) {
  const auto refuse = [&](const std::string& difference) {
    fail("{} is not the run's base: {}. Give the right one as --base, or leave out --adapter to export the whole model",
         folder.string(), difference);
  };
  const ModelConfig& own = run.model->config();
  const auto [exported, ours] = config_for_export(own, kept_config(run.tokenizer));
  const LoadedAnyModel base = read_hugging_face(folder, {.keep_bfloat16 = true});
  // Tuning may change these, and they change no result.
  ModelConfig config = base.model->config();
  config.context = exported.context;
  config.dropout = own.dropout;
  config.attention_dropout = own.attention_dropout;
  const Json changes = Json::diff(config_for_export(config, kept_config(base.tokenizer)).second, ours);
  if (!changes.empty()) refuse(fmt::format("they differ in {}", changes[0]["path"].get<std::string>().substr(1)));
  if (const auto name = first_other_weight(run.model->weights(), base.model->weights(), own, exported))
    refuse("they differ in " + *name);
  if (run.tokenizer.start_of_text() != base.tokenizer.start_of_text())
    refuse("its tokenizer starts a text with another token than the run's, and an adapter has no tokenizer");
}

Json adapter_config(const ModelConfig& config, const StateDict& factors) {
  std::set<std::string> modules;
  for (const auto& [name, factor] : factors) {
    const std::string layer = name.substr(0, name.rfind(".lora_"));
    modules.insert(layer.substr(layer.rfind('.') + 1));
  }
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", nullptr},  // all that we know is a path on this machine
          {"r", config.lora},
          {"lora_alpha", config.lora},  // alpha = r, since our updates are unscaled
          {"lora_dropout", 0.0},
          {"bias", "none"},
          {"target_modules", modules},
          {"fan_in_fan_out", config.architecture == Architecture::gpt2},
          {"inference_mode", true}};
}

}  // namespace

fs::path export_adapter(const LoadedAnyModel& run, fs::path base, const fs::path& folder, bool overwrite) {
  const NoGrad no_grad;
  check_names_a_folder(folder);
  const ModelConfig& own = run.model->config();
  if (own.lora == 0) fail("--adapter needs a run of train --lora, and {} is a whole model", run.path.string());
  const ModelConfig exported = config_for_export(own, kept_config(run.tokenizer)).first;
  if (base.empty()) base = folder_started_from(run);
  if (!is_hugging_face_folder(base)) fail("--base {} is not a folder with a Hugging Face model", base.string());
  if (std::error_code missing; equivalent(base, folder, missing))
    fail("--to {} is the adapter's base, which it would replace; give another folder", folder.string());
  check_is_base_of(run, base);

  const StateDict factors = factors_for_export(run.model->weights(), own, exported);
  replace_model(folder, overwrite, [&](const fs::path& empty) {
    save_safetensors(empty / adapter_weights_file, {factors, {{"format", "pt"}}});
    write_json(empty / adapter_file, adapter_config(own, factors));
  });
  return base;
}

}  // namespace flashgrad::gpt::detail
