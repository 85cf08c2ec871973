#include "metrics.h"

#include <cmath>
#include <fstream>

#include "../util/json.h"

namespace flashgrad::gpt {
namespace {

/// Those that only an evaluation has.
template <class AnyMetric, class Visit>
void for_each_result(AnyMetric& metric, Visit visit) {
  visit("val_loss", metric.val_loss);
  visit("val_bits_per_byte", metric.val_bits_per_byte);
  visit("val_windows", metric.val_windows);
  visit("sampled_items", metric.sampled_items);
  visit("copied_items", metric.copied_items);
  visit("answered_items", metric.answered_items);
  visit("right_answers", metric.right_answers);
  visit("longest_copy", metric.longest_copy);
  visit("sample", metric.sample);
}

Metric parse_line(const std::string& line) {
  const auto json = detail::parse_json(line);
  Metric metric{json.at("step"),    json.at("train_loss"),           json.value("lr", 0.0),
                json.at("step_ms"), json.value("tokens_per_s", 0.0), json.at("elapsed_s")};
  for_each_result(metric, [&](const char* key, auto& value) { detail::read_field(json, key, value); });
  // JSON has null for what is not finite.
  for (const auto& [name, value] : json.value("aux_losses", nlohmann::json::object_t()))
    metric.aux_losses[name] = value.is_null() ? NAN : value.get<double>();
  return metric;
}

}  // namespace

std::string to_json_line(const Metric& metric) {
  const auto to_4_places = [](double value) { return std::round(value * 1e4) / 1e4; };
  nlohmann::ordered_json json = {{"step", metric.step},
                                 {"train_loss", metric.train_loss},
                                 {"lr", metric.lr},
                                 {"step_ms", to_4_places(metric.step_ms)},
                                 {"tokens_per_s", std::llround(metric.tokens_per_s)},
                                 {"elapsed_s", to_4_places(metric.elapsed_s)}};
  for_each_result(metric, [&](std::string_view key, const auto& value) {
    if (key == "copied_items" && metric.sampled_items > 0) json["copied_items"] = 0;  // None is a result too.
    if (key == "right_answers" && metric.answered_items > 0) json["right_answers"] = 0;
    detail::write_field(json, key.data(), value);
  });
  detail::write_field(json, "aux_losses", metric.aux_losses);
  return detail::json_line(json);
}

std::vector<Metric> detail::salvage_metrics(const std::filesystem::path& folder, std::vector<int64_t>& damaged) {
  const std::filesystem::path path = folder / "metrics.jsonl";
  std::ifstream file(path);
  if (!file) throw Error("cannot read " + path.string());
  std::vector<Metric> metrics;
  int64_t number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      metrics.push_back(parse_line(line));
    } catch (const std::exception&) {
      // Meeting the end of the file instead of a line end means that the line was cut short.
      if (!file.eof()) damaged.push_back(number);
    }
  }
  return metrics;
}

std::vector<Metric> read_metrics(const std::filesystem::path& folder) {
  std::vector<int64_t> damaged;
  std::vector<Metric> metrics = detail::salvage_metrics(folder, damaged);
  if (damaged.empty()) return metrics;
  fail("{}: line {} is damaged: it is not the JSON of a step. Mend it or remove it",
       (folder / "metrics.jsonl").string(), damaged[0]);
}

int64_t detail::latest_val_sequences(const std::vector<Metric>& metrics) {
  int64_t sequences = 0;
  for (const Metric& metric : metrics) sequences = metric.val_windows != 0 ? metric.val_windows : sequences;
  return sequences;
}

std::vector<Metric> detail::comparable(std::vector<Metric> metrics) {
  const int64_t sequences = latest_val_sequences(metrics);
  for (Metric& metric : metrics) {
    if (metric.val_windows != 0 && metric.val_windows != sequences) metric.val_loss.reset();
  }
  return metrics;
}

double detail::recent_train_loss(const std::vector<Metric>& metrics, size_t last) {
  const size_t count = std::min<size_t>(last + 1, 20);
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += metrics[last - i].train_loss;
  return sum / static_cast<double>(count);
}

}  // namespace flashgrad::gpt
