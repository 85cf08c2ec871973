#include "report.h"

#include <flashgrad/ops/creation.h>

#include <cmath>

#include "../config/settings.h"
#include "../data/dialogues.h"
#include "../data/token_encoder.h"
#include "../train/findings.h"
#include "../util/strings.h"
#include "html.h"
#include "runs.h"

namespace flashgrad::gpt {

using namespace detail;

namespace {

constexpr size_t max_samples = 9;
constexpr int64_t max_tokens = 32;
constexpr size_t max_label_characters = 12;
constexpr uint32_t shades = 64;
// The enlarged map's side and the margin for its labels, in pixels, as the style sheet has them.
constexpr double map_size = 400;
constexpr double label_margin = 100;

std::string base64(const std::string& bytes) {
  constexpr const char* digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - at);
    uint32_t bits = 0;
    for (size_t i = 0; i < count; ++i) bits |= uint32_t{static_cast<unsigned char>(bytes[at + i])} << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= count ? digits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

/// From white to a deep blue, as 0xRRGGBB.
uint32_t shade_colour(uint32_t shade) {
  const auto channel = [&](uint32_t darkest) { return 255 - (255 - darkest) * shade / (shades - 1); };
  return channel(8) << 16 | channel(52) << 8 | channel(140);
}

/// A BMP file with one pixel for each weight. It is far smaller than a map drawn in SVG.
std::string bitmap(std::span<const float> weights, uint32_t size) {
  const uint32_t row_bytes = (size + 3) / 4 * 4;
  const uint32_t start = 54 + 4 * shades;
  std::string file = "BM";
  const auto put = [&](std::initializer_list<uint32_t> words) {
    for (const uint32_t word : words) {
      for (int byte = 0; byte < 4; ++byte) file += static_cast<char>(word >> (8 * byte));
    }
  };
  put({start + row_bytes * size, 0, start});
  // The header's length, the width and height, one plane of 8 bits, no compression or resolution, the palette's length.
  put({40, size, size, 1 | 8 << 16, 0, 0, 0, 0, shades, 0});
  for (uint32_t shade = 0; shade < shades; ++shade) put({shade_colour(shade)});
  for (size_t row = size; row-- > 0;) {
    for (const float weight : weights.subspan(row * size, size)) {
      // The square root keeps weights that are spread over many tokens visible.
      file += static_cast<char>(weight > 0 ? std::lround(std::sqrt(std::min(weight, 1.0F)) * (shades - 1)) : 0);
    }
    file.append(row_bytes - size, '\0');
  }
  return file;
}

std::string token_label(const std::string& token) {
  if (token.empty()) return "∎";  // an item's start or end
  std::u32string label = from_utf8(token).substr(0, max_label_characters);
  for (char32_t& c : label) c = c == ' ' ? U'·' : c == '\n' ? U'↵' : c == '\t' ? U'→' : c;
  return escape(to_utf8(label));
}

std::string token_labels(const Tokenizer& tokenizer, const std::vector<int64_t>& prompt) {
  const bool upright = tokenizer.kind() != Tokenizer::Kind::bpe;
  std::string svg;
  for (size_t i = 0; i < prompt.size(); ++i) {
    const std::string label = token_label(tokenizer.token(prompt[i]));
    const double middle = (static_cast<double>(i) + 0.5) * map_size / static_cast<double>(prompt.size());
    svg += fmt::format("<text x='-6' y='{:.1f}' dy='4' text-anchor='end'>{}</text>", middle, label);
    svg += fmt::format("<text transform='translate({:.1f} -6){}>{}</text>", middle,
                       upright ? "' text-anchor='middle'" : " rotate(-90)' dy='4'", label);
  }
  return fmt::format("<svg class='tokens' viewBox='{0} {0} {1} {1}'>{2}</svg>\n", -label_margin,
                     label_margin + map_size, svg);
}

/// Every head's attention weights for the start of `prompt`, and one of them enlarged.
std::string attention_section(const LanguageModel& model, const Tokenizer& tokenizer, std::vector<int64_t> prompt) {
  if (prompt.empty()) return "";
  const ModelConfig& config = model.config();
  prompt.resize(std::min<int64_t>({std::ssize(prompt), max_tokens, config.context}));
  const size_t size = prompt.size();
  const Tensors layers = model.attention_weights(tensor(prompt, {1, -1}, {.device = model.device()}));

  // Each map is a radio button, so that choosing one needs no script.
  std::string maps;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (!layers[layer].defined()) continue;
    const int64_t heads = layers[layer].dim() == 4 ? layers[layer].size(1) : 0;
    if (layers[layer].shape() != Shape{1, heads, std::ssize(prompt), std::ssize(prompt)})
      throw Error("attention weights must be [batch, heads, time, time], not " + to_string(layers[layer].shape()));
    const std::vector<float> weights = layers[layer].to_vector<float>();
    const bool first_layer = maps.empty();
    maps += fmt::format("<small>Layer {}</small><div class='heads' style='--least:{}px'>\n", layer + 1,
                        heads <= 4   ? 100
                        : heads <= 6 ? 76
                                     : 38);
    for (int64_t head = 0; head < heads; ++head) {
      const std::string image = bitmap(std::span(weights).subspan(head * size * size, size * size), size);
      maps += fmt::format(
          "<label style='--map:url(data:image/bmp;base64,{0})'><input type='radio' name='head' "
          "aria-label='{1}'{2}><i title='{1}'></i><span class='enlarged'><b>{1}</b><i></i></span>"
          "</label>\n",
          base64(image), fmt::format("Layer {}, head {}", layer + 1, head + 1),
          first_layer && head == 0 ? " checked" : "");
    }
    maps += "</div>";
  }
  if (maps.empty()) return "";
  return section(
      "Attention",
      "Each row shows which earlier tokens its own token attends to: the darker, the more (white is 0, the "
      "deepest blue is 1). Choose a head to enlarge it.",
      "<div class='scroll'><div class='card maps'>" + maps + token_labels(tokenizer, prompt) + "</div></div>");
}

std::string headline_figures(const LanguageModel& model, const std::vector<Metric>& metrics) {
  const Results results(metrics);
  const std::pair<std::string, std::string> figures[] = {
      {results.best_val_loss, "best validation loss, at step " + results.best_step},
      {results.train_loss, "training loss"},
      {results.steps, "steps"},
      {results.time, "elapsed"},
      {results.tokens_per_s, "tokens per second"},
      {short_number(static_cast<double>(detail::count_weights(model))), "parameters"}};
  std::string html = "<div class='grid figures'>";
  for (const auto& [value, label] : figures) {
    html += fmt::format("<div class='card'><b>{}</b><span>{}</span></div>", escape(value), escape(label));
  }
  return html + "</div>\n";
}

std::string findings_section(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  const std::optional<Overfitting> overfitting = find_overfitting(metrics, run);
  const std::string copying = describe_copying(metrics, run.tokenizer);
  return (overfitting ? notice("The model overfits: " + overfitting->message + ".") : "") +
         (copying.empty() ? "" : section("Memorising", copying, ""));
}

/// The only text of the user's that a page holds.
std::span<const Answered> quoted_answers(const std::vector<Metric>& metrics, const Settings& settings) {
  const auto latest =
      std::find_if(metrics.rbegin(), metrics.rend(), [](const Metric& m) { return !m.answers.empty(); });
  if (latest == metrics.rend()) return {};
  return std::span(latest->answers).first(std::min<int64_t>(std::ssize(latest->answers), settings.report_answers));
}

std::string answers_section(const std::vector<Metric>& metrics, const Settings& settings) {
  const std::string share = describe_answers(metrics);
  Rows rows = {{"input", "the model's answer", "the true answer", ""}};
  for (const auto& [input, answer, truth] : quoted_answers(metrics, settings))
    rows.push_back({input, answer, truth, answer == truth ? "right" : share.empty() ? "" : "wrong"});
  if (rows.size() == 1) return share.empty() ? "" : section("Answers", share, "");
  return section("Answers", share + " These latest ones quote the validation text; --report-answers 0 leaves them out.",
                 "<div class='answers'>" + html_table(rows) + "</div>");
}

Curve right_answers_curve(const std::vector<Metric>& metrics) {
  Curve curve{.dots = true};
  for (const Metric& metric : metrics) {
    if (metric.answered_items == 0) continue;
    const double share = static_cast<double>(metric.right_answers) / static_cast<double>(metric.answered_items);
    curve.points.push_back({static_cast<double>(metric.step), 100 * share});
  }
  return curve;
}

std::string curves_section(const Tokenizer& tokenizer, const std::vector<Metric>& metrics) {
  std::string charts =
      chart("Loss", {step_curve("training", metrics, &Metric::train_loss), validation_curve("validation", metrics)},
            Range::settled) +
      chart("Validation loss over time", {{}, validation_curve("", metrics, Along::seconds)}, Range::settled,
            Along::seconds) +
      chart("Tokens per second", {step_curve("", metrics, &Metric::tokens_per_s)}, Range::from_zero) +
      chart("Learning rate", {step_curve("", metrics, &Metric::lr)}, Range::from_zero);
  if (const Curve right = right_answers_curve(metrics); !right.points.empty())
    charts += chart("Exactly right answers, in %", {right}, Range::from_zero);
  if (const std::vector<Curve> aux_losses = aux_loss_curves(metrics); !aux_losses.empty())
    charts += chart("Auxiliary losses", aux_losses, Range::from_zero);
  return section("Curves", fmt::format("Losses are in nats per {}; lower is better.", tokenizer.unit()),
                 "<div class='grid charts'>" + charts + "</div>");
}

/// What the model was given before it wrote this sample. It quotes no more of the user's text than the answers do.
std::string prompt_html(const std::string& sample, const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  const auto html = [](const std::string& text, const char* meaning) {
    return fmt::format("<p class='prompt'><small>Prompt:</small> <code dir='auto'>{}</code> <small>{}</small></p>",
                       escape(text), meaning);
  };
  if (ItemRule(run.settings.items).has_answers()) {
    const std::span<const Answered> quoted = quoted_answers(metrics, run.settings);
    return quoted.empty() ? html("", "a validation chat, not shown") : html(quoted[0].input, "");
  }
  const Tokenizer& tokenizer = run.tokenizer;
  const bool has_items = run.settings.items != "none";
  if (has_items && !tokenizer.start_of_text() && sample.starts_with("..."))
    return html("...", "the first token of a training item, not shown");
  const int64_t id = opening_token(tokenizer);
  if (id == tokenizer.start_of_text() || id == tokenizer.end_of_text())
    return html("", has_items ? "empty, so each item starts from nothing" : "empty, as at the start of a text");
  const std::string token = tokenizer.token(id);
  return token == "\n"  ? html("↵", "a line end")
         : token == " " ? html("·", "a space")
                        : html(token, "the vocabulary's first token");
}

std::string samples_section(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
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
    if (metric.val_bits_per_byte) loss += fmt::format(" ({:.3f} bits per byte)", *metric.val_bits_per_byte);
    if (metric.sampled_items > 0) loss += ", " + copied_share(metric) + " copies";
    // A browser drops the line end that follows <pre>, so the sample keeps its own.
    cards += fmt::format("<div class='card'><h3>Step {} <small>{}</small></h3>{}<pre dir='auto'>\n{}</pre></div>\n",
                         metric.step, loss, prompt_html(metric.sample, metrics, run), escape(metric.sample));
  }
  const std::string rest = count < sampled.size() ? fmt::format(" metrics.jsonl has all {}.", sampled.size()) : "";
  return section("Samples", "What the model wrote after each prompt, as it learned." + rest,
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

/// What the attention maps show: a pair that the page quotes anyway, or else the latest sample.
std::vector<int64_t> mapped_tokens(const std::vector<Metric>& metrics, const CheckpointInfo& run) {
  const ItemRule rule(run.settings.items);
  const std::span<const Answered> quoted = quoted_answers(metrics, run.settings);
  if (rule.kind != ItemRule::pairs || quoted.empty()) return latest_sample(metrics, run.tokenizer);
  return DialogueEncoder(run.tokenizer, rule).encode(pair_of(quoted[0].input, quoted[0].truth), false).ids;
}

std::string settings_section(const Settings& settings) {
  std::vector<Rows> groups;
  for (const Setting& setting : list_settings(settings)) {
    auto group =
        std::find_if(groups.begin(), groups.end(), [&](const Rows& rows) { return rows[0][0] == setting.group; });
    if (group == groups.end()) group = groups.insert(group, Rows{{setting.group, ""}});
    group->push_back({"--" + setting.name, setting.value});
  }
  std::string tables;
  for (const Rows& rows : groups) tables += html_table(rows);
  return section("Settings", "As flags of the train command.", "<div class='grid settings'>" + tables + "</div>");
}

/// As in "modern, layers 2, width 64, context 64, heads 2, causal attention".
std::string describe_model(ModelConfig m) {
  std::string text =
      fmt::format("{}, layers {}, width {}, context {}", m.architecture_name(), m.layers, m.width, m.context);
  if (m.is_gpt()) {
    text += fmt::format(", heads {}", m.heads);
    if (m.key_heads() != m.heads) text += fmt::format(", kv-heads {}", m.kv_heads);
    text += fmt::format(", {} attention", m.attention);
    if (m.lora > 0) text += fmt::format(", frozen except for LoRA of rank {}", m.lora);
  }
  for (const Setting& own : bind_own(declared_settings(m), m.own_settings))
    text += fmt::format(", {} {}", own.name, own.value);
  return text;
}

}  // namespace

void write_report(const std::filesystem::path& folder, const LanguageModel& model, const CheckpointInfo& run,
                  const std::vector<Metric>& all_metrics) {
  const std::vector<Metric> metrics = comparable(all_metrics);
  const std::string subtitle =
      fmt::format("Architecture {}, vocabulary {}. Device: {}.", describe_model(model.config()),
                  model.config().vocabulary, device_info(model.device()).name);
  write_html(folder / "report.html",
             "Run " + weakly_canonical(absolute(folder / "report.html")).parent_path().filename().string(), subtitle,
             headline_figures(model, metrics) + findings_section(metrics, run) +
                 answers_section(metrics, run.settings) + curves_section(run.tokenizer, metrics) +
                 samples_section(metrics, run) + attention_section(model, run.tokenizer, mapped_tokens(metrics, run)) +
                 settings_section(run.settings));
}

}  // namespace flashgrad::gpt
