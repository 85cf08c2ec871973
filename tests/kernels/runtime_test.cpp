// Memory, the kernel cache and the profiler.
#include <flashgrad/kernels/runtime/kernel_cache.h>

#include <atomic>
#include <set>
#include <thread>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Memory);

TEST_P(Memory, CountsWhatTensorsHold) {
  empty_cache(device());
  reset_peak_memory(device());
  const MemoryStats before = memory_stats(device());
  for (int i = 0; i < 3; ++i) {
    const Tensor x = empty({1 << 20}, on());
    EXPECT_EQ(memory_stats(device()).used_bytes, before.used_bytes + (4 << 20));
  }
  const MemoryStats after = memory_stats(device());
  EXPECT_EQ(after.used_bytes, before.used_bytes);
  EXPECT_EQ(after.peak_bytes, before.used_bytes + (4 << 20));
  EXPECT_LE(after.reserved_bytes, before.reserved_bytes + (4 << 20));
  empty_cache(device());
  EXPECT_EQ(memory_stats(device()).reserved_bytes, before.reserved_bytes);
}

TEST_P(Memory, ThreadsShareTheAllocator) {
  const int64_t before = memory_stats(device()).used_bytes;
  std::atomic<int> right = 0;
  const auto work = [&](int value) {
    for (int i = 0; i < 20; ++i) right += static_cast<int>(sum(full({100}, value, on())).item() == 100 * value);
  };
  std::thread other(work, 1);
  work(2);
  other.join();
  EXPECT_EQ(right, 40);
  EXPECT_EQ(memory_stats(device()).used_bytes, before);
}

TEST(CpuMemory, TheBlockReleasedLastIsReusedFirst) {
  if (sanitized) GTEST_SKIP() << "nothing is cached under AddressSanitizer";
  Tensor first = empty({1000});
  Tensor second = empty({1000});
  const float* warmest = first.span<float>().data();
  second = {};
  first = {};
  EXPECT_EQ(empty({1000}).span<float>().data(), warmest);
}

TEST(CpuMemory, SizesThatAreNoLongerAskedForDoNotPileUp) {
  empty_cache(cpu);
  reset_peak_memory(cpu);
  for (int64_t mebibytes = 1; mebibytes <= 64; ++mebibytes) {
    empty({mebibytes << 20}, {uint8});
    const MemoryStats stats = memory_stats(cpu);
    EXPECT_LE(stats.reserved_bytes, stats.peak_bytes * 3 / 2 + (64 << 20));
  }
}

// The devices share an allocator's code, but a graph's pool must hold none of the host's blocks.
TEST(GpuMemory, ARecordingLeavesHostMemoryAlone_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor x = ones({1000}, {.device = cuda});
  CapturedStep step(
      [&] {
        empty({1000});
        return x + x;
      },
      {cuda});
  empty_cache(cpu);
  const int64_t before = memory_stats(cpu).reserved_bytes;
  for (int i = 0; i < 3; ++i) step();
  empty_cache(cpu);
  EXPECT_EQ(memory_stats(cpu).reserved_bytes, before);
  EXPECT_EQ(sum(step()).item(), 2000);
}

TEST(GpuMemory, RefusalSaysWhatWasAskedForAndHeld_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  const Tensor held = ones({3}, {.device = cuda});
  const auto too_much = [] { empty({int64_t{1} << 40}, {.device = cuda}); };
  EXPECT_THROW(too_much(), OutOfMemory);
  EXPECT_TRUE(throws(too_much, {"out of memory", "asked for 4", "TiB", "tensors hold", device_info(cuda).name}));
  EXPECT_EQ(sum(held).item(), 3);
}

class KernelCache : public testing::Test {
 protected:
  std::string get(const std::string& key) {
    return detail::cached_on_disk(folder / "cache", key, [&] {
      ++compilations;
      return binary_of(key);
    });
  }
  static std::string binary_of(const std::string& key) { return std::string("\0\n\xFF", 3) + key; }
  std::filesystem::path entry() const { return std::filesystem::directory_iterator(folder / "cache")->path(); }

  ScratchFolder folder;
  std::atomic<int> compilations = 0;
};

TEST_F(KernelCache, CompilesEachKeyOnce) {
  for (const char* key : {"a", "b", "a", "b"}) EXPECT_EQ(get(key), binary_of(key));
  EXPECT_EQ(compilations, 2);
}

TEST_F(KernelCache, ReplacesAnEntryThatIsDamagedAnywhere) {
  get("key");
  const std::string whole = read_file(entry());
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      write_file(entry(), damaged);
      EXPECT_EQ(get("key"), binary_of("key"));
      EXPECT_EQ(read_file(entry()), whole);
    }
  }
}

TEST_F(KernelCache, WorksWithoutAFolder) {
  write_file(folder / "cache", "a file is in the way");
  EXPECT_EQ(get("key"), binary_of("key"));
  EXPECT_EQ(read_file(folder / "cache"), "a file is in the way");
}

TEST_F(KernelCache, WritersMayRace) {
  const auto work = [&] {
    for (int i = 0; i < 50; ++i) EXPECT_EQ(get(std::to_string(i)), binary_of(std::to_string(i)));
  };
  std::thread other(work);
  work();
  other.join();
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "cache"), {}), 50);
}

FG_DEVICE_SUITE(Profile);

ProfileEntry entry_named(const Profiler& profiler, const std::string& name) {
  for (const ProfileEntry& entry : profiler.entries()) {
    if (entry.name == name) return entry;
  }
  return {};
}

TEST_P(Profile, CountsTheWorkOfACapturedStep) {
  const Tensor a = ones({8, 16}, on());
  const Tensor b = ones({16, 32}, on());
  const Tensor row = ones({32}, on());
  CapturedStep step([&] { return matmul(a, b) + row; }, {device()});
  step();
  step();

  const Profiler profiler;
  for (int i = 0; i < 3; ++i) step();
  const ProfileEntry multiplied = entry_named(profiler, "matmul float32 [8 x 16] [16 x 32]");
  EXPECT_EQ(multiplied.device, device());
  EXPECT_EQ(multiplied.calls, 3);
  EXPECT_EQ(multiplied.flops, 3 * 2 * 8 * 16 * 32);
  EXPECT_EQ(multiplied.bytes, 3 * 4 * (8 * 16 + 16 * 32 + 8 * 32));
  EXPECT_GT(multiplied.seconds, 0);
  EXPECT_EQ(entry_named(profiler, "add float32").bytes, 3 * 4 * (2 * 8 * 32 + 32));
  for (const char* part : {"matmul float32", "GFLOP/s", "GB/s", "total", "100.0%"}) {
    EXPECT_NE(profiler.table(3).find(part), std::string::npos) << part;
  }
  EXPECT_TRUE(throws([&] { profiler.table(0); }, {"steps", "0"}));
}

TEST_P(Profile, NamesTheOpThatTheProgramCalled) {
  const Tensor x = ones({4, 3}, on(float32, true)), incoming = ones({4}, on());
  const Profiler profiler;
  grad({var(x, 1)}, {x}, {.grad_outputs = {incoming}});
  std::set<std::string> callers;
  for (const ProfileEntry& entry : profiler.entries_by_op()) callers.insert(entry.name.substr(0, entry.name.find(':')));
  callers.erase("summing gradients");
  EXPECT_EQ(callers, (std::set<std::string>{"var", "var backward"}));
}

TEST_P(Profile, TheNewestProfilerCounts) {
  const Tensor x = ones({4}, on());
  const Profiler outer;
  {
    const Profiler inner;
    exp(x);
    EXPECT_EQ(entry_named(inner, "exp float32").calls, 1);
  }
  tanh(x);
  EXPECT_EQ(outer.entries().size(), 1);
  EXPECT_EQ(entry_named(outer, "tanh float32").calls, 1);
}

}  // namespace
}  // namespace flashgrad::test
