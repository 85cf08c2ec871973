// SwiGLU, forward plus backward: fused against composed of plain ops.
#include "bench.h"

namespace flashgrad::bench {
namespace {

void run(const Arguments& arguments) {
  const Shape shape = {arguments.count("rows"), arguments.count("width")};
  const DType dtype = arguments.device == cuda ? bfloat16 : float32;
  const Tensor gate = randn(shape, {dtype, arguments.device, true});
  const Tensor up = randn(shape, {dtype, arguments.device, true});
  const Tensor incoming = randn(shape, {dtype, arguments.device});

  const auto time = [&](const auto& function) {
    const auto work = [&] { grad({function(gate, up)}, {gate, up}, {.grad_outputs = {incoming}}); };
    return median_ms(arguments.device, work, 2, 7);
  };
  const auto swiglu = [](const auto& a, const auto& b) { return silu(a) * b; };
  const double composed_ms = time(swiglu);
  const double fused_ms = time(fuse(swiglu));
  Row()
      .text("op", "swiglu")
      .text("dtype", name(dtype))
      .shape("shape", shape)
      .number("composed_ms", composed_ms, 3)
      .number("fused_ms", fused_ms, 3)
      .number("speedup", composed_ms / fused_ms, 2)
      .print(arguments);
}

const bool registered = register_benchmark({
    .name = "fuse",
    .help = "SwiGLU, fused against composed, forward plus backward",
    .flags = {{"rows", "Rows of each input", "4096"}, {"width", "Columns of each input", "2048"}},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
