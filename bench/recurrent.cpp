// The gated delta rule, forward plus backward. A GPU replays a graph, so that the host's time does not count.
#include "bench.h"

namespace flashgrad::bench {
namespace {

void time_shape(const Shape& shape, const Options& options) {
  const Device device = options.device;
  const DType dtype = peer_dtype(device);
  const auto leaf = [&](const Tensor& x, DType as) { return to(to(x, device), as).set_requires_grad(); };
  const Tensor k = randn(shape);
  const Tensors inputs = {leaf(randn(shape), dtype), leaf(k / norm(k, -1, true), dtype), leaf(randn(shape), dtype),
                          leaf(-0.1 * rand(shape.sub(0, 3)), float32), leaf(rand(shape.sub(0, 3)), float32)};
  const Tensor incoming = randn(shape, {dtype, device});
  const auto forward_and_backward = [&] {
    const Tensor output = linear_attention(inputs[0], inputs[1], inputs[2], {inputs[3], inputs[4]}).output;
    Tensors results = grad({output}, inputs, {.grad_outputs = {incoming}});
    results.push_back(detach(output));
    return results;
  };
  CapturedStep step([&] { forward_and_backward(); }, {.device = device});
  const auto replay = [&] { step(); };

  // As for the peer, the peak is that of one call, with its inputs and results.
  empty_cache(device);
  reset_peak_memory(device);
  step();
  const int64_t peak_bytes = memory_stats(device).peak_bytes;
  // The round that is not counted records the graph.
  const double ms = median_ms(device, replay, device == cuda ? 3 : 1, options.rounds);
  print({{"shape", sizes_of(shape)}, {"dtype", name(dtype)}, {"ms", ms}, {"peak_mib", peak_bytes >> 20}}, options.json);
  print_profile(options, replay);

  if (options.save.empty()) return;
  const Tensors results = forward_and_backward();
  Safetensors values{{{"incoming", incoming}, {"output", results[5]}}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    values.tensors["input." + std::to_string(i)] = detach(inputs[i]);
    values.tensors["gradient." + std::to_string(i)] = results[i];
  }
  save_safetensors(options.save + "/" + std::to_string(shape[2]) + ".safetensors", values);
}

}  // namespace

void run_recurrent(const Options& options) {
  const std::map<std::string, std::vector<Shape>> suites = {{"cpu", {{2, 8, 1024, 64}, {1, 8, 4096, 64}}},
                                                            {"cuda", {{16, 12, 1024, 64}, {8, 16, 4096, 128}}},
                                                            {"lengths", {{1, 2, 4096, 64}, {1, 2, 65536, 64}}},
                                                            {"small", {{1, 2, 70, 16}}}};
  const std::string suite = options.cases.empty() ? name(options.device) : options.cases[0];
  for (const Shape& shape : suites.at(suite)) time_shape(shape, options);
}

}  // namespace flashgrad::bench
