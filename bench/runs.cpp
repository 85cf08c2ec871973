// Steps as a run of `train` takes them, on a random text: with one setting changed at a time, or with LoRA.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/config/settings.h>
#include <flashgrad/gpt/run.h>

#include <fstream>
#include <random>
#include <sstream>

#include "bench.h"

namespace flashgrad::bench {
namespace {

namespace fs = std::filesystem;

/// These compile, tune and record.
constexpr int first_steps = 2;

struct TemporaryFolder {
  TemporaryFolder() { fs::create_directory(path); }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  fs::path path = fs::temp_directory_path() / ("flashgrad-bench-" + std::to_string(std::random_device()()));
};

/// 4,000 lines of 16 to 143 characters, from 65 with the line end, as in Tiny Shakespeare.
void write_random_text(const fs::path& path) {
  std::mt19937 random;
  std::ofstream file(path);
  for (int line = 0; line < 4000; ++line) {
    for (auto left = 16 + random() % 128; left > 0; --left) file.put(static_cast<char>('0' + random() % 64));
    file.put('\n');
  }
}

struct Timing : gpt::RunObserver {
  void started(const gpt::RunOutline& run) override {
    outline = run;
    reset_peak_memory(run.device);
  }
  void stepped(const gpt::Metric& metric, int64_t /*steps*/) override {
    if (metric.step <= first_steps) {
      first_steps_s += metric.step_ms / 1e3;
    } else {
      steps_ms.insert(std::ranges::upper_bound(steps_ms, metric.step_ms), metric.step_ms);
    }
    peak_bytes = memory_stats(outline.device).peak_bytes;
  }

  double median_step_ms() const { return steps_ms.at(steps_ms.size() / 2); }
  Row& describe(Row& row) const {
    return row.text("device", gpt::describe_device(outline.device))
        .text("dtype", name(outline.dtype))
        .number("step_ms", median_step_ms(), 3)
        .number("first_steps_s", first_steps_s, 1)
        .number("peak_mib", static_cast<double>(peak_bytes >> 20));
  }

  gpt::RunOutline outline;
  std::vector<double> steps_ms;  ///< in ascending order
  double first_steps_s = 0;
  int64_t peak_bytes = 0;
};

Timing time_run(gpt::RunOptions options, const Arguments& arguments) {
  const TemporaryFolder folder;
  options.folder = folder.path / "run";
  options.data = {folder.path / "text.txt"};
  write_random_text(options.data[0]);
  // A GPU is waited for every ten steps, so it needs more of them for a median.
  const int usual_steps = arguments.device == cuda ? 50 : 5;
  options.stop_after = first_steps + (arguments.flags.at("steps").empty() ? usual_steps : arguments.count("steps"));
  const std::string never = std::to_string(options.stop_after + 1000);
  options.overrides.insert({{"device", name(arguments.device)}, {"steps", never}, {"eval-every", never}});
  if (!arguments.flags.at("batch").empty()) options.overrides.emplace("batch", arguments.flags.at("batch"));
  Timing timing;
  gpt::train(options, timing);
  empty_cache(arguments.device);
  return timing;
}

/// From a text such as "attention=delta,items=lines".
gpt::Overrides parse_settings(const std::string& text) {
  gpt::Overrides overrides;
  std::istringstream in(text);
  for (std::string setting; std::getline(in, setting, ',');) {
    const size_t sign = setting.find('=');
    if (sign == std::string::npos) throw Error("a setting is NAME=VALUE, as in attention=alibi, not " + setting);
    overrides[setting.substr(0, sign)] = setting.substr(sign + 1);
  }
  return overrides;
}

/// Causal attention is the plain step again, and so shows how much the times vary.
std::vector<std::string> each_attention_and_items() {
  std::vector<std::string> settings;
  for (const gpt::AttentionKind& kind : gpt::attention_kinds()) {
    const std::string number = kind.name == "window" ? ":64" : kind.name == "hybrid" ? ":2" : "";
    settings.push_back("attention=" + kind.name + number);
  }
  settings.emplace_back("items=lines");
  return settings;
}

void run_settings(const Arguments& arguments) {
  std::string preset = arguments.flags.at("preset");
  if (preset.empty()) preset = arguments.device == cuda ? "baby" : "tiny";
  std::vector<std::string> settings = arguments.cases.empty() ? each_attention_and_items() : arguments.cases;
  settings.insert(settings.begin(), "");
  double plain_ms = 0;
  for (const std::string& setting : settings) {
    gpt::Overrides overrides = parse_settings(setting);
    overrides.emplace("preset", preset);
    const Timing timing = time_run({.overrides = overrides}, arguments);
    if (setting.empty()) plain_ms = timing.median_step_ms();
    Row row;
    row.text("setting", setting.empty() ? "plain" : setting)
        .number("times_plain", timing.median_step_ms() / plain_ms, 3)
        .text("preset", overrides.at("preset"));
    timing.describe(row).print(arguments);
  }
}

void run_lora(const Arguments& arguments) {
  if (arguments.cases.empty()) throw Error("lora needs a model's folder");
  const gpt::Overrides overrides = {{"lora", "8"}, {"context", arguments.flags.at("context")}, {"dropout", "0"}};
  for (const std::string& folder : arguments.cases) {
    const Timing timing = time_run({.overrides = overrides, .init_from = folder}, arguments);
    const gpt::Settings& settings = timing.outline.settings;
    Row row;
    row.text("model", folder).shape("tokens", {settings.batch, settings.model.context});
    timing.describe(row).print(arguments);
  }
}

const Flag steps_flag = {"steps", "Timed steps, of which the median counts [default: 50 on a GPU, else 5]", ""};
const Flag batch_flag = {"batch", "In place of what a run takes", ""};

const bool settings_registered = register_benchmark({
    .name = "settings",
    .help = "A run's step with some settings of `train`, against the preset's plain step",
    .cases_help = "NAME=VALUE, or several joined by commas [default: each attention, and items=lines]",
    .flags = {{"preset", "[default: baby on a GPU, else tiny]", ""}, steps_flag, batch_flag},
    .run = run_settings,
});

const bool lora_registered = register_benchmark({
    .name = "lora",
    .help = "A run's step with LoRA of rank 8",
    .cases_help = "Models' folders",
    .flags = {{"context", "Tokens in each window", "512"}, steps_flag, batch_flag},
    .run = run_lora,
});

}  // namespace
}  // namespace flashgrad::bench
