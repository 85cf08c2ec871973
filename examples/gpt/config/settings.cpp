#include "settings.h"

#include <fmt/format.h>

#include "../attention_registry.h"
#include "../data/items.h"
#include "../data/text.h"
#include "../data/token_encoder.h"
#include "../model/model_registry.h"
#include "../model/rope_scaling.h"
#include "../util/json.h"
#include "../util/setting.h"
#include "own_settings.h"

namespace flashgrad::gpt {
namespace {

using detail::Field;

constexpr double most_steps = 1e12;

Field choice(const char* name, decltype(Field::value) value, const char* choices, const char* help) {
  return {.name = name, .value = value, .help = help, .choices = choices};
}

Field fix(Fixed when, Field field) {
  field.fixed = when;
  return field;
}

std::vector<Field> model_fields(ModelConfig& m) {
  const Fixed weights = Fixed::with_the_weights;
  return {
      fix(weights, {"architecture", &m, "The model; see the list below"}),
      fix(weights, {"layers", &m.layers, "Transformer blocks", 1, 4096}),
      fix(weights, {"heads", &m.heads,
                    "Attention heads in each block; must divide the width, unless --head-size is given", 1, 4096}),
      fix(weights,
          {"kv-heads", &m.kv_heads, "Heads of keys and values; must divide --heads, and 0 is as many", 0, 4096}),
      fix(weights, {"width", &m.width, "Size of each token's vector", 1, 1 << 20}),
      fix(weights, {"mlp-width", &m.mlp_width,
                    "Size of the perceptrons' hidden layers; 0 for 4 widths, or 8/3 in a Llama", 0, 1 << 22}),
      fix(weights, {"bias", &m.bias, "Give linear layers and LayerNorms a bias"}),
      fix(Fixed::with_the_run, {"context", &m.context, "Tokens that the model sees at once", 1, 1 << 24}),
      fix(Fixed::with_the_run, {"attention", &m.attention, "The attention; see the list below"}),
      fix(Fixed::with_the_run,
          {"lora", &m.lora, "With --init-from, learn only changes of this rank to the blocks' matrices", 0, 4096}),
      {"dropout", &m.dropout, "Dropout rate, on the attention weights too", 0, 0.99},
      {"attention-dropout", &m.attention_dropout, "Dropout rate on the attention weights alone", 0, 0.99},
  };
}

std::vector<Field> llama_fields(ModelConfig& m) {
  const Fixed weights = Fixed::with_the_weights;
  return {
      fix(weights, {"tied", &m.tied, "Use the embedding as the output layer"}),
      fix(weights, {"head-size", &m.head_width, "Size of each head; 0 for the width over the heads", 0, 256}),
      fix(weights, {"qk-norm", &m.qk_norm, "An RMSNorm on each head of the queries and keys, as in Qwen 3"}),
      fix(weights, choice("biases", &m.biases, "none|qkv|attention|mlp", "Which layers have a bias, short of --bias")),
      fix(weights, {"norm-eps", &m.norm_eps, "What RMSNorm adds to the mean square", 0, 1}),
      fix(Fixed::with_the_run, {"rope-base", &m.rope_base, "The base of the rotary positions", 1.01, 1e30}),
      fix(Fixed::with_the_run, {"rope-scaling", &m.rope_scaling, "none, or linear, llama3 or yarn with its numbers"}),
  };
}

void check_llama_fields(ModelConfig config) {
  ModelConfig plain;
  const std::vector<Field> defaults = llama_fields(plain);
  for (size_t i = 0; const Field& field : llama_fields(config)) {
    field.check();
    if (field.text() == defaults[i++].text() || config.architecture == Architecture::llama) continue;
    throw Error(field.flag() + " is for --architecture llama, not " + config.architecture_name());
  }
  const detail::RopeScaling known(config.rope_scaling);
}

std::vector<Field> fields(Settings& s) {
  std::vector<Field> all;
  const auto group = [&](const char* name, const std::vector<Field>& members) {
    for (const Field& field : members) all.emplace_back(field).group = name;
  };
  const Fixed run = Fixed::with_the_run;
  group("Run",
        {
            fix(run, {"preset", &s.preset, "A model and a recipe, which other flags change; see the list below"}),
            {"encoding", &s.encoding, "How to read the text: auto, bytes, or a name that iconv knows"},
            fix(run, {"items", &s.items, "Learn a list or documents, each on its own; see the list below"}),
            fix(run, choice("split", &s.split, "content|blocks|last",
                            "Which tenth of one text to validate on: passages that their own text chooses, evenly "
                            "spaced blocks, or its end")),
            fix(run, {"split-block", &s.split_block,
                      "Characters in each passage of --split content; 0 to suit the text", 0, 1e9}),
            fix(run, {"tokenizer", &s.tokenizer, "characters, or bpe:N to learn N tokens of bytes from the text"}),
            {"steps", &s.steps, "Updates in the whole run; the schedule scales to fit", 1, most_steps},
            {"minutes", &s.minutes, "Fit the schedule to this time instead of to --steps", 0, 1e7},
            {"batch", &s.batch, "Windows in each update, over all processes", 1, 1 << 24},
            fix(run, {"seed", &s.seed, "Decides the weights, the batches and dropout", 0, 9e18}),
        });
  group("Model", model_fields(s.model));
  group("Llama", llama_fields(s.model));
  group("Optimizer", {
                         fix(run, choice("optimizer", &s.optimizer, "adamw|muon",
                                         "muon trains the blocks' matrices, and leaves the rest to AdamW")),
                         {"lr", &s.lr, "AdamW's peak learning rate; Muon's changes in proportion", 0, 1e300},
                         {"muon-lr", &s.muon_lr, "Muon's peak learning rate", 0, 1e300},
                         {"muon-momentum", &s.muon_momentum, "Muon's momentum", 0, 0.999},
                         {"muon-iterations", &s.muon_iterations, "Muon's Newton-Schulz iterations", 1, 100},
                         {"weight-decay", &s.weight_decay, "Weight decay on matrices", 0, 100},
                         {"clip", &s.clip, "Largest gradient norm; 0 for no clipping", 0, 1e300},
                         {"warmup", &s.warmup, "Steps over which the learning rate rises", 0, most_steps},
                         choice("schedule", &s.schedule, "cosine|linear",
                                "cosine falls to a tenth; linear holds, then falls to 0 over the last 70%"),
                     });
  group("Evaluation and saving",
        {
            {"eval-every", &s.eval_every, "Steps between evaluations; the last step always has one", 1, most_steps},
            {"eval-windows", &s.eval_windows, "Most validation windows to use; 0 for up to 524,288 tokens", 0, 1e15},
            {"save-every", &s.save_every, "Steps between saves; 0 for every 3 minutes", 0, most_steps},
        });
  group("Hardware",
        {
            choice("device", &s.device, "auto|cpu|cuda", "auto takes the GPU if there is one"),
            choice("dtype", &s.dtype, "auto|bfloat16|float16|float32|float64",
                   "auto is bfloat16 where the device has instructions for it, float16 on a T4, and otherwise float32"),
            choice("attention-kernel", &s.attention_kernel, "auto|simple|tensor-core|hopper|turing",
                   "auto takes the fastest; the others are for a GPU"),
            {"threads", &s.threads, "CPU threads; 0 for all cores", 0, 1024},
            {"accumulate", &s.accumulate, "Split each batch into this many parts, to save memory", 1, 1 << 24},
            {"checkpoint-activations", &s.checkpoint_activations, "Run blocks again in backward, to save memory"},
            {"deterministic", &s.deterministic, "Make a GPU run repeat bit for bit"},
        });
  return all;
}

}  // namespace

void ModelConfig::check() const {
  ModelConfig copy = *this;
  for (const Field& field : model_fields(copy)) field.check();
  if (vocabulary < 1 || vocabulary > INT32_MAX) {
    throw Error(fmt::format("the vocabulary must have between 1 and {} tokens, not {}", INT32_MAX, vocabulary));
  }
  check_llama_fields(*this);
  if (lora > 0 && architecture == Architecture::registered)
    throw Error("--lora is not for --architecture " + registered_name);
  detail::check_architecture(*this);
  check_attention_name(attention);
  detail::check_own_settings(*this);
}

void Settings::check() const {
  Settings copy = *this;
  for (const Field& field : fields(copy)) field.check();
  model.check();
  parse_encoding(encoding);
  const detail::ItemRule known(items);
  detail::bpe_size(tokenizer);
}

std::vector<SettingDescription> setting_descriptions(const Settings& settings) {
  Settings copy = settings;
  std::vector<SettingDescription> descriptions;
  for (const Field& field : fields(copy)) descriptions.push_back(field.describe());
  for (const SettingDescription& own : detail::describe_own_settings(copy.model)) descriptions.push_back(own);
  return descriptions;
}

void apply_overrides(const Overrides& overrides, Settings& settings) {
  const double lr_before = settings.lr;
  ModelConfig& model = settings.model;
  Overrides own = overrides;
  for (const Field& field : fields(settings)) {
    if (const auto given = own.extract(field.name)) field.assign(given.mapped());
  }
  if (overrides.contains("architecture") && model.architecture == Architecture::registered) {
    detail::check_architecture(model);
  }
  if (overrides.contains("architecture") || overrides.contains("attention")) {
    std::erase_if(model.own_settings, [&](const auto& old) { return !detail::has_own_setting(model, old.first); });
  }
  for (const auto& [name, text] : own) {
    if (!detail::is_own_setting(name)) throw Error("there is no setting named \"" + name + "\"");
    detail::assign_own_setting(model, name, text);
  }

  const auto only = [&](const char* given, const char* absent) {
    return overrides.contains(given) && !overrides.contains(absent);
  };
  if (only("dropout", "attention-dropout")) model.attention_dropout = model.dropout;
  if (only("lr", "muon-lr") && lr_before > 0) settings.muon_lr *= settings.lr / lr_before;
  if (only("steps", "minutes")) settings.minutes = 0;
  if (overrides.contains("steps") && settings.minutes > 0) throw Error("give --steps or --minutes, not both");
}

std::string to_json(const Settings& settings) {
  Settings copy = settings;
  nlohmann::json json = {{"vocabulary", copy.model.vocabulary}};
  if (!copy.data.empty()) json["data"] = detail::paths_to_json(copy.data);
  if (!copy.val_data.empty()) json["val-data"] = detail::paths_to_json(copy.val_data);
  if (!copy.init_from.empty()) json["init-from"] = detail::path_to_json(copy.init_from);
  for (const Field& field : fields(copy)) {
    json[field.name] = field.holds_text() ? nlohmann::json(field.text()) : nlohmann::json::parse(field.text());
  }
  // Defaults are stored too, so that a program may change them without changing its stored runs.
  for (const SettingDescription& own : detail::describe_own_settings(copy.model)) json["own"][own.name] = own.value;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Settings detail::stored_settings(const std::string& text) {
  Settings settings;
  try {
    const auto json = parse_json(text);
    json.at("vocabulary").get_to(settings.model.vocabulary);
    if (json.contains("data")) settings.data = paths_from_json(json.at("data"));
    if (json.contains("val-data")) settings.val_data = paths_from_json(json.at("val-data"));
    if (json.contains("init-from")) settings.init_from = path_from_json(json.at("init-from"));
    if (json.contains("own")) json.at("own").get_to(settings.model.own_settings);
    // A setting that is absent is newer than the file, so its default is how that run behaved.
    for (const Field& field : fields(settings)) {
      const auto stored = json.find(field.name);
      if (stored == json.end()) continue;
      if (stored->is_structured()) throw Error(field.flag() + " is not a single value");
      field.assign(stored->is_string() ? stored->get<std::string>() : stored->dump());
    }
  } catch (const nlohmann::json::exception& error) {
    throw Error(std::string("the settings are malformed: ") + error.what());
  }
  parse_encoding(settings.encoding);
  return settings;
}

Settings settings_from_json(const std::string& text) {
  Settings settings = detail::stored_settings(text);
  settings.check();
  return settings;
}

}  // namespace flashgrad::gpt
