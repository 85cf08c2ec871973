#include "plan.h"

#include <flashgrad/flashgrad.h>
#include <flashgrad/nn/distributed.h>
#include <fmt/ranges.h>

#include <random>
#include <set>

#include "../config/presets.h"
#include "../config/settings.h"
#include "../data/items.h"
#include "../data/token_encoder.h"
#include "../model/model_registry.h"
#include "../util/strings.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

struct Change {
  Setting before;
  std::string after;
};

/// The differences, among the settings that both have.
std::vector<Change> changes(Settings before, Settings after) {
  for (ModelConfig* model : {&before.model, &after.model}) {
    model->kv_heads = model->key_heads();
    model->mlp_width = model->hidden_width();
  }
  const std::vector<Setting> now = list_settings(after);
  std::vector<Change> found;
  for (const Setting& old : list_settings(before)) {
    const auto same = std::ranges::find(now, old.name, &Setting::name);
    if (same != now.end() && same->value != old.value) found.push_back({old, same->value});
  }
  return found;
}

/// With overcommit, the system kills the process instead of failing an allocation, so check before starting.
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

/// Resolves --dtype auto, and stores the result with the kind of device. A run from before format 3 may have stored
/// "auto" itself, which meant bfloat16 on a GPU that has it, and otherwise float32.
void settle_dtype(CheckpointInfo& run, Device device, RunObserver& observer, bool was_stored = false) {
  // All ranks must have "auto", or only some would join the all-reduce below.
  check_ranks_agree("--dtype", run.settings.dtype);
  if (run.settings.dtype != "auto") return;
  DType fastest = choose_dtype("auto", device);
  if (was_stored && (device == cpu || fastest != bfloat16)) fastest = float32;
  const auto are_all = [&](DType dtype) { return distributed::all_reduce(fastest == dtype ? 0.0 : 1.0) == 0; };
  const DType dtype = are_all(bfloat16) ? bfloat16 : are_all(float16) ? float16 : float32;
  run.settings.dtype = name(dtype);
  run.progress.dtype_chosen_for = name(device);
  if (dtype == float32 || (device == cuda && dtype == bfloat16)) return;
  observer.notice(fmt::format("on this {}, --dtype auto takes {}; float32 is more exact", device == cpu ? "CPU" : "GPU",
                              name(dtype)));
}

void check_fits_pretrained(const Settings& settings, const LoadedAnyModel& source) {
  Settings pretrained = settings;
  pretrained.model = source.model->config();
  for (const Change& change : changes(pretrained, settings)) {
    // A model with replaced parts may start from its base's weights, or from another model on that base.
    const bool has_same_base = settings.model.is_gpt() && pretrained.model.is_gpt() &&
                               settings.model.architecture == pretrained.model.architecture;
    if (change.before.fixed != Fixed::with_the_weights || (change.before.name == "architecture" && has_same_base))
      continue;
    fail("--{} {} does not fit {}, which has {}", change.before.name, change.after, source.path.string(),
         change.before.value);
  }
  if (const int64_t added = settings.model.vocabulary - pretrained.model.vocabulary;
      added > 0 && settings.model.lora > 0)
    fail("--lora freezes the embedding, so it cannot learn the {} token(s) that this text adds to {}", added,
         source.path.string());
  if (settings.tokenizer != source.settings.tokenizer)
    fail("--tokenizer {} does not fit {}, which has its own tokens", settings.tokenizer, source.path.string());
  if (settings.model.is_gpt() && !settings.model.has_rope() && settings.model.context > pretrained.model.context)
    fail("--context {} does not fit {}, which has learned only {} positions", settings.model.context,
         source.path.string(), pretrained.model.context);
}

/// Unless flags say otherwise, the text is read as the source's was.
void read_as_source(Settings& settings, const Overrides& given, const SourceModel& source, RunObserver& observer) {
  if (!given.contains("tokenizer")) settings.tokenizer = source.settings.tokenizer;
  if (given.contains("items") || source.settings.items == "none") return;
  settings.items = source.settings.items;
  observer.notice("the text is read with --items " + settings.items +
                  ", as the model's was; --items none reads it as one text");
}

/// The source's settings, if it is a flashgrad run on one continuous text. Otherwise null.
const Settings* text_run_of(const SourceModel* source) {
  const bool is_text_run = source != nullptr && source->progress.text_tokens > 0 && source->settings.items == "none";
  return is_text_run ? &source->settings : nullptr;
}

/// Whether the validation split is certain to hold none of the source's training text.
bool avoids_trained_text(const SourceModel& source, const Texts& texts, const Settings& given) {
  const Settings& before = source.settings;
  if (!before.val_data.empty() || before.split != given.split) return false;
  return given.split == "content" ? before.split_block == given.split_block
                                  : texts.digest() == source.progress.text_digest;
}

/// Chooses the split, and stores --split and --split-block in `given`. The default is "last" with a preset, and
/// "content" without. Fine-tuning keeps the source's rule and block length, so as not to validate on what the source
/// trained on. It warns if 5% or more of the validation text is also training text.
Split settle_split(const Texts& texts, const Overrides& overrides, const SourceModel* source, Settings& given,
                   RunObserver& observer) {
  constexpr double notable_share = 0.05;
  const Settings* before = text_run_of(source);
  const bool inherits = before != nullptr && before->val_data.empty();
  if (!overrides.contains("split"))
    given.split = inherits ? before->split : given.preset != "auto" ? "last" : "content";
  if (inherits && !overrides.contains("split-block")) given.split_block = before->split_block;
  const KnownItems earlier = source != nullptr ? source->items : KnownItems();
  Split split;
  const auto split_by = [&](const std::string& rule) {
    split = choose_split(texts, rule, given.split_block, earlier);
    given.split = split.rule;
    given.split_block = split.block_length;
  };
  split_by(given.split);
  if (texts.main.item_count() > 0) return split;

  const auto repeats = [&] { return given.split == "content" && !texts.val ? 0 : repeated_share(texts, split); };
  double repeated = repeats();
  const bool is_free = inherits && !texts.val && !overrides.contains("split") && given.preset == "auto";
  // On a new text, the source's rule may protect nothing: "blocks" fall elsewhere, and the "last" tenth may be a copy
  // of training text. Switch to "content" then.
  if (is_free && !avoids_trained_text(*source, texts, given) &&
      (given.split == "blocks" || repeated >= notable_share)) {
    split_by("content");
    repeated = repeats();
  }

  if (repeated >= notable_share) {
    observer.notice(
        fmt::format("{:.0f}% of the validation text is also training text, so its loss is too low", 100 * repeated));
  }
  if (before != nullptr && !texts.val && !avoids_trained_text(*source, texts, given)) {
    observer.notice(fmt::format(
        "this text cannot be split as that of {} was. If that model has trained on some of it, the validation loss is "
        "too low; --val-data names a text that it has not seen",
        source->path.string()));
  }
  return split;
}

Workload workload_of(const Corpus& corpus, const Tokenizer& tokenizer, const SourceModel* source,
                     const Settings& settings, Device device) {
  Workload workload{device, distributed::all_reduce(nominal_flops_per_s(device)),
                    std::max<int64_t>(tokenizer.size(), 1), corpus.train.size(), corpus.val.size()};
  workload.item_tokens = corpus.item_length(0.9);
  workload.whole_item_tokens = corpus.whole_item_length();
  workload.has_answers = corpus.train.has_answers();
  workload.processes = distributed::world_size();
  // All ranks must choose the same settings, so they use their mean memory.
  workload.memory_bytes =
      static_cast<int64_t>(distributed::all_reduce(static_cast<double>(device_info(device).memory_bytes))) /
      workload.processes;
  if (source == nullptr) return workload;
  workload.pretrained = source->model->config();
  // The source's LoRA factors are merged, so the model is frozen again only if --lora is given.
  workload.pretrained->lora = 0;
  if (settings.preset != "auto") workload.pretrained->context = source->settings.model.context;
  return workload;
}

void tell_of_source(const SourceModel& source, const Plan& plan, RunObserver& observer) {
  const Tokenizer& tokenizer = plan.info.tokenizer;
  observer.notice(fmt::format("starting from {}, with {} new {}(s)", source.path.string(),
                              tokenizer.size() - source.tokenizer.size(), tokenizer.unit()));
  if (source.tokenizer.is_for_items() && !source.items.all.defined()) {
    observer.notice(
        fmt::format("it has no {} beside it, so items that it trained on may be used for validation, and sample --new "
                    "may repeat them",
                    private_file_name));
  }
  if (plan.info.settings.model.registered_name != source.settings.model.registered_name) {
    const StateDict given = source.model->weights();
    std::set<std::string> fresh;
    for (const auto& [name, weight] : plan.model->weights()) {
      const bool is_given = given.contains(name) && (given.at(name).shape() == weight.shape() || !is_in_a_part(name));
      const std::string in_any_block = name.starts_with("blocks.") ? "blocks.N" + name.substr(name.find('.', 7)) : name;
      if (!is_given && name.find(".lora_") == std::string::npos) fresh.insert(in_any_block);
    }
    if (!fresh.empty())
      observer.notice(fmt::format("it lacks these tensors, which are newly initialised: {}", fmt::join(fresh, ", ")));
  }
  const int64_t context = plan.info.settings.model.context;
  if (plan.corpus.train.stay_whole() && plan.info.progress.longest_item > context) {
    observer.notice(fmt::format("the longest item has {} tokens, so --context {} splits it",
                                plan.info.progress.longest_item, context));
  }
}

Notify notices_to(RunObserver& observer) {
  return [&observer](const std::string& message) { observer.notice(message); };
}

/// A first estimate of the steps of a run whose --minutes has changed.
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

Plan plan_new_run(const RunOptions& options, Settings given, Inputs& inputs, Device device, RunObserver& observer) {
  const Overrides& overrides = options.overrides;
  CheckpointInfo info{.settings = std::move(given)};
  Settings& settings = info.settings;
  settings.data = options.data;
  settings.val_data = options.val_data;
  const std::shared_ptr<const SourceModel> source = inputs.source(options.init_from);
  if (settings.model.lora > 0 && !source) throw Error("--lora needs --init-from: the model that it changes");
  if (source) read_as_source(settings, overrides, *source, observer);

  // The text comes first, since the other settings are chosen to suit it.
  const std::string encoding = source ? source->tokenizer.encoding_for(settings.encoding) : settings.encoding;
  const std::shared_ptr<const Texts> texts = inputs.texts(settings, encoding, options.folder, observer);
  check_ranks_agree("text", texts->digest());
  const Split split = settle_split(*texts, overrides, source.get(), settings, observer);
  const int64_t bpe_tokens = bpe_size(settings.tokenizer);
  const Tokenizer& tokenizer = info.tokenizer =
      choose_tokenizer(*texts, split, bpe_tokens, source ? &source->tokenizer : nullptr);
  Corpus corpus =
      encode_corpus(*texts, split, tokenizer, bpe_tokens, source ? source->items : KnownItems(), notices_to(observer));
  if (!source && tokenizer.size() < bpe_tokens) {
    observer.notice(fmt::format("--tokenizer {} stops at {} tokens, since no other pair of tokens occurs twice",
                                settings.tokenizer, tokenizer.size()));
  }

  settle_dtype(info, device, observer);
  fill_in_settings(settings, overrides, workload_of(corpus, tokenizer, source.get(), settings, device));
  settings.data = absolute_paths(options.data);
  settings.val_data = absolute_paths(options.val_data);
  if (source) settings.init_from = fs::absolute(source->path).string();
  if (source) check_fits_pretrained(settings, *source);
  check_ranks_agree(settings);
  check_length(*texts, corpus, settings.model.context, tokenizer);
  check_memory(settings, device);
  check_custom_code(settings.model, device);

  manual_seed(settings.seed);
  std::unique_ptr<LanguageModel> model =
      source ? make_tuned_model(settings.model, *source->model, device,
                                {.keep_bfloat16 = keeps_bfloat16(settings, device), .spare_source = inputs.is_shared()})
             : make_model(settings.model, device);
  std::random_device random;
  info.progress = {.text_digest = texts->digest(),
                   .text_tokens = corpus.size(),
                   .text_files = file_fingerprints(*texts),
                   .longest_item = corpus.item_length(1),
                   .val_tokens = corpus.val.size(),
                   .source_digest = source ? source->digest : "",
                   .source_context = source && !overrides.contains("context") ? source->model->config().context : 0,
                   .run_id = fmt::format("{:08x}{:08x}", random(), random()),
                   .dtype_chosen_for = info.progress.dtype_chosen_for};
  Plan plan{std::move(info), std::move(model), std::move(corpus)};
  if (source) tell_of_source(*source, plan, observer);
  return plan;
}

CheckpointInfo with_resumed_settings(const RunOptions& options, CheckpointInfo run, RunObserver& observer) {
  const Settings before = run.settings;
  Settings& settings = run.settings;
  apply_overrides(options.overrides, settings);
  // Accept the --items that an older run was started with, though it is now stored as `exactly:`.
  if (with_exact_separator(settings.items) == before.items) settings.items = before.items;
  const bool has_lost_gpu = settings.device == "cuda" && !options.overrides.contains("device") && !cuda_available();
  const Device device = has_lost_gpu ? cpu : choose_device(settings.device);

  // A dtype that "auto" chose is chosen again only if the kind of device has changed.
  std::string& chosen_for = run.progress.dtype_chosen_for;
  if (options.overrides.contains("dtype") && settings.dtype != "auto") chosen_for.clear();
  const bool is_same_kind = distributed::all_reduce(chosen_for == name(device) ? 1.0 : 0.0) > 0;
  if (!chosen_for.empty()) settings.dtype = is_same_kind ? before.dtype : "auto";
  const bool keeps_auto = before.dtype == "auto" && settings.dtype == "auto";
  settle_dtype(run, device, observer, keeps_auto);

  std::vector<Change> changed = changes(before, settings);
  std::erase_if(changed, [&](const Change& change) { return keeps_auto && change.before.name == "dtype"; });
  for (const Change& change : changed) {
    if (change.before.fixed == Fixed::never) continue;
    fail("--{} {} differs from the run in {}, which has {}; a resumed run cannot change that", change.before.name,
         change.after, options.folder.string(), change.before.value);
  }
  const int64_t taken = run.progress.step;
  if (settings.steps <= taken && settings.steps != before.steps)
    fail("--steps {} must be more than the {} that the run has taken", settings.steps, taken);
  for (const Change& change : changed) {
    observer.notice(fmt::format("--{} changes from {} to {}", change.before.name, change.before.value, change.after));
    run.progress.changes.push_back({taken, change.before.name, change.before.value, change.after});
  }
  if (settings.minutes != before.minutes) settings.steps = steps_in_new_time(settings, run.progress);
  if (has_lost_gpu) {
    observer.notice("the run was on a GPU, and goes on with the CPU: " + cuda_status().reason);
    settings.device = settings.attention_kernel = "auto";
  }
  if (settings.dtype == name(bfloat16) && device == cpu && !device_info(cpu).fast_bfloat16) {
    observer.notice(
        "the run is in bfloat16, which this processor cannot multiply fast; --dtype float32 would be quicker");
  }
  if (!options.data.empty()) settings.data = absolute_paths(options.data);
  if (!options.val_data.empty()) settings.val_data = absolute_paths(options.val_data);
  return run;
}

Plan plan_resumed_run(const RunOptions& options, CheckpointInfo info, Inputs& inputs, Device device,
                      RunObserver& observer) {
  const std::shared_ptr<const Texts> texts = read_same_texts(options.folder, info, inputs, observer);
  const fs::path last = checkpoint_path(options.folder, Which::last);
  const Settings& settings = info.settings;
  const KnownItems earlier = read_known_items(last);
  const Split split = choose_split(*texts, settings.split, settings.split_block, earlier);
  Corpus corpus =
      encode_corpus(*texts, split, info.tokenizer, bpe_size(settings.tokenizer), earlier, notices_to(observer));
  if (info.progress.text_digest.empty()) {
    if (corpus.size() != info.progress.text_tokens) throw changed_text(*texts, "", options.folder);
    if (info.progress.val_tokens > 0 && corpus.val.size() != info.progress.val_tokens)
      fail("without its {}, {} cannot split this text as it did; start a new run from it with --init-from",
           private_file_name, options.folder.string());
    observer.notice(
        fmt::format("without {}, only the text's length can be checked against the original", private_file_name));
  }
  check_length(*texts, corpus, settings.model.context, info.tokenizer);
  check_memory(settings, device);
  info.progress.text_digest = texts->digest();
  info.progress.text_files = file_fingerprints(*texts);
  std::unique_ptr<LanguageModel> model = read_any_model(last, settings.model, device, keeps_bfloat16(settings, device));
  return {std::move(info), std::move(model), std::move(corpus)};
}

std::string memory_advice(const Settings& s) {
  return fmt::format(
      "To train the same model in less memory, raise --accumulate (now {}){}. Otherwise lower --batch ({}), --context "
      "({}), --width ({}) or --layers ({}).",
      s.accumulate, s.checkpoint_activations ? "" : " or add --checkpoint-activations", s.batch, s.model.context,
      s.model.width, s.model.layers);
}

}  // namespace flashgrad::gpt::detail
