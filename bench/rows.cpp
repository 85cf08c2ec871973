// A matmul of a few rows with a large weight, as in decoding, against the bandwidth of the device's memory.
#include "bench.h"

namespace flashgrad::bench {
namespace {

/// Without `transposed`, this is a linear layer.
void time_rows(int64_t rows, const Tensor& weight, bool transposed, const Options& options) {
  const Device device = options.device;
  const int64_t bytes = weight.numel() * element_size(weight.dtype());
  const Tensor x = randn({rows, weight.size(transposed ? 0 : 1)}, like(weight));
  const auto multiply = [&] { transposed ? matmul(x, weight) : linear(x, weight); };
  std::vector<std::array<double, 3>> rounds(options.rounds);
  for (auto& [share, rate, memory_rate] : rounds) {
    rate = 1e-6 * static_cast<double>(bytes) / median_ms(device, multiply, device == cuda ? 10 : 2, 3);
    memory_rate = memory_gb_per_s(device, bytes);
    share = rate / memory_rate;
  }
  std::ranges::sort(rounds);
  const auto [share, rate, memory_rate] = rounds[rounds.size() / 2];
  print({{"op", transposed ? "matmul" : "linear"},
         {"dtype", name(weight.dtype())},
         {"rows", rows},
         {"weight", sizes_of(weight.shape())},
         {"gb_per_s", rate},
         {"memory_gb_per_s", memory_rate},
         {"share", share}},
        options.json);
}

}  // namespace

void run_rows(const Options& options) {
  const NoGrad no_grad;
  const int64_t bytes = options.memory_mb * int64_t{1'000'000};
  for (const DType dtype : {float32, bfloat16}) {
    for (const int64_t width : {576, 4096}) {
      const Tensor weight = randn({bytes / element_size(dtype) / width, width}, {dtype, options.device});
      for (const bool transposed : {false, true}) time_rows(1, weight, transposed, options);
      if (options.device == cpu) continue;
      // On a GPU our own kernel takes a linear layer of up to 8 rows, and cuBLASLt one of 9.
      for (const int64_t rows : {4, 8, 9}) time_rows(rows, weight, false, options);
    }
  }
}

}  // namespace flashgrad::bench
