// Times attention on the shapes and variants of peers/attention.py, and prints the same keys.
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

/// The share of the scores that a causal mask leaves, if row i sees no key before first_key(i).
double causal_share(int64_t length, const std::function<int64_t(int64_t)>& first_key) {
  int64_t kept = 0;
  for (int64_t i = 0; i < length; ++i) kept += i + 1 - std::max<int64_t>(first_key(i), 0);
  return static_cast<double>(kept) / static_cast<double>(length * length);
}

class AttentionBenchmark {
 public:
  explicit AttentionBenchmark(const Options& options) : options_(options), device_(options.device) {}

  void plain() const {
    const std::vector<Plain> one = {{shape_or(cpu_shape), true, 0}};
    for (const Plain& c : device_ == cuda && options_.shape.empty() ? gpu_shapes : one) {
      measure({{"causal", c.causal}, {"dropout", c.dropout}}, c.shape, {.causal = c.causal, .dropout = c.dropout},
              c.causal ? 0.5 : 1);
    }
  }

  void variants() const {
    const Shape shape = shape_or(device_ == cuda ? gpu_variant_shape : cpu_shape);
    const int64_t length = shape[2];
    const auto run = [&](const char* name, const Variant& variant, const std::function<int64_t(int64_t)>& first_key) {
      measure({{"variant", name}}, shape, {.variant = variant}, causal_share(length, first_key));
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
    const Shape shorter = shape_or(device_ == cuda ? Shape{1, 16, 4096, 128} : Shape{1, 1, 4096, 64});
    for (const int64_t growth : {1, 16}) {
      Shape shape = shorter;
      shape[2] *= growth;
      const int64_t before = memory_stats(device_).used_bytes;
      reset_peak_memory(device_);
      forward_and_backward(inputs(shape), {.causal = true, .kernel = options_.kernel});
      synchronize(device_);
      const double peak_mib = mib(memory_stats(device_).peak_bytes - before);
      print({{"peer", "flashgrad"}, {"shape", sizes_of(shape)}, {"peak_mib", peak_mib}}, options_.json);
    }
  }

 private:
  Shape shape_or(const Shape& standard) const { return options_.shape.empty() ? standard : options_.shape; }

  /// q, k, v and the output's gradient.
  Tensors inputs(const Shape& shape) const {
    const bool in_float16 = options_.kernel == AttentionKernel::turing || !device_info(device_).fast_bfloat16;
    const DType dtype = device_ == cpu ? float32 : in_float16 ? float16 : bfloat16;
    const auto draw = [&](bool requires_grad) { return randn(shape, {dtype, device_, requires_grad}); };
    return {draw(true), draw(true), draw(true), draw(false)};
  }

  static void forward_and_backward(const Tensors& x, const AttentionOptions& settings) {
    grad({attention(x[0], x[1], x[2], settings)}, {x[0], x[1], x[2]}, {.grad_outputs = {x[3]}});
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
    return median_ms(device_, std::ref(step), device_ == cuda ? 4 : 1, options_.rounds) / calls;
  }

  void measure(Row row, const Shape& shape, AttentionOptions settings, double share) const {
    settings.kernel = options_.kernel;
    const Tensors x = inputs(shape);
    const double first_call = seconds(device_, [&] { forward_and_backward(x, settings); });
    const double forward = time([&] { attention(x[0], x[1], x[2], settings); });
    const double backward = time([&] { forward_and_backward(x, settings); }) - forward;
    const double gflop = 4e-9 * static_cast<double>(shape.numel()) * static_cast<double>(shape[2]) * share;
    row.insert(row.begin(), {"peer", "flashgrad"});
    row.insert(row.end(), {{"shape", sizes_of(shape)},
                           {"fwd_ms", forward},
                           {"bwd_ms", backward},
                           {"fwd_tflops", gflop / forward},
                           {"bwd_tflops", 2.5 * gflop / backward},
                           {"first_call_s", first_call},
                           {"kernel", name(attention_kernel(x[0], x[1], x[2], settings))},
                           {"device", device_info(device_).name}});
    print(row, options_.json);
  }

  const Options& options_;
  Device device_;
};

}  // namespace

void run_attention(const Options& options) {
  const AttentionBenchmark benchmark(options);
  for (const std::string& suite : options.cases) {
    if (suite == "plain") benchmark.plain();
    if (suite == "variants") benchmark.variants();
    if (suite == "memory") benchmark.memory();
  }
}

}  // namespace flashgrad::bench
