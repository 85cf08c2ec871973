// Compiles the ready-made variants with the real NVRTC, which needs a toolkit and no GPU.
#include "testing.h"

#ifdef FLASHGRAD_HAS_NVRTC

#include <flashgrad/kernels/check.h>
#include <flashgrad/kernels/cuda/attention/source.h>
#include <flashgrad/kernels/cuda/driver/nvrtc.h>
#include <flashgrad/kernels/cuda/recurrent/source.h>
#include <flashgrad/ops/tracing.h>

#include <ctime>
#include <iostream>
#include <regex>

#include "../../examples/own_kernel/sigmoid_attention.h"

namespace flashgrad::test {
namespace {

using detail::cuda::flash::KernelSource;
using detail::cuda::flash::SharedBudget;

constexpr int64_t heads = 16;
constexpr int64_t length = 512;

Tensor learned(const Shape& shape) { return zeros(shape, {.requires_grad = true}); }

struct Build {
  const char* name;
  int capability;
  KernelSource kernels;
  Variant (*variant)();
};

std::ostream& operator<<(std::ostream& out, const Build& build) { return out << build.name; }

KernelSource tensor_core(int size, DType dtype = bfloat16) {
  return tensor_core_source(dtype, size, size > 64 ? SharedBudget::large : SharedBudget::usual);
}
KernelSource turing(int size) { return tensor_core_source(float16, size, SharedBudget::turing); }
KernelSource hopper(int size, DType dtype = bfloat16, bool drops = false, bool mask_bits = false) {
  return detail::cuda::flash::hopper_source(dtype, size, drops, mask_bits);
}

// Between them, these three hold every ready-made variant.
Variant fixed_scores() { return variants::alibi(heads) & variants::soft_cap(30) & variants::sliding_window(100); }
Variant masks() {
  return (variants::documents(zeros({length}, {int64})) & variants::causal() &
          variants::key_padding(ones({1, length}, {boolean}))) |
         variants::prefix_lm(10);
}
Variant learned_scores() {
  return variants::relative_bias(learned({heads, 33})) & variants::dense_bias(learned({length, length}));
}

std::vector<Build> builds() {
  const KernelSource simple = {"simple", "SimpleForward<float, Variant>", "SimpleBackward<float, Variant>"};
  return {
      {"simple_75", 75, simple, [] { return fixed_scores() & masks() & learned_scores(); }},
      {"tensor_core_80_fixed_scores", 80, tensor_core(128), fixed_scores},
      {"tensor_core_80_learned_scores", 80, tensor_core(64), learned_scores},
      {"tensor_core_80_float16", 80, tensor_core(64, float16), learned_scores},
      {"tensor_core_80_masks", 80, tensor_core(256), masks},
      {"hopper_fixed_scores", 90, hopper(128), fixed_scores},
      {"hopper_masks", 90, hopper(64, bfloat16, false, true), masks},
      {"hopper_float16", 90, hopper(64, float16, true), masks},
      {"hopper_learned_scores", 90, hopper(128), learned_scores},
      {"hopper_soft_cap", 90, hopper(128), [] { return variants::soft_cap(30) & variants::causal(); }},
  };
}

using Nvrtc = testing::TestWithParam<Build>;

TEST_P(Nvrtc, CompilesWithoutWarnings) {
  const Build& build = GetParam();
  const detail::TracedVariant traced({.variant = build.variant()}, {1, heads, length, length});
  const auto bound = detail::bind_variant(traced, {1, heads, length, length}, float32, cpu);

  const std::clock_t start = std::clock();
  const auto compiled = detail::cuda::nvrtc::compile(source_text(build.kernels, &bound.variant), build.capability);
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  std::cout << compiled.log << "compiled in " << seconds << " s of processor time\n";

  for (const char* symbol : {"attention_forward", "attention_backward", "attention_mask_map"}) {
    EXPECT_NE(compiled.binary.find(symbol), std::string::npos) << symbol;
  }
  for (const char* trouble : {"warning", "Performance Loss"}) {
    EXPECT_EQ(compiled.log.find(trouble), std::string::npos) << trouble;
  }
}

void expect_clean_build(const std::string& source, int capability) {
  const std::string log = detail::cuda::nvrtc::compile(source, capability).log;
  EXPECT_EQ(log.find("warning"), std::string::npos) << log;
  EXPECT_NE(log.find(" 0 bytes spill stores"), std::string::npos) << log;
  EXPECT_FALSE(std::regex_search(log, std::regex(" [1-9][0-9]* bytes spill"))) << log;
}

TEST(NvrtcOnce, FitsTuringsKernelsInItsRegisters) {
  for (const int size : {32, 64, 128}) expect_clean_build(source_text(turing(size), nullptr), 75);
  const detail::TracedVariant traced({.variant = fixed_scores() & masks()}, {1, heads, length, length});
  const auto bound = detail::bind_variant(traced, {1, heads, length, length}, float32, cpu);
  expect_clean_build(source_text(turing(64), &bound.variant), 75);
}

TEST(NvrtcOnce, CompilesDecodingWithVariants) {
  const detail::TracedVariant traced({.variant = fixed_scores() & masks()}, {1, heads, 1, length});
  const auto bound = detail::bind_variant(traced, {1, heads, 1, length}, float32, cpu);
  expect_clean_build(detail::cuda::flash::split_keys_source(bfloat16, bound.variant), 90);
}

TEST(NvrtcOnce, CompilesLinearAttentionInFloat16) {
  const auto compiled = detail::cuda::nvrtc::compile(detail::cuda::chunked::source_text(float16, 1), 80);
  EXPECT_EQ(compiled.log.find("warning"), std::string::npos) << compiled.log;
  for (const char* symbol : {"fill_tables", "carry_state", "carry_gradient", "find_gradients"}) {
    EXPECT_NE(compiled.binary.find(symbol), std::string::npos) << symbol;
  }
}

TEST(NvrtcOnce, CompilesTheExamplesKernelsAndNamesAUsersLine) {
  const Tensor x = zeros({1, 1, 8, 32}, {bfloat16});
  for (const std::string& source : sigmoid_attention::forward.sources({x, x, x, 1, 0})) expect_clean_build(source, 75);
  for (const CudaKernel* kernel : {&sigmoid_attention::backward_dq, &sigmoid_attention::backward_dkv}) {
    expect_clean_build(kernel->sources({x, x, x, x, 1, 0})[0], 90);
  }
  const CudaKernel broken({.name = "broken",
                           .outputs = {"float y[1]"},
                           .body = "y[0] = warp_sum(expf(1));\n\nmissing();",
                           .grid = [](auto&) { return KernelGrid{}; }});
  EXPECT_TRUE(
      throws([&] { detail::cuda::nvrtc::compile(broken.sources({})[0], 80); }, {"broken(3)", "missing", "1 error"}));
}

INSTANTIATE_TEST_SUITE_P(, Nvrtc, testing::ValuesIn(builds()), testing::PrintToStringParamName());

}  // namespace
}  // namespace flashgrad::test

#else

TEST(Nvrtc, CompilesWithoutWarnings) { GTEST_SKIP() << "no CUDA toolkit was found"; }

#endif
