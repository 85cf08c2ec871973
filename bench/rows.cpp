// A matmul of one row with 100 MB of weights, against the time that the same threads take just to read them.
#include "bench.h"

namespace flashgrad::bench {

void run_rows(const Options& options) {
  const NoGrad no_grad;
  constexpr int64_t bytes = 100'000'000;
  for (const DType dtype : {float32, bfloat16}) {
    for (const int64_t width : {576, 4096}) {
      const Tensor weight = randn({bytes / element_size(dtype) / width, width}, {dtype});
      for (const bool transposed : {false, true}) {
        const Tensor x = randn({1, weight.size(transposed ? 0 : 1)}, {dtype});
        std::vector<std::array<double, 3>> rounds(9);
        for (auto& [share, rate, read_rate] : rounds) {
          const auto multiply = [&] { transposed ? matmul(x, weight) : linear(x, weight); };
          rate = bytes / median_ms(cpu, multiply, 2, 3) / 1e6;
          read_rate = memory_gb_per_s(cpu, bytes);
          share = rate / read_rate;
        }
        std::ranges::sort(rounds);
        const auto [share, rate, read_rate] = rounds[rounds.size() / 2];
        print({{"op", transposed ? "matmul" : "linear"},
               {"dtype", name(dtype)},
               {"weight", sizes_of(weight.shape())},
               {"gb_per_s", rate},
               {"read_gb_per_s", read_rate},
               {"share", share}},
              options.json);
      }
    }
  }
}

}  // namespace flashgrad::bench
