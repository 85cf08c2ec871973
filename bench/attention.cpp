// Times attention on the shapes and variants of peers/attention.py, and prints the same keys.
#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "bench.h"

namespace flashgrad::bench {
namespace {

struct Plain {
  Shape shape;  ///< batch, heads, length, head size
  bool causal;
  double dropout;
};

const std::vector<Plain> gpu_shapes = {
    {{64, 6, 256, 64}, true, 0.2},  {{64, 6, 256, 64}, true, 0},   {{16, 12, 1024, 64}, true, 0},
    {{4, 32, 4096, 64}, true, 0},   {{4, 16, 4096, 128}, true, 0}, {{4, 16, 4096, 128}, false, 0},
    {{1, 16, 16384, 128}, true, 0},
};
const Shape gpu_variant_shape = {4, 16, 4096, 128};
const Shape cpu_shape = {2, 8, 1024, 64};

AttentionKernel parse_kernel(const std::string& text) {
  for (int i = 0; i <= static_cast<int>(AttentionKernel::turing); ++i) {
    if (const auto kernel = static_cast<AttentionKernel>(i); text == name(kernel)) return kernel;
  }
  throw Error(fmt::format("--kernel takes automatic, cpu, simple, tensor-core, hopper or turing, not '{}'", text));
}

std::optional<Shape> parse_shape(const std::string& text) {
  if (text.empty()) return {};
  std::istringstream in("x" + text);
  Shape shape = Shape::filled(4, 0);
  bool valid = true;
  for (int64_t& size : shape) valid = valid && in.get() == 'x' && in >> size && size > 0;
  if (!valid || !in.eof()) throw Error(fmt::format("--shape takes four sizes, as in 2x8x1024x64, not '{}'", text));
  return shape;
}

/// The share of the scores that a causal mask leaves, if row i sees no key before first_key(i).
double causal_share(int64_t length, const std::function<int64_t(int64_t)>& first_key) {
  int64_t kept = 0;
  for (int64_t i = 0; i < length; ++i) kept += i + 1 - std::max<int64_t>(first_key(i), 0);
  return static_cast<double>(kept) / static_cast<double>(length * length);
}

class AttentionBenchmark {
 public:
  explicit AttentionBenchmark(const Arguments& arguments)
      : arguments_(arguments),
        device_(arguments.device),
        kernel_(parse_kernel(arguments.flags.at("kernel"))),
        shape_(parse_shape(arguments.flags.at("shape"))) {}

  void plain() const {
    const std::vector<Plain> one = {{shape_.value_or(cpu_shape), true, 0}};
    for (const Plain& c : device_ == cuda && !shape_ ? gpu_shapes : one) {
      measure(Row().text("peer", "flashgrad").truth("causal", c.causal).number("dropout", c.dropout, 1), c.shape,
              {.causal = c.causal, .dropout = c.dropout}, c.causal ? 0.5 : 1);
    }
  }

  void variants() const {
    const Shape shape = shape_.value_or(device_ == cuda ? gpu_variant_shape : cpu_shape);
    const int64_t length = shape[2];
    const auto run = [&](const char* name, const Variant& variant, const std::function<int64_t(int64_t)>& first_key) {
      measure(Row().text("peer", "flashgrad").text("variant", name), shape, {.variant = variant},
              causal_share(length, first_key));
    };
    const auto from_start = [](int64_t /*row*/) { return 0; };
    const Tensor documents = floor_divide(arange(length, {.device = device_}), 700);
    run("causal", variants::causal(), from_start);
    run("alibi", variants::alibi(shape[1]) & variants::causal(), from_start);
    run("softcap", variants::soft_cap(30) & variants::causal(), from_start);
    run("window1024", variants::sliding_window(1024), [](int64_t row) { return row - 1023; });
    run("documents700", variants::documents(documents) & variants::causal(),
        [](int64_t row) { return row / 700 * 700; });
  }

  /// The peak over a causal forward and backward pass, with its inputs and results.
  void memory() const {
    const Shape shorter = shape_.value_or(device_ == cuda ? Shape{1, 16, 4096, 128} : Shape{1, 1, 4096, 64});
    for (const int64_t growth : {1, 16}) {
      Shape shape = shorter;
      shape[2] *= growth;
      const int64_t before = memory_stats(device_).used_bytes;
      reset_peak_memory(device_);
      both_ways(inputs(shape), {.causal = true, .kernel = kernel_});
      synchronize(device_);
      const auto bytes = static_cast<double>(memory_stats(device_).peak_bytes - before);
      Row().text("peer", "flashgrad").shape("shape", shape).number("peak_mib", bytes / (1 << 20), 2).print(arguments_);
    }
  }

 private:
  /// q, k, v and the output's gradient.
  Tensors inputs(const Shape& shape) const {
    const bool in_float16 = kernel_ == AttentionKernel::turing || !device_info(device_).fast_bfloat16;
    const DType dtype = device_ == cpu ? float32 : in_float16 ? float16 : bfloat16;
    const auto draw = [&](bool requires_grad) { return randn(shape, {dtype, device_, requires_grad}); };
    return {draw(true), draw(true), draw(true), draw(false)};
  }

  static void both_ways(const Tensors& x, const AttentionOptions& options) {
    grad({attention(x[0], x[1], x[2], options)}, {x[0], x[1], x[2]}, {.grad_outputs = {x[3]}});
  }

  /// As for the peer, a GPU replays a graph of five calls, so that the host's time does not count.
  double time(const std::function<void()>& work) const {
    const int calls = device_ == cuda ? 5 : 1;
    CapturedStep step(
        [&] {
          for (int i = 0; i < calls; ++i) work();
        },
        {.device = device_});
    for (int i = 0; i < 2; ++i) step();
    return median_ms(
               device_, [&] { step(); }, device_ == cuda ? 4 : 1, arguments_.count("rounds")) /
           calls;
  }

  void measure(Row row, const Shape& shape, AttentionOptions options, double share) const {
    options.kernel = kernel_;
    const Tensors x = inputs(shape);
    const double first_call = seconds(device_, [&] { both_ways(x, options); });
    const double forward = time([&] { attention(x[0], x[1], x[2], options); });
    const double backward = time([&] { both_ways(x, options); }) - forward;
    const double gflop = 4e-9 * static_cast<double>(shape.numel()) * static_cast<double>(shape[2]) * share;
    const int decimals = device_ == cuda ? 0 : 3;
    row.shape("shape", shape)
        .number("fwd_ms", forward, 4)
        .number("bwd_ms", backward, 4)
        .number("fwd_tflops", gflop / forward, decimals)
        .number("bwd_tflops", 2.5 * gflop / backward, decimals)
        .number("first_call_s", first_call, 3)
        .text("kernel", name(attention_kernel(x[0], x[1], x[2], options)))
        .text("device", device_info(device_).name)
        .print(arguments_);
  }

  const Arguments& arguments_;
  Device device_;
  AttentionKernel kernel_;
  std::optional<Shape> shape_;
};

void run(const Arguments& arguments) {
  const std::map<std::string, void (AttentionBenchmark::*)() const> suites = {
      {"plain", &AttentionBenchmark::plain},
      {"variants", &AttentionBenchmark::variants},
      {"memory", &AttentionBenchmark::memory}};
  const auto chosen = arguments.cases.empty() ? std::vector<std::string>{"plain", "variants"} : arguments.cases;
  for (const std::string& suite : chosen) {
    if (!suites.contains(suite)) throw Error(fmt::format("attention takes plain, variants or memory, not '{}'", suite));
  }
  const AttentionBenchmark benchmark(arguments);
  for (const std::string& suite : chosen) (benchmark.*suites.at(suite))();
}

const bool registered = register_benchmark({
    .name = "attention",
    .help = "Time attention, forward and backward: 16 bits on a GPU, float32 on the CPU",
    .cases_help = "plain, variants, or memory (the peak at two lengths); by default the first two",
    .flags = {{"kernel", "Force cpu, simple, tensor-core, hopper or turing", "automatic"},
              {"shape", "BATCHxHEADSxLENGTHxSIZE, in place of the standard shapes", ""},
              {"rounds", "Timed rounds, of which the median counts", "15"}},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
