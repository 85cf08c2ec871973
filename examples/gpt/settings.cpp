#include "settings.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <variant>

#include "attention_registry.h"
#include "parse.h"
#include "text.h"

namespace flashgrad::gpt {
namespace {

constexpr double most_steps = 1e12;

/// One row of the table behind the flags, the help, the checks and the stored form.
struct Field {
  const char* name;
  std::variant<int64_t*, double*, bool*, std::string*, Architecture*> value;
  const char* help;
  double least = 0;
  double most = 0;
  const char* choices = nullptr;
  Fixed fixed = Fixed::never;
  const char* group = "";
};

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
      fix(weights, choice("architecture", &m.architecture, "gpt2|modern",
                          "gpt2: learned positions, LayerNorm, GELU. modern: rotary positions, RMSNorm, squared ReLU")),
      fix(weights, {"layers", &m.layers, "Transformer blocks", 1, 4096}),
      fix(weights, {"heads", &m.heads, "Attention heads in each block; must divide the width", 1, 4096}),
      fix(weights, {"width", &m.width, "Size of each token's vector", 1, 1 << 20}),
      fix(weights, {"bias", &m.bias, "Give linear layers and LayerNorms a bias"}),
      fix(Fixed::with_the_run, {"context", &m.context, "Tokens that the model sees at once", 1, 1 << 24}),
      fix(Fixed::with_the_run, {"attention", &m.attention, "The attention variant; see the list below"}),
      {"dropout", &m.dropout, "Dropout rate, on the attention weights too", 0, 0.99},
      {"attention-dropout", &m.attention_dropout, "Dropout rate on the attention weights alone", 0, 0.99},
  };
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
            {"encoding", &s.encoding, "How to read the text: auto, utf-8, utf-16, windows-1252 or bytes"},
            {"steps", &s.steps, "Updates in the whole run; the schedule scales to fit", 1, most_steps},
            {"minutes", &s.minutes, "Fit the schedule to this time instead of to --steps", 0, 1e7},
            {"batch", &s.batch, "Windows in each update, over all processes", 1, 1 << 24},
            fix(run, {"seed", &s.seed, "Decides the weights, the batches and dropout", 0, 9e18}),
        });
  group("Model", model_fields(s.model));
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
            choice("dtype", &s.dtype, "auto|bfloat16|float32|float64",
                   "auto is bfloat16 on a GPU that multiplies it fast, and otherwise float32"),
            choice("attention-kernel", &s.attention_kernel, "auto|simple|tensor-core|hopper",
                   "auto takes the fastest; the others are for a GPU"),
            {"threads", &s.threads, "CPU threads; 0 for all cores", 0, 4096},
            {"accumulate", &s.accumulate, "Split each batch into this many parts, to save memory", 1, 1 << 24},
            {"checkpoint-activations", &s.checkpoint_activations, "Run blocks again in backward, to save memory"},
            {"deterministic", &s.deterministic, "Make a GPU run repeat bit for bit"},
        });
  return all;
}

std::string flag_of(const Field& field) { return std::string("--") + field.name; }

std::string value_of(const Field& field) {
  if (const auto* architecture = std::get_if<Architecture*>(&field.value)) return name(**architecture);
  if (const auto* text = std::get_if<std::string*>(&field.value)) return **text;
  if (const auto* whole = std::get_if<int64_t*>(&field.value)) return std::to_string(**whole);
  if (const auto* real = std::get_if<double*>(&field.value)) return fmt::to_string(**real);
  return *std::get<bool*>(field.value) ? "true" : "false";
}

bool holds_text(const Field& field) {
  return std::holds_alternative<std::string*>(field.value) || std::holds_alternative<Architecture*>(field.value);
}

std::string type_of(const Field& field) {
  if (field.choices != nullptr) return field.choices;
  if (holds_text(field)) return "NAME";
  if (std::holds_alternative<bool*>(field.value)) return "";
  return std::holds_alternative<double*>(field.value) ? "FLOAT" : "INT";
}

void check_choice(const Field& field, const char* choices, const std::string& text) {
  const bool listed = fmt::format("|{}|", choices).find("|" + text + "|") != std::string::npos;
  if (!listed || text.find('|') != std::string::npos) {
    throw Error(fmt::format("{} must be one of {}, not \"{}\"", flag_of(field), choices, text));
  }
}

void check_field(const Field& field) {
  if (field.choices != nullptr) check_choice(field, field.choices, value_of(field));
  if (holds_text(field) || std::holds_alternative<bool*>(field.value)) return;
  const auto value = detail::parse_number<double>(value_of(field), flag_of(field));
  if (value >= field.least && value <= field.most) return;
  const std::string rule = value < field.least ? fmt::format("at least {}", field.least)
                                               : fmt::format("between {} and {}", field.least, field.most);
  throw Error(fmt::format("{} must be {}, not {}", flag_of(field), rule, value_of(field)));
}

void assign(const Field& field, const std::string& text) {
  if (const auto* architecture = std::get_if<Architecture*>(&field.value)) {
    check_choice(field, field.choices, text);
    **architecture = text == "gpt2" ? Architecture::gpt2 : Architecture::modern;
  } else if (const auto* word = std::get_if<std::string*>(&field.value)) {
    **word = text;
  } else if (const auto* whole = std::get_if<int64_t*>(&field.value)) {
    **whole = detail::parse_number<int64_t>(text, flag_of(field));
  } else if (const auto* real = std::get_if<double*>(&field.value)) {
    **real = detail::parse_number<double>(text, flag_of(field));
  } else {
    check_choice(field, "true|false", text);
    *std::get<bool*>(field.value) = text == "true";
  }
  check_field(field);
}

}  // namespace

void ModelConfig::check() const {
  ModelConfig copy = *this;
  for (const Field& field : model_fields(copy)) check_field(field);
  if (vocabulary < 1 || vocabulary > INT32_MAX) {
    throw Error(fmt::format("the vocabulary must have between 1 and {} tokens, not {}", INT32_MAX, vocabulary));
  }
  if (width % heads != 0) throw Error(fmt::format("--width {} is not divisible by --heads {}", width, heads));
  const std::string head = fmt::format("--width {} and --heads {} give heads of size {}", width, heads, width / heads);
  if (width / heads > 256) throw Error(head + ", and attention takes at most 256");
  if (architecture == Architecture::modern && width / heads % 2 != 0) {
    throw Error(head + ", and rotary positions need an even size");
  }
  check_attention_name(attention);
}

double ModelConfig::matrix_elements() const {
  const int64_t rows = 12 * layers * width + vocabulary + (architecture == Architecture::gpt2 ? context : vocabulary);
  return static_cast<double>(rows) * static_cast<double>(width);
}

void Settings::check() const {
  Settings copy = *this;
  for (const Field& field : fields(copy)) check_field(field);
  model.check();
  parse_encoding(encoding);
}

std::vector<SettingDescription> setting_descriptions(const Settings& settings) {
  Settings copy = settings;
  std::vector<SettingDescription> descriptions;
  for (const Field& field : fields(copy)) {
    descriptions.push_back({field.name, type_of(field), field.group, field.help, value_of(field), field.fixed});
  }
  return descriptions;
}

void apply_overrides(const Overrides& overrides, Settings& settings) {
  const double lr_before = settings.lr;
  const std::vector<Field> all = fields(settings);
  for (const auto& given : overrides) {
    const auto field = std::find_if(all.begin(), all.end(), [&](const Field& f) { return f.name == given.first; });
    if (field == all.end()) throw Error("there is no setting named \"" + given.first + "\"");
    assign(*field, given.second);
  }
  const auto only = [&](const char* given, const char* absent) {
    return overrides.contains(given) && !overrides.contains(absent);
  };
  if (only("dropout", "attention-dropout")) settings.model.attention_dropout = settings.model.dropout;
  if (only("lr", "muon-lr") && lr_before > 0) settings.muon_lr *= settings.lr / lr_before;
  if (only("steps", "minutes")) settings.minutes = 0;
  if (overrides.contains("steps") && settings.minutes > 0) throw Error("give --steps or --minutes, not both");
}

std::string to_json(const Settings& settings) {
  Settings copy = settings;
  nlohmann::json json = {{"vocabulary", copy.model.vocabulary}, {"data", copy.data}, {"val-data", copy.val_data}};
  for (const Field& field : fields(copy)) {
    json[field.name] = holds_text(field) ? nlohmann::json(value_of(field)) : nlohmann::json::parse(value_of(field));
  }
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Settings settings_from_json(const std::string& text) {
  Settings settings;
  try {
    const auto json = nlohmann::json::parse(text);
    json.at("vocabulary").get_to(settings.model.vocabulary);
    json.at("data").get_to(settings.data);
    json.at("val-data").get_to(settings.val_data);
    // A setting that is absent is newer than the file, so its default is how that run behaved.
    for (const Field& field : fields(settings)) {
      const auto stored = json.find(field.name);
      if (stored == json.end()) continue;
      if (stored->is_structured()) throw Error(flag_of(field) + " is not a single value");
      assign(field, stored->is_string() ? stored->get<std::string>() : stored->dump());
    }
  } catch (const nlohmann::json::exception& error) {
    throw Error(std::string("the settings are malformed: ") + error.what());
  }
  settings.check();
  return settings;
}

}  // namespace flashgrad::gpt
