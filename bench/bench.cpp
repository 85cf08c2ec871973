#include "bench.h"

#include <flashgrad/kernels/profiler.h>
#include <fmt/format.h>

#include <charconv>
#include <chrono>
#include <cmath>
#include <thread>

namespace flashgrad::bench {
namespace {

/// Each thread reads four streams at once, which gets more from the memory than one does.
void read_all(std::span<const std::byte> bytes) {
  std::vector<std::jthread> threads;
  threads.reserve(num_threads());
  const size_t share = bytes.size() / num_threads(), stream = share / 4 / 64 * 64;
  for (int thread = 0; thread < num_threads(); ++thread) {
    threads.emplace_back([=, from = bytes.data() + thread * share] {
      // One byte brings a whole cache line.
      const auto* line = reinterpret_cast<const volatile char*>(from);
      for (size_t at = 0; at < stream; at += 64)
        std::ignore = line[at] + line[at + stream] + line[at + 2 * stream] + line[at + 3 * stream];
    });
  }
}

}  // namespace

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

double memory_gb_per_s(Device device, int64_t bytes) {
  const Tensor source = ones({bytes / element_size(float32)}, {float32, device});
  if (device == cpu) {
    const auto read = [&] { read_all(std::as_bytes(source.span<const float>())); };
    return 1e-6 * static_cast<double>(bytes) / median_ms(cpu, read, 2, 3);
  }
  const Tensor destination = zeros_like(source);
  const auto copy = [&] { copy_(destination, source); };
  return 2e-6 * static_cast<double>(bytes) / median_ms(device, copy, 10, 5);
}

void print_profile(const Arguments& arguments, const std::function<void()>& work, int calls) {
  if (!arguments.flags.contains(profile_flag.name)) return;
  const Profiler profiler;
  for (int call = 0; call < calls; ++call) work();
  fmt::print(stderr, "{}\n", profiler.table(calls));
}

}  // namespace flashgrad::bench
