#include "bench.h"

#include <fmt/format.h>

#include <chrono>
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

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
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
  return median(times);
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

void print_profile(const Options& options, const std::function<void()>& work, int calls) {
  if (!options.profile) return;
  const Profiler profiler;
  for (int call = 0; call < calls; ++call) work();
  fmt::print(stderr, "{}\n", profiler.table(calls));
}

}  // namespace flashgrad::bench
