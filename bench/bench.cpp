#include "bench.h"

#include <flashgrad/kernels/profiler.h>
#include <fmt/format.h>

#include <charconv>
#include <chrono>
#include <cmath>

namespace flashgrad::bench {

int Arguments::count(const std::string& flag) const {
  const std::string& text = flags.at(flag);
  int value = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 1) {
    throw Error(fmt::format("--{} must be a positive whole number, not \"{}\"", flag, text));
  }
  return value;
}

Row& Row::text(const std::string& key, const std::string& value) {
  std::string quoted = "\"";
  for (const char letter : value)
    quoted += letter == '"' || letter == '\\' ? std::string{'\\', letter} : std::string{letter};
  entries_.emplace_back(key, quoted + '"');
  return *this;
}

Row& Row::number(const std::string& key, double value, int decimals) {
  entries_.emplace_back(key, std::isfinite(value) ? fmt::format("{:.{}f}", value, decimals) : "null");
  return *this;
}

Row& Row::truth(const std::string& key, bool value) {
  entries_.emplace_back(key, value ? "true" : "false");
  return *this;
}

Row& Row::shape(const std::string& key, const Shape& value) {
  entries_.emplace_back(key, to_string(value));
  return *this;
}

void Row::print(const Arguments& arguments) const {
  std::string line;
  for (const auto& [key, value] : entries_) {
    if (!line.empty()) line += ", ";
    line += arguments.json ? fmt::format("\"{}\": {}", key, value) : fmt::format("{} {}", key, value);
  }
  fmt::print("{}\n", arguments.json ? "{" + line + "}" : line);
  std::fflush(stdout);
}

double seconds(Device device, const std::function<void()>& work) {
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  work();
  synchronize(device);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median_ms(Device device, const std::function<void()>& work, int calls, int rounds) {
  const auto round = [&] {
    for (int call = 0; call < calls; ++call) work();
  };
  round();
  std::vector<double> times(rounds);
  for (double& time : times) time = 1e3 * seconds(device, round) / calls;
  std::sort(times.begin(), times.end());
  return times.at(times.size() / 2);
}

void print_profile(const Arguments& arguments, const std::function<void()>& work, int calls) {
  if (!arguments.flags.contains(profile_flag.name)) return;
  const Profiler profiler;
  for (int call = 0; call < calls; ++call) work();
  fmt::print(stderr, "{}\n", profiler.table(calls));
}

}  // namespace flashgrad::bench
