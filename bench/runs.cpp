// Steps as a run of `train` takes them, on a random text: with one setting changed at a time, or with LoRA.
#include <flashgrad/gpt/command_line.h>
#include <flashgrad/gpt/run.h>
#include <fmt/ranges.h>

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

/// How a text is written for one choice of --items.
struct Layout {
  std::string_view items;   ///< the flag's value
  std::string_view record;  ///< the format of two random strings

  std::string name() const { return std::string(items.substr(0, items.find(':'))); }
};

/// A pair is cut short, since it has to fit the context of every preset.
constexpr auto layouts = std::to_array<Layout>({
    {"none", "{}{}\n"},
    {"lines", "{}{}\n"},
    {"paragraphs", "{}\n{}\n\n"},
    {"files", "{}{}\n"},
    {"separator:---", "{}\n{}\n---\n"},
    {"exactly:---", "{}\n{}---"},
    {"jsonl:text", "{{\"text\": \"{}\\n{}\"}}\n"},
    {"pairs:input,answer", "{{\"input\": \"{:.24}\", \"answer\": \"{:.24}\"}}\n"},
    {"chat", R"({{"messages": [{{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "{}"}}]}})"
             "\n"},
});

const Layout& layout_named(const std::string& name) {
  std::vector<std::string> names;
  for (const Layout& layout : layouts) {
    if (layout.name() == name) return layout;
    names.push_back(layout.name());
  }
  throw Error(fmt::format("items is one of {}, not {}", fmt::join(names, ", "), name));
}

/// Writes 40 files of 100 records, and returns their paths. With the line end, a plain text has 65 distinct characters,
/// as Tiny Shakespeare does.
std::vector<std::string> write_random_text(const fs::path& folder, const Layout& layout) {
  constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::mt19937 random;
  const auto random_string = [&] {
    std::string text(8 + random() % 64, ' ');
    for (char& character : text) character = alphabet[random() % alphabet.size()];
    return text;
  };
  std::vector<std::string> paths;
  for (int number = 0; number < 40; ++number) {
    std::ofstream file(paths.emplace_back(folder / fmt::format("{}.txt", number)));
    for (int record = 0; record < 100; ++record) {
      const std::string first = random_string(), second = random_string();
      file << fmt::format(fmt::runtime(layout.record), first, second);
    }
  }
  return paths;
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
      steps_ms.push_back(metric.step_ms);
    }
    peak_bytes = memory_stats(outline.device).peak_bytes;
  }

  Row appended_to(Row row) const {
    row.insert(row.end(), {{"device", gpt::describe_device(outline.device)},
                           {"dtype", name(outline.dtype)},
                           {"step_ms", median(steps_ms)},
                           {"first_steps_s", first_steps_s},
                           {"peak_mib", peak_bytes >> 20}});
    return row;
  }

  gpt::RunOutline outline;
  std::vector<double> steps_ms;
  double first_steps_s = 0;
  int64_t peak_bytes = 0;
};

Timing time_run(gpt::RunOptions run, const Options& options) {
  const TemporaryFolder folder;
  run.folder = folder.path / "run";
  // A GPU is waited for every ten steps, so it needs more of them for a median.
  const int usual_steps = options.device == cuda ? 50 : 5;
  run.stop_after = first_steps + (options.steps > 0 ? options.steps : usual_steps);
  const std::string never = std::to_string(run.stop_after + 1000);
  run.overrides.insert({{"device", name(options.device)}, {"steps", never}, {"eval-every", never}});
  run.overrides.insert(options.settings.begin(), options.settings.end());
  std::string& items = run.overrides.try_emplace("items", "none").first->second;
  const Layout& layout = layout_named(items);
  items = layout.items;
  run.data = write_random_text(folder.path, layout);
  Timing timing;
  gpt::train(run, timing);
  empty_cache(options.device);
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

/// Causal attention and `items=none` are the plain step again, and so show how much the times vary.
std::vector<std::string> each_attention_and_items() {
  std::vector<std::string> settings;
  for (const gpt::AttentionKind& kind : gpt::attention_kinds()) {
    const std::string number = kind.name == "window" ? ":64" : kind.name == "hybrid" ? ":2" : "";
    settings.push_back("attention=" + kind.name + number);
  }
  // Chats need a pretrained model, so `lora` times them.
  for (const Layout& layout : layouts) {
    if (layout.name() != "chat") settings.push_back("items=" + layout.name());
  }
  return settings;
}

}  // namespace

void run_settings(const Options& options) {
  std::vector<std::string> settings = options.cases.empty() ? each_attention_and_items() : options.cases;
  settings.insert(settings.begin(), "");
  double plain_ms = 0;
  for (const std::string& setting : settings) {
    gpt::Overrides overrides = parse_settings(setting);
    if (!options.settings.contains("preset")) overrides.emplace("preset", options.device == cuda ? "baby" : "tiny");
    const Timing timing = time_run({.overrides = overrides}, options);
    const double ms = median(timing.steps_ms);
    if (setting.empty()) plain_ms = ms;
    const Row row = {{"setting", setting.empty() ? "plain" : setting},
                     {"times_plain", ms / plain_ms},
                     {"preset", timing.outline.settings.preset}};
    print(timing.appended_to(row), options.json);
  }
}

void run_lora(const Options& options) {
  for (const std::string& folder : options.cases) {
    const Timing timing = time_run({.overrides = {{"lora", "8"}, {"dropout", "0"}}, .init_from = folder}, options);
    const gpt::Settings& settings = timing.outline.settings;
    const Shape tokens = {settings.batch, settings.model.context};
    print(timing.appended_to({{"model", folder}, {"items", settings.items}, {"tokens", sizes_of(tokens)}}),
          options.json);
  }
}

}  // namespace flashgrad::bench
