// Everything that decides a training run. A checkpoint stores it, and each field is a flag of `flashgrad-gpt train`.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "../model/model_config.h"

namespace flashgrad::gpt {

/// `setting_descriptions` says what each field means.
struct Settings {
  std::string preset = "auto";
  ModelConfig model;

  std::vector<std::string> data;
  std::vector<std::string> val_data;
  std::string encoding = "auto";

  int64_t steps = 2000;
  double minutes = 0;
  int64_t batch = 12;
  int64_t seed = 1;

  std::string optimizer = "adamw";
  double lr = 1e-3;
  double muon_lr = 0.02;
  double muon_momentum = 0.9;
  int64_t muon_iterations = 5;
  double weight_decay = 0.1;
  double clip = 1;
  int64_t warmup = 100;
  std::string schedule = "cosine";

  int64_t eval_every = 250;
  int64_t eval_windows = 0;
  int64_t save_every = 0;

  std::string device = "auto";
  std::string dtype = "auto";
  std::string attention_kernel = "auto";
  int64_t threads = 0;
  int64_t accumulate = 1;
  bool checkpoint_activations = false;
  bool deterministic = false;

  std::string init_from{};  ///< the model that the run started from, if any
  std::string items = "none";
  std::string split = "last";
  std::string tokenizer = "characters";
  int64_t split_block = 0;

  /// Throws, naming the flag and its value, unless a run can have these settings.
  void check() const;
};

/// Values as a person would type them, by their flag's name, as in {"eval-every", "100"}.
using Overrides = std::map<std::string, std::string>;

struct SettingDescription {
  std::string name;
  std::string type;  ///< "INT", "FLOAT", "NAME" or the choices, as in "cosine|linear"; empty for a switch
  std::string group;
  std::string help;
  std::string value;
  Fixed fixed = Fixed::never;
};

/// Every setting in a fixed order, with its value in `settings`. Those that its architecture and attention declare come
/// last.
std::vector<SettingDescription> setting_descriptions(const Settings& settings = {});
/// Parses and assigns. An unknown name or a malformed value is an error. Unless they are given too, "attention-dropout"
/// follows "dropout", and "muon-lr" keeps its proportion to "lr".
void apply_overrides(const Overrides& overrides, Settings& settings);

std::string to_json(const Settings& settings);
Settings settings_from_json(const std::string& json);

namespace detail {
/// Like `settings_from_json`, but also for a model that this program lacks.
Settings stored_settings(const std::string& json);
}  // namespace detail

}  // namespace flashgrad::gpt
