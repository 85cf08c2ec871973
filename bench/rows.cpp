// A product of one row with 100 MB of weights, against the time that the same threads take just to read them.
#include <thread>

#include "bench.h"

namespace flashgrad::bench {
namespace {

/// Each thread reads four streams at once, which gets more from the memory than one does.
void read_all(std::span<const char> bytes) {
  std::vector<std::jthread> threads;
  threads.reserve(num_threads());
  const size_t share = bytes.size() / num_threads(), stream = share / 4 / 64 * 64;
  for (int thread = 0; thread < num_threads(); ++thread) {
    threads.emplace_back([=, from = bytes.data() + thread * share] {
      // One byte brings a whole cache line.
      const volatile char* line = from;
      for (size_t at = 0; at < stream; at += 64)
        std::ignore = line[at] + line[at + stream] + line[at + 2 * stream] + line[at + 3 * stream];
    });
  }
}

void run(const Arguments& arguments) {
  const NoGrad no_grad;
  constexpr int64_t bytes = 100'000'000;
  const Tensor plain = ones({bytes}, {uint8});
  const std::span<const char> memory(reinterpret_cast<const char*>(plain.span<const uint8_t>().data()), bytes);
  for (const DType dtype : {float32, bfloat16}) {
    for (const int64_t width : {576, 4096}) {
      const Tensor weight = randn({bytes / element_size(dtype) / width, width}, {dtype});
      for (const bool transposed : {false, true}) {
        const Tensor x = randn({1, weight.size(transposed ? 0 : 1)}, {dtype});
        std::vector<std::array<double, 3>> turns(9);
        for (auto& [share, product_ms, read_ms] : turns) {
          product_ms = median_ms(
              cpu, [&] { transposed ? matmul(x, weight) : linear(x, weight); }, 2, 3);
          read_ms = median_ms(
              cpu, [&] { read_all(memory); }, 2, 3);
          share = read_ms / product_ms;
        }
        std::ranges::sort(turns);
        const auto [share, product_ms, read_ms] = turns[turns.size() / 2];
        Row()
            .text("op", transposed ? "matmul" : "linear")
            .text("dtype", name(dtype))
            .shape("weight", weight.shape())
            .number("gb_per_s", bytes / product_ms / 1e6, 1)
            .number("read_gb_per_s", bytes / read_ms / 1e6, 1)
            .number("share", share, 2)
            .print(arguments);
      }
    }
  }
}

const bool registered = register_benchmark({
    .name = "rows",
    .help = "A product of one row on the CPU, against the speed of memory",
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
