// A product of one row with 100 MB of weights, against the time that the same threads take just to read them.
#include "bench.h"

namespace flashgrad::bench {
namespace {

void run(const Arguments& arguments) {
  const NoGrad no_grad;
  constexpr int64_t bytes = 100'000'000;
  for (const DType dtype : {float32, bfloat16}) {
    for (const int64_t width : {576, 4096}) {
      const Tensor weight = randn({bytes / element_size(dtype) / width, width}, {dtype});
      for (const bool transposed : {false, true}) {
        const Tensor x = randn({1, weight.size(transposed ? 0 : 1)}, {dtype});
        std::vector<std::array<double, 3>> turns(9);
        for (auto& [share, rate, read_rate] : turns) {
          const auto multiply = [&] { transposed ? matmul(x, weight) : linear(x, weight); };
          rate = bytes / median_ms(cpu, multiply, 2, 3) / 1e6;
          read_rate = memory_gb_per_s(cpu, bytes);
          share = rate / read_rate;
        }
        std::ranges::sort(turns);
        const auto [share, rate, read_rate] = turns[turns.size() / 2];
        Row()
            .text("op", transposed ? "matmul" : "linear")
            .text("dtype", name(dtype))
            .shape("weight", weight.shape())
            .number("gb_per_s", rate, 1)
            .number("read_gb_per_s", read_rate, 1)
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
