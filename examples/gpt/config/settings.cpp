#include "settings.h"

#include <set>

#include "../attention_registry.h"
#include "../data/items.h"
#include "../data/token_encoder.h"
#include "../model/model_registry.h"
#include "../model/registry.h"
#include "../util/json.h"
#include "optimizers.h"

namespace flashgrad::gpt {
namespace {

using detail::add_group;
using detail::bind;
using detail::bind_choice;

constexpr double most_steps = 1e12;

std::vector<Setting> bind_built_in(Settings& s) {
  const Fixed run = Fixed::with_the_run;
  const Fixed never = Fixed::never;
  std::vector<Setting> all;
  add_group(
      all, "Run",
      {
          bind("preset", s.preset, run,
               "A model and its hyperparameters, which other flags override; see the list below"),
          bind("encoding", s.encoding, never, "How to decode the text: auto, bytes, or a name that iconv knows"),
          bind("items", s.items, run,
               "Learn lines, documents, pairs or chats as separate items, and not as one text; see the list below"),
          bind_choice("split", s.split, run, "content|blocks|last",
                      "Which tenth of the text to validate on, without --items or --val-data; see the list below"),
          bind("split-block", s.split_block, run,
               "Characters in each validation passage of --split content; 0 grows with the text", 0, 1e9),
          bind("tokenizer", s.tokenizer, run,
               "characters, or bpe:N to learn a byte-level BPE of N tokens from the text"),
          bind("steps", s.steps, never, "Optimizer steps in the whole run; warm-up, decay and evaluations scale to fit",
               1, most_steps),
          bind("minutes", s.minutes, never,
               "If positive, the whole run's length, in place of --steps. Such a run does not repeat bit for bit", 0,
               1e7),
          bind("batch", s.batch, never, "Sequences in each step, over all ranks and micro-batches", 1, 1 << 24),
          bind("seed", s.seed, run, "Seeds the initial weights, the batches and dropout", 0, 9e18),
      });
  for (const Setting& setting : detail::bind_model_settings(s.model)) all.push_back(setting);
  add_group(all, "Optimizer",
            {
                bind("optimizer", s.optimizer, run, "The optimizer; see the list below"),
                bind("lr", s.lr, never,
                     "AdamW's peak learning rate; Muon's changes in proportion, unless --muon-lr is given", 0, 1e300),
                bind("muon-lr", s.muon_lr, never, "Muon's peak learning rate", 0, 1e300),
                bind("muon-momentum", s.muon_momentum, never, "Muon's momentum", 0, 0.999),
                bind("muon-iterations", s.muon_iterations, never, "Muon's Newton-Schulz iterations", 1, 100),
                bind("weight-decay", s.weight_decay, never, "Weight decay on matrices", 0, 100),
                bind("clip", s.clip, never, "Clip the gradients to this global norm; 0 for no clipping", 0, 1e300),
                bind("warmup", s.warmup, never, "Steps over which the learning rate rises", 0, most_steps),
                bind_choice("schedule", s.schedule, never, "cosine|linear",
                            "The learning rate after warm-up: cosine falls to a tenth; linear holds, then falls to 0 "
                            "over the last 70%"),
            });
  add_group(
      all, "Evaluation and saving",
      {
          bind("eval-every", s.eval_every, never, "Steps between evaluations; the last step always has one", 1,
               most_steps),
          bind("eval-windows", s.eval_windows, never,
               "The most validation sequences in an evaluation, evenly spread; 0 for up to 524,288 tokens", 0, 1e15),
          bind("report-answers", s.report_answers, never,
               "For pairs and chats: how many validation inputs report.html quotes; 0 keeps your text out of it", 0,
               1000),
          bind("save-every", s.save_every, never, "Steps between saves; 0 for every 3 minutes", 0, most_steps),
      });
  add_group(
      all, "Hardware",
      {
          bind_choice("device", s.device, never, "auto|cpu|cuda", "auto takes the GPU if there is one"),
          bind_choice(
              "dtype", s.dtype, never, "auto|bfloat16|float16|float32|float64",
              "auto is bfloat16 where the device has instructions for it, float16 on a T4, and otherwise float32. With "
              "16 bits, the parameters stay float32"),
          bind_choice("attention-kernel", s.attention_kernel, never, "auto|simple|tensor-core|hopper|turing",
                      "auto takes the fastest; the others are for a GPU"),
          bind("threads", s.threads, never, "CPU threads; 0 for all cores", 0, 1024),
          bind("accumulate", s.accumulate, never,
               "Gradient accumulation: split each batch into this many micro-batches, to save memory", 1, 1 << 24),
          bind("checkpoint-activations", s.checkpoint_activations, never,
               "Save memory by running each block's forward pass again in backward"),
          bind("deterministic", s.deterministic, never, "Make a GPU run repeat bit for bit"),
      });
  return all;
}

std::vector<Setting> bind_model_own(Settings& s) {
  return detail::bind_own(detail::declared_settings(s.model), s.model.own_settings);
}
std::vector<Setting> bind_optimizer_own(Settings& s) {
  return detail::bind_own(detail::declared_optimizer_settings(s.optimizer), s.optimizer_settings);
}

/// Throws if one of a program's settings has the name of one of our flags.
void check_free(const std::vector<Setting>& own) {
  if (own.empty()) return;
  Settings plain;
  const std::vector<Setting> built_in = bind_built_in(plain);
  const std::set<std::string> other_flags = {"config",  "data",   "help",  "init-from",  "out",      "overwrite",
                                             "profile", "resume", "seeds", "stop-after", "val-data", "vary"};
  for (const Setting& setting : own) {
    if (other_flags.contains(setting.name) || detail::find_setting(built_in, setting.name) != nullptr)
      throw Error("the flag --" + setting.name + " is taken, so a registered setting cannot have that name");
  }
}

bool is_for_an_optimizer(const std::string& name) {
  return std::ranges::any_of(optimizer_kinds(), [&](auto& kind) { return detail::find_setting(kind.settings, name); });
}

/// A value is checked here if its kind is known, and otherwise once the model is.
void assign_own(Settings& settings, const std::string& name, const std::string& text) {
  const bool is_models = detail::find_setting(detail::declared_settings(settings.model), name) != nullptr;
  (!is_models && is_for_an_optimizer(name) ? settings.optimizer_settings : settings.model.own_settings)[name] = text;
  detail::find_setting(detail::bind_settings(settings), name)->assign(text);
}

}  // namespace

std::vector<Setting> detail::bind_settings(Settings& settings) {
  std::vector<Setting> all = bind_built_in(settings);
  for (const auto& own : {bind_model_own(settings), bind_optimizer_own(settings)})
    all.insert(all.end(), own.begin(), own.end());
  return all;
}

std::vector<Setting> list_settings(Settings settings) {
  std::vector<Setting> all = detail::bind_settings(settings);
  for (Setting& setting : all) setting.store = nullptr;
  return all;
}

std::vector<Setting> detail::all_settings() {
  std::vector<Setting> all = list_settings({});
  const auto add = [&](const char* flag, const auto& kinds) {
    for (const auto& kind : kinds) {
      for (Setting setting : kind.settings) {
        if (find_setting(all, setting.name) != nullptr) continue;
        setting.value = as_typed(setting.by_default);
        setting.help = fmt::format("For {} {}: {}", flag, kind.name, setting.help);
        all.push_back(setting);
      }
    }
  };
  add("--architecture", model_kinds());
  add("--attention", attention_kinds());
  add("--optimizer", optimizer_kinds());
  return all;
}

bool detail::declares(const Settings& settings, const std::string& name) {
  return find_setting(declared_settings(settings.model), name) != nullptr ||
         find_setting(declared_optimizer_settings(settings.optimizer), name) != nullptr;
}

void Settings::check() const {
  Settings copy = *this;
  for (const Setting& setting : bind_built_in(copy)) setting.parse(setting.value);
  model.check();
  const std::vector<Setting>& optimizers = detail::optimizer_kind(optimizer).settings;
  for (const auto& [name, text] : optimizer_settings) optimizer_value(name);
  std::vector<Setting> own = detail::declared_settings(model);
  own.insert(own.end(), optimizers.begin(), optimizers.end());
  check_free(own);
  for (const Setting& setting : own) {
    if (std::ranges::count(own, setting.name, &Setting::name) > 1)
      throw Error("--" + setting.name + " is declared twice by this architecture, attention and optimizer");
  }
  parse_encoding(encoding);
  const detail::ItemRule known(items);
  detail::bpe_size(tokenizer);
}

Setting::Value Settings::optimizer_value(const std::string& name) const {
  return detail::own_value(detail::optimizer_kind(optimizer).settings, optimizer_settings, name,
                           "--optimizer " + optimizer);
}

void apply_overrides(const Overrides& overrides, Settings& settings) {
  const double lr_before = settings.lr;
  Overrides own = overrides;
  for (const Setting& setting : bind_built_in(settings)) {
    if (const auto given = own.extract(setting.name)) setting.assign(given.mapped());
  }
  if (overrides.contains("architecture")) detail::model_registry().at(settings.model.architecture_name());
  if (overrides.contains("optimizer")) detail::optimizer_kind(settings.optimizer);
  if (overrides.contains("architecture") || overrides.contains("attention"))
    std::erase_if(settings.model.own_settings, [&](auto& old) { return !detail::declares(settings, old.first); });
  for (const auto& [name, text] : own) {
    if (detail::find_setting(detail::all_settings(), name) == nullptr)
      throw Error("there is no setting named \"" + name + "\"");
    assign_own(settings, name, text);
  }

  const auto only = [&](const char* given, const char* absent) {
    return overrides.contains(given) && !overrides.contains(absent);
  };
  if (only("dropout", "attention-dropout")) settings.model.attention_dropout = settings.model.dropout;
  if (only("lr", "muon-lr") && lr_before > 0) settings.muon_lr *= settings.lr / lr_before;
  if (only("steps", "minutes")) settings.minutes = 0;
  if (overrides.contains("steps") && settings.minutes > 0) throw Error("give --steps or --minutes, not both");
}

std::string to_json(Settings settings) {
  nlohmann::json json = {{"vocabulary", settings.model.vocabulary}};
  if (!settings.data.empty()) json["data"] = detail::paths_to_json(settings.data);
  if (!settings.val_data.empty()) json["val-data"] = detail::paths_to_json(settings.val_data);
  if (!settings.init_from.empty()) json["init-from"] = detail::path_to_json(settings.init_from);
  for (const Setting& setting : bind_built_in(settings))
    std::visit([&](const auto& value) { json[setting.name] = value; }, setting.parse(setting.value));
  // Defaults are stored too, so that a program may change them without changing its stored runs.
  for (const Setting& own : bind_model_own(settings)) json["own"][own.name] = own.value;
  for (const Setting& own : bind_optimizer_own(settings)) json["own-optimizer"][own.name] = own.value;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Settings detail::stored_settings(const std::string& text) try {
  Settings settings;
  const auto json = parse_json(text);
  json.at("vocabulary").get_to(settings.model.vocabulary);
  if (json.contains("data")) settings.data = paths_from_json(json.at("data"));
  if (json.contains("val-data")) settings.val_data = paths_from_json(json.at("val-data"));
  if (json.contains("init-from")) settings.init_from = path_from_json(json.at("init-from"));
  read_field(json, "own", settings.model.own_settings);
  read_field(json, "own-optimizer", settings.optimizer_settings);
  // A setting that is absent is newer than the file, so its default is how that run behaved.
  for (const Setting& setting : bind_built_in(settings)) {
    const auto stored = json.find(setting.name);
    if (stored == json.end()) continue;
    if (stored->is_structured()) throw Error("--" + setting.name + " is not a single value");
    setting.assign(stored->is_string() ? stored->get<std::string>() : stored->dump());
  }
  parse_encoding(settings.encoding);
  return settings;
} catch (const nlohmann::json::exception& error) {
  throw Error(std::string("the settings are malformed: ") + error.what());
}

}  // namespace flashgrad::gpt
