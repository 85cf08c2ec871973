#include "metrics.h"

#include <flashgrad/kernels/error.h>
#include <fmt/format.h>

#include <cmath>
#include <fstream>

#include "../util/json.h"

namespace flashgrad::gpt {
namespace {

Metric parse_line(const std::string& line) {
  const auto json = detail::parse_json(line);
  Metric metric;
  json.at("step").get_to(metric.step);
  json.at("train_loss").get_to(metric.train_loss);
  json.at("step_ms").get_to(metric.step_ms);
  json.at("elapsed_s").get_to(metric.elapsed_s);
  metric.lr = json.value("lr", 0.0);
  metric.tokens_per_s = json.value("tokens_per_s", 0.0);
  if (json.contains("val_loss")) metric.val_loss = json.at("val_loss").get<double>();
  metric.sample = json.value("sample", "");
  metric.val_windows = json.value("val_windows", int64_t{0});
  metric.sampled_items = json.value("sampled_items", int64_t{0});
  metric.copied_items = json.value("copied_items", int64_t{0});
  if (json.contains("longest_copy")) metric.longest_copy = json.at("longest_copy").get<int64_t>();
  if (json.contains("val_bits_per_byte")) metric.val_bits_per_byte = json.at("val_bits_per_byte").get<double>();
  // JSON has null for what is not finite.
  for (const auto& [name, value] : json.value("aux_losses", nlohmann::json::object_t()))
    metric.aux_losses[name] = value.is_null() ? NAN : value.get<double>();
  return metric;
}

}  // namespace

std::string to_json_line(const Metric& metric) {
  const auto to_4_places = [](double value) { return std::round(value * 1e4) / 1e4; };
  nlohmann::ordered_json json;
  json["step"] = metric.step;
  json["train_loss"] = metric.train_loss;
  json["lr"] = metric.lr;
  json["step_ms"] = to_4_places(metric.step_ms);
  json["tokens_per_s"] = std::llround(metric.tokens_per_s);
  json["elapsed_s"] = to_4_places(metric.elapsed_s);
  if (metric.val_loss) json["val_loss"] = *metric.val_loss;
  if (metric.val_bits_per_byte) json["val_bits_per_byte"] = *metric.val_bits_per_byte;
  if (metric.val_windows > 0) json["val_windows"] = metric.val_windows;
  if (metric.sampled_items > 0) {
    json["sampled_items"] = metric.sampled_items;
    json["copied_items"] = metric.copied_items;
  }
  if (metric.longest_copy) json["longest_copy"] = *metric.longest_copy;
  if (!metric.sample.empty()) json["sample"] = metric.sample;
  if (!metric.aux_losses.empty()) json["aux_losses"] = metric.aux_losses;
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
  throw Error(fmt::format("{}: line {} is damaged: it is not the JSON of a step. Mend it or remove it",
                          (folder / "metrics.jsonl").string(), damaged[0]));
}

int64_t detail::latest_val_windows(const std::vector<Metric>& metrics) {
  int64_t windows = 0;
  for (const Metric& metric : metrics) windows = metric.val_windows != 0 ? metric.val_windows : windows;
  return windows;
}

std::vector<Metric> detail::comparable(std::vector<Metric> metrics) {
  const int64_t windows = latest_val_windows(metrics);
  for (Metric& metric : metrics) {
    if (metric.val_windows != 0 && metric.val_windows != windows) metric.val_loss.reset();
  }
  return metrics;
}

double detail::recent_train_loss(const std::vector<Metric>& metrics, size_t last) {
  const size_t count = std::min<size_t>(last + 1, 20);
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += metrics[last - i].train_loss;
  return sum / static_cast<double>(count);
}

std::optional<Metric> overfits_since(const std::vector<Metric>& metrics) {
  std::optional<size_t> best;
  size_t latest = 0;
  for (size_t i = 0; i < metrics.size(); ++i) {
    if (!metrics[i].val_loss) continue;
    if (metrics[i].val_windows != metrics[latest].val_windows) best.reset();
    latest = i;
    if (!best || metrics[i].val_loss < metrics[*best].val_loss) best = i;
  }
  if (!best) return {};
  const bool worse = metrics[latest].val_loss.value_or(0) > 1.01 * metrics[*best].val_loss.value_or(0);
  if (worse && detail::recent_train_loss(metrics, latest) < detail::recent_train_loss(metrics, *best))
    return metrics[*best];
  return {};
}

}  // namespace flashgrad::gpt
