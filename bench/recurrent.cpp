// The gated delta rule, forward plus backward. A GPU replays a graph, so that the host's time does not count.
#include "bench.h"

namespace flashgrad::bench {
namespace {

void time_shape(const Shape& shape, const Arguments& arguments) {
  const Device device = arguments.device;
  const DType dtype = peer_dtype(device);
  const auto leaf = [&](const Tensor& x, DType as) { return to(to(x, device), as).set_requires_grad(); };
  const Tensor k = randn(shape);
  const Tensors inputs = {leaf(randn(shape), dtype), leaf(k / norm(k, -1, true), dtype), leaf(randn(shape), dtype),
                          leaf(-0.1 * rand(shape.sub(0, 3)), float32), leaf(rand(shape.sub(0, 3)), float32)};
  const Tensor incoming = randn(shape, {dtype, device});
  const auto both_ways = [&] {
    const Tensor output = linear_attention(inputs[0], inputs[1], inputs[2], {inputs[3], inputs[4]}).output;
    Tensors results = grad({output}, inputs, {.grad_outputs = {incoming}});
    results.push_back(detach(output));
    return results;
  };
  CapturedStep step([&] { both_ways(); }, {.device = device});
  const auto replay = [&] { step(); };

  // As for the peer, the peak is that of one call, with its inputs and results.
  empty_cache(device);
  reset_peak_memory(device);
  step();
  const int64_t peak_bytes = memory_stats(device).peak_bytes;
  // The round that is not counted records the graph.
  const double ms = median_ms(device, replay, device == cuda ? 3 : 1, arguments.count("rounds"));
  Row()
      .shape("shape", shape)
      .text("dtype", name(dtype))
      .number("ms", ms, 3)
      .number("peak_mib", static_cast<double>(peak_bytes >> 20))
      .print(arguments);
  print_profile(arguments, replay);

  if (arguments.flags.at("save").empty()) return;
  const Tensors results = both_ways();
  Safetensors values{{{"incoming", incoming}, {"output", results[5]}}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    values.tensors["input." + std::to_string(i)] = detach(inputs[i]);
    values.tensors["gradient." + std::to_string(i)] = results[i];
  }
  save_safetensors(arguments.flags.at("save") + "/" + std::to_string(shape[2]) + ".safetensors", values);
}

void run(const Arguments& arguments) {
  const std::map<std::string, std::vector<Shape>> suites = {{"cpu", {{2, 8, 1024, 64}, {1, 8, 4096, 64}}},
                                                            {"cuda", {{16, 12, 1024, 64}, {8, 16, 4096, 128}}},
                                                            {"lengths", {{1, 2, 4096, 64}, {1, 2, 65536, 64}}},
                                                            {"small", {{1, 2, 70, 16}}}};
  const std::string suite = arguments.cases.empty() ? name(arguments.device) : arguments.cases[0];
  if (!suites.contains(suite)) throw Error("the suites are cpu, cuda, lengths and small, not " + suite);
  for (const Shape& shape : suites.at(suite)) time_shape(shape, arguments);
}

const bool registered = register_benchmark({
    .name = "recurrent",
    .help = "Linear attention as the gated delta rule, forward plus backward",
    .cases_help = "cpu, cuda, lengths or small [default: the device's]",
    .flags = {{"rounds", "Timed rounds, of which the median counts", "7"},
              {"save", "A folder for the inputs and results, for a peer to check", ""},
              profile_flag},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
