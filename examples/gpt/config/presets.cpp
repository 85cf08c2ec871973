#include "presets.h"

#include <flashgrad/kernels/error.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "../model/model_registry.h"

namespace flashgrad::gpt {
namespace {

struct Size {
  int64_t layers, heads, width, context, batch;
};

void resize(Settings& settings, const Size& size) {
  settings.model.layers = size.layers;
  settings.model.heads = size.heads;
  settings.model.width = size.width;
  settings.model.context = size.context;
  settings.batch = size.batch;
}

/// The defaults of `Settings` are nanoGPT's hyperparameters.
Settings gpt2_recipe() { return {}; }

Settings modern_recipe() {
  return {.model = {.architecture = Architecture::modern},
          .optimizer = "muon",
          .lr = 0.01,
          .muon_lr = 0.02,
          .clip = 0,
          .warmup = 0,
          .schedule = "linear"};
}

Preset preset(const char* name, const char* summary, Settings recipe, const Size& size, const Overrides& changes) {
  recipe.preset = name;
  resize(recipe, size);
  apply_overrides(changes, recipe);
  return {summary, recipe};
}

const Settings& find_preset(const std::string& name) {
  std::string names = "auto";
  for (const Preset& preset : presets()) {
    if (preset.settings.preset == name) return preset.settings;
    names += "|" + preset.settings.preset;
  }
  throw Error("--preset must be one of " + names + ", not \"" + name + "\"");
}

// With no preset, a run aims at five minutes or ten epochs, whichever comes first, but at least 100 steps. Beyond four
// epochs it uses dropout.
constexpr double default_minutes = 5;
constexpr double most_epochs = 10;
constexpr double epochs_without_dropout = 4;
constexpr int64_t fewest_steps = 100;
constexpr int64_t most_chosen_context = 2048;
// Learning pairs from scratch, such as sums, takes many steps even on a small data set, and tolerates many epochs. If
// the time allows, such a run takes at least 1,200 steps or 50 epochs, whichever is less.
constexpr int64_t steps_for_pairs = 1200;
constexpr double most_epochs_for_pairs = 50;
constexpr double pair_epochs_without_dropout = 20;

bool learns_pairs_from_scratch(const Workload& workload) { return workload.has_answers && !workload.pretrained; }

double tokens_per_step(const Settings& s) {
  return static_cast<double>(s.batch) * static_cast<double>(s.model.context);
}

/// How many tokens can be trained on in the time budget.
double affordable_tokens(const Settings& s, const ModelSize& size, const Workload& workload) {
  const double seconds = 60 * (s.minutes > 0 ? s.minutes : default_minutes);
  // Frozen weights need no matmul for their gradient.
  return seconds * workload.flops_per_s / ((s.model.lora > 0 ? 4 : 6) * size.multiply_adds);
}

/// Empty if the model refuses the shape.
std::optional<ModelSize> size_if_possible(const ModelConfig& config) {
  try {
    return model_size(config);
  } catch (const Error&) {
    return {};
  }
}

int64_t steps_for(double tokens, const Settings& s) {
  return static_cast<int64_t>(std::clamp(tokens / tokens_per_step(s), 1.0, 1e12));
}

/// The context that holds the longest item that must not be split: a multiple of 32, and at most 2,048.
int64_t whole_item_context(const Workload& workload) {
  return std::min((workload.whole_item_tokens + 31) / 32 * 32, most_chosen_context);
}

/// Adapts a size to items. The context is four times their 90th-percentile length, rounded up to a power of two, from
/// 32 to 512 on a CPU or 2,048 on a GPU. The batch keeps the tokens per step, up to an eighth of the data.
Size for_items(Size size, const Workload& workload) {
  if (workload.item_tokens == 0) return size;
  // An answer depends on several input positions at once. With too few heads, a model often learns only the commonest
  // layout of the input.
  if (learns_pairs_from_scratch(workload)) size.heads *= 2;
  const int64_t tokens = std::min(size.batch * size.context, workload.train_tokens / 8);
  const auto wanted = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(4 * workload.item_tokens)));
  const int64_t suited = std::clamp<int64_t>(wanted, 32, workload.device == cpu ? 512 : most_chosen_context);
  size.context = std::max(suited, whole_item_context(workload));
  size.batch = std::max<int64_t>(tokens / size.context, 1);
  return size;
}

/// The largest of these sizes that can see 4 tokens per parameter in the time budget, and has at most 3.5 parameters
/// per token of training text.
Size choose_size(Settings s, const Workload& workload) {
  const std::vector<Size> for_cpu = {
      {2, 2, 64, 64, 32}, {3, 3, 96, 64, 32}, {4, 4, 128, 128, 16}, {4, 4, 256, 128, 32}, {6, 6, 384, 256, 32}};
  const std::vector<Size> for_gpu = {{2, 2, 128, 64, 64},  {4, 2, 128, 128, 64}, {4, 4, 256, 256, 64},
                                     {6, 6, 384, 256, 64}, {8, 8, 512, 512, 32}, {12, 12, 768, 1024, 32}};
  const std::vector<Size>& sizes = workload.device == cpu ? for_cpu : for_gpu;
  Size chosen = for_items(sizes.front(), workload);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Size size = for_items(sizes[i], workload);
    resize(s, size);
    const std::optional<ModelSize> model = size_if_possible(s.model);
    if (!model) continue;
    const bool trainable = affordable_tokens(s, *model, workload) >= 4 * model->parameters;
    // Pairs need more than the smallest size's two layers, however little data there is.
    const bool filled = 3.5 * static_cast<double>(workload.train_tokens) >= model->parameters ||
                        (learns_pairs_from_scratch(workload) && i <= 1);
    if (!trainable || !filled || (workload.item_tokens == 0 && workload.val_tokens <= size.context)) break;
    chosen = size;
  }
  return chosen;
}

/// The hyperparameters and the size for the chosen architecture, when there is no preset.
Settings automatic_recipe(const Settings& given, const Workload& workload) {
  const Architecture architecture = given.model.architecture;
  const bool modern = given.model.lora == 0 && (architecture == Architecture::modern ||
                                                (architecture == Architecture::llama && !workload.pretrained));
  Settings s = modern ? modern_recipe() : gpt2_recipe();
  s.minutes = given.minutes;
  if (!given.model.is_gpt()) s.model = given.model;
  s.model.vocabulary = workload.vocabulary;
  resize(s, choose_size(s, workload));
  // Narrow models learn best at higher rates.
  if (modern && s.model.width <= 256) s.muon_lr *= 2;
  if (modern && s.model.width <= 128) s.lr *= 2;
  if (workload.pretrained) {
    // Lower rates than from scratch, so that the model keeps what it has learned.
    s.lr = modern ? s.lr / 2 : given.model.lora > 0 ? 1e-3 : 0.08 / static_cast<double>(given.model.width);
    s.muon_lr /= 2;
    s.warmup = 100;
  }
  return s;
}

/// Chooses the context and the batch for fine-tuning. A step has 8,192 tokens on a GPU, and 1,024 on a CPU, or 512
/// above 50M parameters. With RoPE, the context shrinks to at most that, 2,048, and what the validation text or the
/// items need. If memory is short, it halves the batch, then checkpoints activations, and then halves the context.
void fit_tuning(Settings& s, const Overrides& overrides, const Workload& workload) {
  const bool is_large = model_size(s.model).parameters > 5e7;
  const int64_t step_tokens = workload.device != cpu ? 8192 : is_large ? 512 : 1024;
  // Only a RoPE model's context may shrink: learned position embeddings beyond it would be lost.
  const bool is_free = !overrides.contains("context") && s.model.has_rope();
  if (is_free) {
    const auto validated =
        static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(workload.val_tokens - 2, 8))));
    const int64_t suited = workload.item_tokens > 0 ? for_items({}, workload).context : validated;
    s.model.context = std::min(
        {s.model.context, std::max(std::min(suited, step_tokens), whole_item_context(workload)), most_chosen_context});
  }
  if (!overrides.contains("batch")) s.batch = std::max<int64_t>(step_tokens / s.model.context, 1);

  const auto is_tight = [&] {
    const auto [weights, activations] = detail::least_memory(s, workload.device, static_cast<int>(workload.processes));
    return workload.memory_bytes > 0 && weights + 2 * activations > 0.7 * static_cast<double>(workload.memory_bytes);
  };
  while (is_tight() && !overrides.contains("batch") && s.batch > s.accumulate)
    s.batch = std::max(s.batch / 2, s.accumulate);
  if (is_tight() && !overrides.contains("checkpoint-activations")) s.checkpoint_activations = true;
  while (is_tight() && is_free && s.model.context > 64) s.model.context /= 2;
}

int64_t validation_sequences(const Settings& s, int64_t val_tokens) {
  return std::min(std::max<int64_t>(val_tokens - 1, 0) / s.model.context, most_validation_sequences(s));
}

/// Sets the steps, dropout and evaluations of the automatic choice, now that the size is final.
void fit_to_text(Settings& s, const Overrides& overrides, const Workload& workload) {
  const auto text = static_cast<double>(workload.train_tokens);
  if (!overrides.contains("steps") && s.minutes == 0) {
    const double affordable = affordable_tokens(s, model_size(s.model), workload);
    const double wanted = std::clamp(learns_pairs_from_scratch(workload) ? steps_for_pairs * tokens_per_step(s) : 0,
                                     most_epochs * text, most_epochs_for_pairs * text);
    // The minimum is halved when fine-tuning a model that is too slow for it.
    s.steps = std::max(steps_for(std::min(affordable, wanted), s),
                       fewest_steps / (workload.pretrained && affordable < fewest_steps * tokens_per_step(s) ? 2 : 1));
  }
  const bool repeats =
      static_cast<double>(s.steps) * tokens_per_step(s) >
      (learns_pairs_from_scratch(workload) ? pair_epochs_without_dropout : epochs_without_dropout) * text;
  if (repeats && !overrides.contains("dropout")) {
    // Fine-tuning adds no more dropout than the source had, since new dropout hurts a model trained without it.
    const ModelConfig most = workload.pretrained.value_or(ModelConfig{.dropout = 0.1, .attention_dropout = 0.1});
    s.model.dropout = std::min(most.dropout, 0.1);
    if (!overrides.contains("attention-dropout")) s.model.attention_dropout = std::min(most.attention_dropout, 0.1);
  }
  if (!overrides.contains("warmup")) s.warmup = std::min(s.warmup, s.steps / 20);
  if (workload.pretrained && !overrides.contains("eval-windows")) {
    // A large model would spend longer validating than training, so it validates on a tenth as many sequences as it
    // trains on.
    const int64_t sequences = std::max<int64_t>(s.steps * s.batch / 10, 16);
    if (model_size(s.model).parameters > 5e7 && sequences < validation_sequences(s, workload.val_tokens))
      s.eval_windows = sequences;
  }
  if (!overrides.contains("eval-every")) {
    // A forward pass is a third of a step's work, so this keeps evaluation to a tenth of the time.
    const auto evaluated = static_cast<double>(validation_sequences(s, workload.val_tokens) * s.model.context);
    s.eval_every = std::max({s.steps / 10, steps_for(evaluated * 10 / 3, s), int64_t{10}});
  }
}

/// Copies each built-in setting that `recipe` changes from its default, unless a flag gave it.
void take_defaults(Settings& s, const Settings& recipe, const Overrides& given) {
  const std::vector<Setting> plain = list_settings({});
  const std::vector<Setting> suggested = list_settings(recipe);
  const std::vector<Setting> settings = detail::bind_settings(s);
  for (size_t i = 0; i < plain.size(); ++i) {
    const std::string& name = plain[i].name;
    const bool is_given = given.contains(name) || (name == "attention-dropout" && given.contains("dropout"));
    if (!is_given && suggested[i].value != plain[i].value) settings[i].assign(suggested[i].value);
  }
}

/// Copies the pretrained model's shape, but not its dropout.
void take_shape(Settings& s, ModelConfig pretrained, const Overrides& given) {
  pretrained.dropout = pretrained.attention_dropout = 0;
  take_defaults(s, {.model = pretrained}, given);
  for (const auto& [name, value] : pretrained.own_settings) {
    if (detail::declares(s, name)) s.model.own_settings.emplace(name, value);
  }
  // Custom settings can be parsed only now that the architecture, which declares their types, is known.
  for (const Setting& own : detail::bind_own(detail::declared_settings(s.model), s.model.own_settings))
    own.assign(own.value);
}

void scale_schedule(Settings& s, const Settings& preset, const Overrides& overrides) {
  if (!overrides.contains("warmup")) s.warmup = preset.warmup * s.steps / preset.steps;
  if (!overrides.contains("eval-every"))
    s.eval_every = std::max<int64_t>(preset.eval_every * s.steps / preset.steps, 50);
}

}  // namespace

const std::vector<Preset>& presets() {
  static const std::vector<Preset> all = {
      preset("tiny", "nanoGPT's CPU recipe", gpt2_recipe(), {4, 4, 128, 64, 12}, {{"steps", "2000"}}),
      preset("baby", "nanoGPT's GPU recipe", gpt2_recipe(), {6, 6, 384, 256, 64},
             {{"steps", "5000"}, {"dropout", "0.2"}}),
      preset("gpt2", "GPT-2's smallest shape, for a large text", gpt2_recipe(), {12, 12, 768, 1024, 32},
             {{"steps", "20000"}, {"lr", "6e-4"}, {"warmup", "700"}, {"eval-every", "1000"}}),
      preset("tiny-fast", "tiny's loss in a few seconds on a CPU", modern_recipe(), {2, 2, 64, 64, 32},
             {{"steps", "220"},
              {"lr", "0.02"},
              {"muon-lr", "0.06"},
              {"muon-momentum", "0.85"},
              {"weight-decay", "0"},
              {"eval-every", "220"}}),
      preset("fast", "baby's loss in 360 steps on a GPU", modern_recipe(), {4, 4, 256, 256, 64},
             {{"steps", "360"}, {"attention-dropout", "0.1"}, {"muon-lr", "0.07"}, {"eval-every", "360"}}),
  };
  return all;
}

double nominal_flops_per_s(Device device) {
  const DeviceInfo info = device_info(device);
  if (device == cpu) return 4e10 * std::pow(info.processors, 0.75);
  // Compute capability 11.0 and above includes smaller GPUs, such as the RTX 50 series, whose SMs are far slower than
  // Hopper's.
  const int capability = info.compute_capability;
  return info.processors * (capability >= 90 && capability < 110 ? 1.5e12 : capability >= 80 ? 4e11 : 7e10);
}

void fill_in_settings(Settings& s, const Overrides& overrides, const Workload& workload) {
  const bool automatic = s.preset == "auto";
  s.model.vocabulary = workload.vocabulary;
  if (workload.pretrained) {
    take_shape(s, *workload.pretrained, overrides);
  } else if (automatic && !overrides.contains("architecture")) {
    s.model.architecture = Architecture::modern;
  }

  Settings recipe = automatic ? automatic_recipe(s, workload) : find_preset(s.preset);
  if (workload.pretrained) {
    recipe.model =
        automatic ? ModelConfig()
                  : ModelConfig{.dropout = recipe.model.dropout, .attention_dropout = recipe.model.attention_dropout};
  }
  take_defaults(s, recipe, overrides);
  // The doubled number of heads may not divide a --width that the user gave, so lower it until the head size is even.
  while (automatic && learns_pairs_from_scratch(workload) && !overrides.contains("heads") && s.model.heads > 1 &&
         s.model.width % (2 * s.model.heads) != 0)
    --s.model.heads;
  if (overrides.contains("lr") && !overrides.contains("muon-lr")) s.muon_lr = recipe.muon_lr * (s.lr / recipe.lr);
  s.check();
  if (automatic && workload.pretrained) fit_tuning(s, overrides, workload);
  // Each micro-batch on each rank needs at least one sequence.
  if (automatic && !overrides.contains("batch")) s.batch = std::max(s.batch, s.accumulate * workload.processes);

  // With --minutes this is only a first guess, which the run corrects as it goes.
  if (s.minutes > 0) s.steps = steps_for(affordable_tokens(s, model_size(s.model), workload), s);
  if (automatic) {
    fit_to_text(s, overrides, workload);
  } else {
    scale_schedule(s, recipe, overrides);
  }
}

Settings choose_settings(const Overrides& overrides, const Workload& workload) {
  Settings settings;
  apply_overrides(overrides, settings);
  fill_in_settings(settings, overrides, workload);
  return settings;
}

int64_t most_validation_sequences(const Settings& settings) {
  return settings.eval_windows > 0 ? settings.eval_windows : std::max<int64_t>((1 << 19) / settings.model.context, 1);
}

}  // namespace flashgrad::gpt
