// Custom CUDA kernels.
#include "testing.h"

namespace flashgrad::test {
namespace {

/// Each row's sum, times a factor, plus an offset. A warp takes a row.
CudaKernelOptions row_sums() {
  return {.name = "row_sums",
          .inputs = {"T x[rows, WIDTH]", "Real factor", "int offset"},
          .outputs = {"Real sums[rows]"},
          .body = R"(
            const int64_t row = blockIdx.x * WARPS + threadIdx.x / 32;
            Real sum = 0;
            for (int i = threadIdx.x % 32; row < rows && i < WIDTH; i += 32) sum += convert<Real>(x[row * WIDTH + i]);
            sum = warp_sum(sum);
            if (row < rows && threadIdx.x % 32 == 0) atomicAdd(sums + row, sum * factor + offset);)",
          .grid =
              [](const KernelConstants& n) {
                return KernelGrid{(n.at("rows") + n.at("WARPS") - 1) / n.at("WARPS"), 32 * n.at("WARPS")};
              },
          .candidates = {{{"WARPS", 1}}, {{"WARPS", 4}}, {{"WARPS", 32}}},
          .zeroes_outputs = true};
}

int64_t launches_of(const std::function<void()>& work) {
  const Profiler profiler;
  work();
  const std::vector<ProfileEntry> entries = profiler.entries();
  const auto found = std::ranges::find(entries, "row_sums", &ProfileEntry::name);
  return found == entries.end() ? 0 : found->calls;
}

TEST(OwnKernel, cuda_RunsOnAnyDtypeAndLayout) {
  FG_SKIP_WITHOUT_CUDA();
  CudaKernelOptions options = row_sums();
  options.candidates.clear();
  const CudaKernel kernel(options);
  for (const DType dtype : {bfloat16, float16, float64}) {
    const Tensor x = transpose(randn({40, 7}, {dtype, cuda}));
    const Tensor sums = kernel({x, 0.5, -3}, {{"WARPS", 2}})[0];
    EXPECT_EQ(sums.dtype(), dtype == float64 ? float64 : float32);
    EXPECT_TRUE(close(sums, sum(to(x, float64), 1) * 0.5 - 3, 1e-6));
    EXPECT_EQ(kernel({narrow(x, 0, 0, 0), 1, 0}, {{"WARPS", 2}})[0].numel(), 0);
  }
}

TEST(OwnKernel, cuda_IsTunedOnceForEachShapeAndCaptured) {
  FG_SKIP_WITHOUT_CUDA();
  // A name that no earlier run has left in the cache.
  const ScratchFolder unique;
  CudaKernelOptions options = row_sums();
  options.header = "// " + unique.path().string();
  options.candidates.pop_back();
  const CudaKernel kernel(options);
  const Tensor x = randn({9, 5}, {float32, cuda});
  EXPECT_GT(launches_of([&] { EXPECT_TRUE(close(kernel({x, 1, 0})[0], sum(x, 1), 1e-6)); }), 2);
  EXPECT_EQ(launches_of([&] { kernel({x, 2, 1}); }), 1);
  EXPECT_EQ(launches_of([&] { CudaKernel{options}({x, 1, 0}); }), 1) << "the choice is on the disk";
  EXPECT_GT(launches_of([&] { kernel({narrow(x, 0, 0, 3), 1, 0}); }), 2);

  CapturedStep step([&](const Tensor& rows) { return kernel({rows, 2, 0})[0]; });
  for (int i = 0; i < 4; ++i) {
    const Tensor rows = randn({6, 5}, {float32, cuda});
    EXPECT_TRUE(close(step(rows), 2 * sum(rows, 1), 1e-6));
  }
}

TEST(OwnKernel, cuda_AMistakeIsNamedByItsLine) {
  FG_SKIP_WITHOUT_CUDA();
  CudaKernelOptions options = row_sums();
  const Tensor x = zeros({2, 3}, {float32, cuda});
  options.body = "\n\n\n\n\n\nmissing();";
  EXPECT_TRUE(throws([&] { CudaKernel{options}({x, 1, 0}); }, {"missing", emulated() ? "row_sums:7" : "row_sums(7)"}));
  EXPECT_TRUE(throws([&] { CudaKernel{options}({clone(x).set_requires_grad(), 1, 0}); }, {"custom_op"}));
}

TEST(OwnKernel, WrongArgumentsAreNamedBeforeAnyLaunch) {
  const CudaKernel kernel(row_sums());
  const Tensor x = zeros({2, 3});
  EXPECT_TRUE(throws([&] { kernel({x, 1}); }, {"row_sums", "3 inputs, not 2"}));
  EXPECT_TRUE(throws([&] { kernel({1, 1, 0}); }, {"T x[rows, WIDTH]", "tensor"}));
  EXPECT_TRUE(throws([&] { kernel({x, x, 0}); }, {"Real factor", "number"}));
  EXPECT_TRUE(throws([&] { kernel({x, 1, 0.5}); }, {"int offset", "whole"}));
  EXPECT_TRUE(throws([&] { kernel({zeros({2}), 1, 0}); }, {"cannot have the shape [2]"}));
  EXPECT_TRUE(throws([&] { kernel({x, 1, 0}, {{"WIDTH", 4}}); }, {"[2, 3]", "WIDTH is 4"}));
  EXPECT_TRUE(throws([&] { kernel({to(x, int64), 1, 0}); }, {"floating", "int64"}));
  EXPECT_TRUE(throws([&] { kernel({x, 1, 0}); }, {"must be on cuda, not on cpu"}));
  for (const char* bad : {"x[n]", "half x[n]", "T x[n", "T x[n + 1]", "T x", "float two words"}) {
    CudaKernelOptions options = row_sums();
    options.inputs = {bad};
    EXPECT_TRUE(throws([&] { CudaKernel{options}; }, {bad, "declares neither"}));
  }
}

TEST(OwnKernel, cuda_ACandidateWithTooManyThreadsIsPassedOver) {
  FG_SKIP_WITHOUT_CUDA();
  CudaKernelOptions options = row_sums();
  const Tensor x = randn({9, 5}, {float32, cuda});
  options.candidates = {{{"WARPS", 1}}, {{"WARPS", 64}}};
  EXPECT_TRUE(close(CudaKernel(options)({x, 1, 0})[0], sum(x, 1), 1e-6));
  std::ranges::reverse(options.candidates);
  EXPECT_TRUE(throws([&] { CudaKernel{options}({x, 1, 0}); }, {"1024 threads", "2048"}));
}

// On a GPU a race may go either way, so there the kernel has its barrier.
TEST(OwnKernel, cuda_TuningHidesNoFaultFromTheEmulator) {
  FG_SKIP_WITHOUT_CUDA();
  // A header that no earlier run has left in the cache.
  const ScratchFolder unique;
  const Tensor x = randn({64}, {float32, cuda});
  const auto reversed = [&](const std::vector<int64_t>& faults) {
    CudaKernelOptions options = {.name = "reversal",
                                 .inputs = {"float x[64]"},
                                 .outputs = {"float y[64]"},
                                 .body = R"(
                                   __shared__ float held[64];
                                   held[threadIdx.x] = x[threadIdx.x];
                                   if (FAULT != 1) __syncthreads();
                                   y[threadIdx.x + (FAULT == 2)] = held[63 - threadIdx.x];)",
                                 .header = "// " + unique.path().string(),
                                 .grid = [](const KernelConstants&) {
                                   return KernelGrid{1, 64};
                                 }};
    for (const int64_t fault : faults) options.candidates.push_back({{"FAULT", fault}});
    return CudaKernel(options)({x})[0];
  };
  EXPECT_TRUE(same(reversed({0, 0}), flip(x, 0)));
  if (!emulated()) return;
  for (int run = 0; run < 2; ++run)
    EXPECT_TRUE(any(isnan(reversed({1}))).item<bool>()) << "an earlier run leaves nothing";
  EXPECT_TRUE(throws([&] { reversed({1, 0}); }, {"reversal", "candidates 0 and 1"}));
  EXPECT_TRUE(throws([&] { reversed({0, 1}); }, {"reversal", "candidates 0 and 1", "float y[64]"}));
  EXPECT_TRUE(throws([&] { reversed({0, 2}); }, {"reversal", "past the end"}));
}

}  // namespace
}  // namespace flashgrad::test
