// SwiGLU, forward plus backward: fused against composed of plain ops.
#include "bench.h"

namespace flashgrad::bench {

void run_fuse(const Options& options) {
  const Shape shape = {options.rows, options.width};
  const DType dtype = options.device == cuda ? bfloat16 : float32;
  const Tensor gate = randn(shape, {dtype, options.device, true});
  const Tensor up = randn(shape, {dtype, options.device, true});
  const Tensor incoming = randn(shape, {dtype, options.device});

  const auto time = [&](const auto& function) {
    const auto work = [&] { grad({function(gate, up)}, {gate, up}, {.grad_outputs = {incoming}}); };
    return median_ms(options.device, work, 2, 7);
  };
  const auto swiglu = [](const auto& a, const auto& b) { return silu(a) * b; };
  const double composed_ms = time(swiglu);
  const double fused_ms = time(fuse(swiglu));
  print({{"op", "swiglu"},
         {"dtype", name(dtype)},
         {"shape", sizes_of(shape)},
         {"composed_ms", composed_ms},
         {"fused_ms", fused_ms},
         {"speedup", composed_ms / fused_ms}},
        options.json);
}

}  // namespace flashgrad::bench
