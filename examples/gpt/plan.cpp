#include "plan.h"

#include <flashgrad/flashgrad.h>
#include <flashgrad/nn/distributed.h>
#include <fmt/format.h>

#include "corpus.h"
#include "hardware.h"
#include "phrasing.h"
#include "presets.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

struct Change {
  SettingDescription before;
  std::string after;
};

std::vector<Change> changes(const Settings& before, const Settings& after) {
  const std::vector<SettingDescription> old = setting_descriptions(before);
  const std::vector<SettingDescription> now = setting_descriptions(after);
  std::vector<Change> found;
  for (size_t i = 0; i < old.size(); ++i) {
    if (old[i].value != now[i].value) found.push_back({old[i], now[i].value});
  }
  return found;
}

std::vector<std::string> absolute(const std::vector<std::string>& paths) {
  std::vector<std::string> result;
  result.reserve(paths.size());
  for (const std::string& path : paths) result.push_back(path.empty() ? path : fs::absolute(path).string());
  return result;
}

/// A system that promises more memory than it has kills the process instead of refusing, so ask before starting.
void check_memory(const Settings& s, Device device) {
  const ModelConfig& m = s.model;
  const double element = element_size(choose_dtype(s.dtype, device));
  const double weights = m.matrix_elements() * (s.optimizer == "muon" ? 3 : 4) * std::max(element, 4.0);
  const int64_t windows = std::max<int64_t>(s.batch / (s.accumulate * distributed::world_size()), 1);
  const int64_t vectors = s.checkpoint_activations ? 2 * m.layers + 14 : 14 * m.layers;
  const double activations =
      element * static_cast<double>(windows * m.context) * static_cast<double>(vectors * m.width + m.vocabulary);
  const auto available = static_cast<double>(device_info(device).memory_bytes);
  if (available == 0 || weights + activations <= available) return;
  const double gib = 1 << 30;
  throw OutOfMemory(fmt::format(
      "training needs at least {:.1f} GiB for the model and its optimizer, and {:.1f} GiB for activations, but {} has "
      "{:.1f} GiB\n{}",
      weights / gib, activations / gib, name(device), available / gib, memory_advice(s)));
}

void check_fits_pretrained(const Settings& settings, const LoadedModel& source) {
  Settings pretrained = settings;
  pretrained.model = source.model.config();
  for (const Change& change : changes(pretrained, settings)) {
    if (change.before.fixed != Fixed::with_the_weights) continue;
    throw Error(fmt::format("--{} {} does not fit {}, which has {}", change.before.name, change.after,
                            source.path.string(), change.before.value));
  }
  if (settings.model.architecture == Architecture::gpt2 && settings.model.context > pretrained.model.context) {
    throw Error(fmt::format("--context {} does not fit {}, which has learned only {} positions", settings.model.context,
                            source.path.string(), pretrained.model.context));
  }
}

/// New tokens keep the rows that they were drawn with, as does a new attention variant.
void copy_pretrained(const Gpt& source, const Gpt& model) {
  const NoGrad no_grad;
  const StateDict pretrained = source.weights();
  const bool same_attention = source.config().attention == model.config().attention;
  for (const auto& [name, weight] : model.weights()) {
    if (!same_attention && name.find(".attention.") != std::string::npos) continue;
    const Tensor& from = pretrained.at(name);
    if (from.shape() == weight.shape()) {
      copy_(weight, from);
    } else {
      const int64_t rows = std::min(from.size(0), weight.size(0));
      copy_(narrow(weight, 0, 0, rows), narrow(from, 0, 0, rows));
    }
  }
}

/// Gives the first guess at the steps of a run whose time has been changed.
int64_t steps_in_new_time(const Settings& settings, const Progress& progress) {
  if (60 * settings.minutes <= progress.elapsed_s || progress.step == 0) return settings.steps;
  const double steps = static_cast<double>(progress.step) * 60 * settings.minutes / progress.elapsed_s;
  return static_cast<int64_t>(std::min(steps + 1, 1e12));
}

}  // namespace

Device prepare_hardware(const Settings& settings) {
  const Device device = choose_device(settings.device);
  if (settings.threads > 0) set_num_threads(static_cast<int>(settings.threads));
  if (settings.deterministic) set_deterministic(true);
  synchronize(device);
  return device;
}

Plan plan_new_run(const RunOptions& options, Device device, RunObserver& observer) {
  std::optional<LoadedModel> source;
  if (!options.init_from.empty()) source.emplace(load_model(options.init_from));

  Encoding encoding =
      parse_encoding(options.overrides.contains("encoding") ? options.overrides.at("encoding") : "auto");
  if (source) encoding = source->tokenizer.encoding_for(encoding);
  const Texts texts = read_texts(options.data, options.val_data, encoding, options.folder, observer);
  const Tokenizer tokenizer = texts.vocabulary(source ? std::optional(source->tokenizer) : std::nullopt);
  const Corpus corpus = texts.encode(tokenizer);

  Workload workload{device, distributed::all_reduce(nominal_flops_per_s(device)),
                    std::max<int64_t>(tokenizer.size(), 1), corpus.train.numel(), corpus.val.numel()};
  if (source) workload.pretrained = source->model.config();
  Settings settings = choose_settings(options.overrides, workload);
  settings.data = absolute(options.data);
  settings.val_data = absolute(options.val_data);
  if (source) check_fits_pretrained(settings, *source);
  texts.check_length(corpus, settings.model.context, tokenizer);
  check_memory(settings, device);

  manual_seed(settings.seed);
  Gpt model(settings.model, device);
  if (source) {
    copy_pretrained(source->model, model);
    const int64_t added = tokenizer.size() - source->tokenizer.size();
    observer.notice(fmt::format("starting from {}, with {} new {}(s)", source->path.string(), added, tokenizer.unit()));
  }
  const Progress start{.text_digest = texts.digest(), .text_tokens = corpus.size()};
  return {{settings, tokenizer, start}, std::move(model), corpus.train, corpus.val};
}

Settings resumed_settings(const RunOptions& options, const CheckpointInfo& stored, RunObserver& observer) {
  Settings settings = stored.settings;
  apply_overrides(options.overrides, settings);
  const std::vector<Change> changed = changes(stored.settings, settings);
  for (const Change& change : changed) {
    if (change.before.fixed == Fixed::never) continue;
    throw Error(fmt::format("--{} {} differs from the run in {}, which has {}; a resumed run cannot change that",
                            change.before.name, change.after, options.folder.string(), change.before.value));
  }
  const int64_t taken = stored.progress.step;
  if (settings.steps <= taken && settings.steps != stored.settings.steps) {
    throw Error(fmt::format("--steps {} must be more than the {} that the run has taken", settings.steps, taken));
  }
  for (const Change& change : changed) {
    observer.notice(fmt::format("--{} changes from {} to {}", change.before.name, change.before.value, change.after));
  }
  if (settings.minutes != stored.settings.minutes) settings.steps = steps_in_new_time(settings, stored.progress);
  if (settings.device == "cuda" && !options.overrides.contains("device") && !cuda_available()) {
    observer.notice("the run was on a GPU, and goes on with the CPU: " + cuda_status().reason);
    settings.device = settings.attention_kernel = "auto";
  }
  if (!options.data.empty()) settings.data = absolute(options.data);
  if (!options.val_data.empty()) settings.val_data = absolute(options.val_data);
  return settings;
}

Plan plan_resumed_run(const RunOptions& options, const CheckpointInfo& info, Device device, RunObserver& observer) {
  const Settings& settings = info.settings;
  for (const auto& [flag, paths] : {std::pair{"--data", settings.data}, std::pair{"--val-data", settings.val_data}}) {
    for (const std::string& path : paths) {
      if (!fs::exists(path)) throw Error(fmt::format("{} does not exist; if the text has moved, give {}", path, flag));
    }
  }
  const Encoding encoding = info.tokenizer.encoding_for(parse_encoding(settings.encoding));
  const Texts texts = read_texts(settings.data, settings.val_data, encoding, options.folder, observer);
  if (texts.digest() != info.progress.text_digest) {
    throw Error(fmt::format(
        "the text in {} has changed since the run began. Put it back or give it with --data, or train on the new text "
        "with --init-from {}",
        texts.name(), shell_word(options.folder.string())));
  }
  const Corpus corpus = texts.encode(info.tokenizer);
  texts.check_length(corpus, settings.model.context, info.tokenizer);
  check_memory(settings, device);
  return {info, read_model(checkpoint_path(options.folder, Which::last), settings.model, device), corpus.train,
          corpus.val};
}

std::string memory_advice(const Settings& s) {
  return fmt::format(
      "To train the same model in less memory, raise --accumulate (now {}){}. Otherwise lower --batch ({}), --context "
      "({}), --width ({}) or --layers ({}).",
      s.accumulate, s.checkpoint_activations ? "" : " or add --checkpoint-activations", s.batch, s.model.context,
      s.model.width, s.model.layers);
}

}  // namespace flashgrad::gpt::detail
