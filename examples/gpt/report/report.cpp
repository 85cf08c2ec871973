#include "report.h"

#include <fmt/format.h>

#include "../config/own_settings.h"
#include "../util/strings.h"
#include "chart.h"
#include "findings.h"
#include "heat_maps.h"
#include "html.h"
#include "results.h"

namespace flashgrad::gpt {

using namespace detail;

namespace {

constexpr size_t max_samples = 9;

std::string headline_figures(const LanguageModel& model, const std::vector<Metric>& metrics) {
  const Results results(metrics);
  const std::pair<std::string, std::string> figures[] = {
      {results.best_val_loss, "best validation loss, at step " + results.best_step},
      {results.train_loss, "training loss"},
      {results.steps, "steps"},
      {results.time, "elapsed"},
      {results.tokens_per_s, "tokens a second"},
      {short_number(static_cast<double>(detail::count_weights(model))), "parameters"}};
  std::string html = "<div class='grid figures'>";
  for (const auto& [value, label] : figures) {
    html += fmt::format("<div class='card'><b>{}</b><span>{}</span></div>", escape(value), escape(label));
  }
  return html + "</div>\n";
}

std::string findings(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  const std::optional<Overfitting> overfitting = find_overfitting(metrics, run);
  const std::string copying = describe_copying(metrics, run.tokenizer);
  return (overfitting ? notice("The model overfits: " + overfitting->message + ".") : "") +
         (copying.empty() ? "" : section("Memorising", copying, ""));
}

std::string curves_section(const Tokenizer& tokenizer, const std::vector<Metric>& metrics) {
  const std::string charts =
      chart("Loss", {step_curve("training", metrics, &Metric::train_loss), validation_curve("validation", metrics)},
            Range::settled) +
      chart("Validation loss over time", {{}, validation_curve("", metrics, Along::seconds)}, Range::settled,
            Along::seconds) +
      chart("Tokens a second", {step_curve("", metrics, &Metric::tokens_per_s)}, Range::from_zero) +
      chart("Learning rate", {step_curve("", metrics, &Metric::lr)}, Range::from_zero);
  return section("Curves", fmt::format("Losses are in nats a {}; lower is better.", tokenizer.unit()),
                 "<div class='grid charts'>" + charts + "</div>");
}

std::string samples_section(const std::vector<Metric>& metrics) {
  std::vector<const Metric*> sampled;
  for (const Metric& metric : metrics) {
    if (!metric.sample.empty()) sampled.push_back(&metric);
  }
  if (sampled.empty()) return "";
  const size_t count = std::min(sampled.size(), max_samples);
  std::string cards;
  for (size_t i = 0; i < count; ++i) {
    const Metric& metric = *sampled[i * (sampled.size() - 1) / std::max<size_t>(count - 1, 1)];
    std::string loss = metric.val_loss ? fmt::format("validation loss {:.4f}", *metric.val_loss) : "";
    if (metric.val_bits_per_byte) loss += fmt::format(" ({:.3f} bits a byte)", *metric.val_bits_per_byte);
    if (metric.sampled_items > 0) loss += ", " + copied_share(metric) + " copies";
    // A browser drops the line end that follows <pre>, so the sample keeps its own.
    cards += fmt::format("<div class='card'><h3>Step {} <small>{}</small></h3><pre dir='auto'>\n{}</pre></div>\n",
                         metric.step, loss, escape(metric.sample));
  }
  const std::string rest = count < sampled.size() ? fmt::format(" metrics.jsonl has all {}.", sampled.size()) : "";
  return section("Samples", "What the model wrote as it learned." + rest,
                 "<div class='grid samples'>" + cards + "</div>");
}

/// Up to the first character that is no token, such as the line end between two names.
std::vector<int64_t> latest_sample(const std::vector<Metric>& metrics, const Tokenizer& tokenizer) {
  const auto latest = std::find_if(metrics.rbegin(), metrics.rend(), [](const Metric& m) { return !m.sample.empty(); });
  if (latest == metrics.rend()) return {};
  const std::string sample = repair_utf8(latest->sample);
  size_t end = sample.size();
  for (const auto& [character, count] : tokenizer.unseen(Text::from_string(sample)))
    end = std::min(end, sample.find(to_utf8({&character, 1})));
  return tokenizer.encode(sample.substr(0, end));
}

std::string settings_section(const Settings& settings) {
  std::vector<Rows> groups;
  for (const SettingDescription& setting : setting_descriptions(settings)) {
    auto group =
        std::find_if(groups.begin(), groups.end(), [&](const Rows& rows) { return rows[0][0] == setting.group; });
    if (group == groups.end()) group = groups.insert(group, Rows{{setting.group, ""}});
    group->push_back({"--" + setting.name, setting.value});
  }
  std::string tables;
  for (const Rows& rows : groups) tables += html_table(rows);
  return section("Settings", "As flags of the train command.", "<div class='grid settings'>" + tables + "</div>");
}

}  // namespace

std::string detail::describe_model(const ModelConfig& m) {
  std::string text =
      fmt::format("{}, layers {}, width {}, context {}", m.architecture_name(), m.layers, m.width, m.context);
  if (m.architecture != Architecture::registered) {
    text += fmt::format(", heads {}", m.heads);
    if (m.key_heads() != m.heads) text += fmt::format(", kv-heads {}", m.kv_heads);
    text += fmt::format(", {} attention", m.attention);
    if (m.lora > 0) text += fmt::format(", frozen but for LoRA of rank {}", m.lora);
  }
  for (const SettingDescription& own : describe_own_settings(m)) text += fmt::format(", {} {}", own.name, own.value);
  return text;
}

void write_report(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                  const std::vector<Metric>& all_metrics) {
  const std::vector<Metric> metrics = comparable(all_metrics);
  const std::string subtitle =
      fmt::format("Architecture {}, vocabulary {}. Device: {}.", describe_model(model.config()),
                  model.config().vocabulary, device_info(model.device()).name);
  write_html(
      folder / "report.html", weakly_canonical(absolute(folder / "report.html")).parent_path().filename(), subtitle,
      headline_figures(model, metrics) + findings(metrics, run) + curves_section(run.tokenizer, metrics) +
          samples_section(metrics) + attention_section(model, run.tokenizer, latest_sample(metrics, run.tokenizer)) +
          settings_section(run.settings));
}

}  // namespace flashgrad::gpt
