// Everything that decides a training run. A checkpoint stores it, and each field is a flag of `flashgrad-gpt train`.
#pragma once

#include <flashgrad/kernels/device.h>
#include <flashgrad/kernels/dtype.h>

#include <optional>

#include "../model/model_config.h"

namespace flashgrad::gpt {

/// `list_settings` says what each field means.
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
  Overrides optimizer_settings{};  ///< of a registered optimizer; `setting` reads them
  int64_t report_answers = 5;

  /// Throws, naming the flag and its value, unless a run can have these settings.
  void check() const;

  /// Reads a custom setting that the optimizer declares. T is the type of its default.
  template <class T>
  T setting(const std::string& name) const {
    return detail::value_as<T>(optimizer_value(name), name);
  }

 private:
  Setting::Value optimizer_value(const std::string& name) const;
};

/// Every setting in a fixed order, with its value. Those of a program's architecture, attention and optimizer come
/// last.
std::vector<Setting> list_settings(Settings settings);
/// Parses and assigns. An unknown name or a malformed value is an error. Unless they are given too, "attention-dropout"
/// follows "dropout", and "muon-lr" keeps its proportion to "lr".
void apply_overrides(const Overrides& overrides, Settings& settings);
std::string to_json(Settings settings);

/// From "auto", "cpu" or "cuda". Asking for a GPU that cannot be used is an error that says why.
Device choose_device(const std::string& choice);
/// The dtype of activations, from a dtype's name or "auto", for the fastest. With 16 bits the parameters stay float32.
DType choose_dtype(const std::string& choice, Device device);
/// As in "cpu (AMD EPYC, 2 threads)".
std::string describe_device(Device device);

namespace detail {
/// Like `list_settings`, but bound to the fields of `settings`, so that assigning to one changes it.
std::vector<Setting> bind_settings(Settings& settings);
/// The built-in settings and those of every registered kind, with their defaults. A name that several kinds declare
/// appears once.
std::vector<Setting> all_settings();
std::vector<Setting> declared_optimizer_settings(const std::string& name);
/// Whether the architecture, the attention or the optimizer declares it.
bool declares(const Settings& settings, const std::string& name);
/// From what `to_json` gave, also for a model that this program lacks.
Settings stored_settings(const std::string& json);

/// Whether the frozen weights under LoRA may stay in bfloat16.
bool keeps_bfloat16(const Settings& settings, Device device);
/// A lower bound, in bytes per rank.
struct MemoryNeed {
  double weights;  ///< with their gradients and moments
  double activations;
};
MemoryNeed least_memory(const Settings& settings, Device device, int processes = 1);
}  // namespace detail

}  // namespace flashgrad::gpt
