#include "plan.h"

#include <flashgrad/flashgrad.h>
#include <flashgrad/nn/distributed.h>
#include <fmt/format.h>

#include "../model_registry.h"
#include "../presets.h"
#include "../text/bpe_training.h"
#include "../text/phrasing.h"
#include "hardware.h"
#include "ranks.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

struct Change {
  SettingDescription before;
  std::string after;
};

/// Of the settings that both have.
std::vector<Change> changes(Settings before, Settings after) {
  for (ModelConfig* model : {&before.model, &after.model}) {
    model->kv_heads = model->key_heads();
    model->mlp_width = model->hidden_width();
  }
  const std::vector<SettingDescription> now = setting_descriptions(after);
  std::vector<Change> found;
  for (const SettingDescription& old : setting_descriptions(before)) {
    const auto same = std::ranges::find(now, old.name, &SettingDescription::name);
    if (same != now.end() && same->value != old.value) found.push_back({old, same->value});
  }
  return found;
}

/// A system that promises more memory than it has kills the process instead of refusing, so ask before starting.
void check_memory(const Settings& s, Device device) {
  const auto [weights, activations] = least_memory(s, device, distributed::world_size());
  const auto available = static_cast<double>(device_info(device).memory_bytes);
  if (available == 0 || weights + activations <= available) return;
  const double gib = 1 << 30;
  throw OutOfMemory(fmt::format(
      "training needs at least {:.1f} GiB for the model and its optimizer, and {:.1f} GiB for activations, but {} has "
      "{:.1f} GiB\n{}",
      weights / gib, activations / gib, name(device), available / gib, memory_advice(s)));
}

/// A stored "auto" means float32 on a CPU and on an old card, so a new run that takes 16 bits there stores that.
void settle_dtype(Settings& settings, Device device, RunObserver& observer) {
  if (settings.dtype != "auto") return;
  const DeviceInfo info = device_info(device);
  const bool is_able = device == cpu ? info.fast_bfloat16 : !info.fast_bfloat16;
  if (distributed::all_reduce(is_able ? 0.0 : 1.0) > 0) return;
  settings.dtype = name(device == cpu ? bfloat16 : float16);
  observer.notice(fmt::format(
      "this {}, so --dtype auto takes {}; --dtype float32 keeps full precision",
      device == cpu ? "processor has bfloat16 instructions" : "card's tensor cores lack bfloat16", settings.dtype));
}

void check_fits_pretrained(const Settings& settings, const LoadedAnyModel& source) {
  Settings pretrained = settings;
  pretrained.model = source.model->config();
  for (const Change& change : changes(pretrained, settings)) {
    if (change.before.fixed != Fixed::with_the_weights) continue;
    throw Error(fmt::format("--{} {} does not fit {}, which has {}", change.before.name, change.after,
                            source.path.string(), change.before.value));
  }
  if (const int64_t added = settings.model.vocabulary - pretrained.model.vocabulary;
      added > 0 && settings.model.lora > 0) {
    throw Error(
        fmt::format("--lora freezes the embedding, so it cannot learn the {} token(s) that this text adds to {}", added,
                    source.path.string()));
  }
  if (settings.tokenizer != source.settings.tokenizer) {
    throw Error(fmt::format("--tokenizer {} does not fit {}, which has its own tokens", settings.tokenizer,
                            source.path.string()));
  }
  if (settings.model.architecture == Architecture::gpt2 && settings.model.context > pretrained.model.context) {
    throw Error(fmt::format("--context {} does not fit {}, which has learned only {} positions", settings.model.context,
                            source.path.string(), pretrained.model.context));
  }
}

/// The options' overrides, with how the text is read and split, since the other settings are chosen for the result.
Overrides with_text_settings(const RunOptions& options, const Settings* source, RunObserver& observer) {
  Overrides overrides = options.overrides;
  overrides.emplace("encoding", "auto");
  if (overrides.emplace("items", source != nullptr ? source->items : "none").second && overrides["items"] != "none") {
    observer.notice("the text is read with --items " + overrides["items"] +
                    ", as the model's was; --items none reads it whole");
  }
  const bool is_one_text = overrides["items"] == "none" && options.val_data.empty();
  const bool has_preset = overrides.contains("preset") && overrides["preset"] != "auto";
  const bool blocks = options.prefer_blocks && is_one_text && !has_preset;
  overrides.emplace("split", source != nullptr ? source->split : blocks ? "blocks" : "last");
  if (source != nullptr) overrides.emplace("tokenizer", source->tokenizer);
  return overrides;
}

/// Gives the first guess at the steps of a run whose time has been changed.
int64_t steps_in_new_time(const Settings& settings, const Progress& progress) {
  if (60 * settings.minutes <= progress.elapsed_s || progress.step == 0) return settings.steps;
  const double steps = static_cast<double>(progress.step) * 60 * settings.minutes / progress.elapsed_s;
  return static_cast<int64_t>(std::min(steps + 1, 1e12));
}

}  // namespace

std::vector<std::string> absolute_paths(const std::vector<std::string>& paths) {
  std::vector<std::string> result;
  result.reserve(paths.size());
  for (const std::string& path : paths) result.push_back(path.empty() ? path : fs::absolute(path).string());
  return result;
}

Device prepare_hardware(const Settings& settings) {
  const Device device = choose_device(settings.device);
  if (settings.threads > 0) set_num_threads(static_cast<int>(settings.threads));
  if (settings.deterministic) set_deterministic(true);
  synchronize(device);
  return device;
}

Plan plan_new_run(const RunOptions& options, Device device, RunObserver& observer) {
  std::optional<LoadedAnyModel> source;
  if (!options.init_from.empty()) source.emplace(load_any_model(options.init_from, {.keep_bfloat16 = true}));

  const Overrides overrides = with_text_settings(options, source ? &source->settings : nullptr, observer);
  Settings given;
  apply_overrides(overrides, given);
  if (given.model.lora > 0 && !source) throw Error("--lora needs --init-from: the model that it changes");
  Encoding encoding = parse_encoding(given.encoding);
  if (source) encoding = source->tokenizer.encoding_for(encoding);
  const TextOptions reading{.encoding = encoding, .encoding_name = given.encoding, .items = given.items};
  const Texts texts = read_texts(options.data, options.val_data, reading, options.folder, observer);
  check_ranks_agree("text", texts.digest());
  const Tokenizer tokenizer = texts.vocabulary(given, source ? std::optional(source->tokenizer) : std::nullopt);
  Corpus corpus = texts.encode(tokenizer, given, observer);
  if (!source && tokenizer.size() < bpe_size(given.tokenizer)) {
    observer.notice(fmt::format("--tokenizer {} stops at {} tokens, as no further pair occurs twice", given.tokenizer,
                                tokenizer.size()));
  }

  Workload workload{device, distributed::all_reduce(nominal_flops_per_s(device)),
                    std::max<int64_t>(tokenizer.size(), 1), corpus.train.size(), corpus.val.size()};
  workload.item_tokens = corpus.item_length(0.9);
  // Processes must choose alike, so they take their mean.
  workload.memory_bytes =
      static_cast<int64_t>(distributed::all_reduce(static_cast<double>(device_info(device).memory_bytes))) /
      distributed::world_size();
  if (source) workload.pretrained = source->model->config();
  Settings settings = choose_settings(overrides, workload);
  settings.data = absolute_paths(options.data);
  settings.val_data = absolute_paths(options.val_data);
  if (source) settings.init_from = fs::absolute(source->path).string();
  if (source) check_fits_pretrained(settings, *source);
  check_ranks_agree(settings);
  settle_dtype(settings, device, observer);
  texts.check_length(corpus, settings.model.context, tokenizer);
  check_memory(settings, device);

  manual_seed(settings.seed);
  std::unique_ptr<LanguageModel> model =
      source ? make_tuned_model(settings.model, *source->model, device, keeps_bfloat16(settings, device))
             : make_model(settings.model, device);
  try_out(*model);
  if (source) {
    const int64_t added = tokenizer.size() - source->tokenizer.size();
    observer.notice(fmt::format("starting from {}, with {} new {}(s)", source->path.string(), added, tokenizer.unit()));
  }
  const Progress start{.text_digest = texts.digest(),
                       .text_tokens = corpus.size(),
                       .text_files = texts.file_fingerprints(),
                       .longest_item = corpus.item_length(1)};
  return {{settings, tokenizer, start}, std::move(model), std::move(corpus)};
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
  if (settings.dtype == name(bfloat16) && choose_device(settings.device) == cpu && !device_info(cpu).fast_bfloat16) {
    observer.notice(
        "the run is in bfloat16, which this processor cannot multiply fast; --dtype float32 would be quicker");
  }
  if (!options.data.empty()) settings.data = absolute_paths(options.data);
  if (!options.val_data.empty()) settings.val_data = absolute_paths(options.val_data);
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
  const TextOptions reading{.encoding = encoding, .encoding_name = settings.encoding, .items = settings.items};
  const Texts texts = read_texts(settings.data, settings.val_data, reading, options.folder, observer);
  check_ranks_agree("text", texts.digest());
  if (texts.digest() != info.progress.text_digest) {
    throw Error(fmt::format(
        "the text in {} has changed since the run began{}. Put it back or give it with --data, or train on the new "
        "text with --init-from {}",
        texts.name(), texts.differences_from(info.progress.text_files), shell_word(options.folder.string())));
  }
  Corpus corpus = texts.encode(info.tokenizer, settings, observer);
  texts.check_length(corpus, settings.model.context, info.tokenizer);
  check_memory(settings, device);
  CheckpointInfo now = info;
  now.progress.text_files = texts.file_fingerprints();
  return {now,
          read_any_model(checkpoint_path(options.folder, Which::last), settings.model, device,
                         keeps_bfloat16(settings, device)),
          std::move(corpus)};
}

std::string memory_advice(const Settings& s) {
  return fmt::format(
      "To train the same model in less memory, raise --accumulate (now {}){}. Otherwise lower --batch ({}), --context "
      "({}), --width ({}) or --layers ({}).",
      s.accumulate, s.checkpoint_activations ? "" : " or add --checkpoint-activations", s.batch, s.model.context,
      s.model.width, s.model.layers);
}

}  // namespace flashgrad::gpt::detail
