#include <cmath>
#include <set>

#include "cuda/tensor_cores.h"
#include "fixture.h"

namespace flashgrad::detail::cuda {
namespace {

TEST_F(Emulator, FreshMemoryIsPoison) {
  const DeviceArray<float> out(2);
  EXPECT_TRUE(std::isnan(out[1]));
  run<1>([&] { shared_memory<float>() = 1; }, 4);
  run<1>([&] { out[0] = shared_memory<float>(); }, 4);
  EXPECT_TRUE(std::isnan(out[0]));
}

TEST_F(Emulator, CatchesAccessesOutsideMemory) {
  const DeviceArray<float> a(64);
  const DeviceArray<float> b(64);
  EXPECT_TRUE(faults<65>("probe wrote past the end", [&] { a[thread_index()] = b[thread_index()]; }));
  EXPECT_TRUE(faults<1>("before the start", [&] { *(a.data() - 1) = 0; }));
  EXPECT_TRUE(faults<1>("outside every allocation", [&] { atomic_add(&a[64], 1.0F); }));
  EXPECT_TRUE(faults<1>(
      "shared memory", [] { (&shared_memory<float>())[4] = 0; }, 16));
  EXPECT_TRUE(reports("outside every allocation", [&] { driver::fill_zero(a.data(), 257); }));
  EXPECT_DEATH(run<1>([&] { a[512] = 0; }), "probe touched memory");
}

TEST_F(Emulator, CatchesMisalignedAccesses) {
  struct alignas(16) Four {
    float values[4];
  };
  const DeviceArray<float> a(16);
  EXPECT_TRUE(faults<1>("misaligned", [&] { *reinterpret_cast<Four*>(&a[1]) = Four{}; }));
  EXPECT_TRUE(faults<1>(
      "not aligned", [&] { copy_async(&shared_memory<Four>(), &a[2], true); }, 16));
}

TEST_F(Emulator, KeepsToTheGpusLimits) {
  const auto nothing = [] {};
  EXPECT_TRUE(faults<1056>("1056 threads", nothing));
  EXPECT_TRUE(reports("2147483648 blocks", [&] { run<1>(nothing, 0, int64_t{1} << 31); }));
  EXPECT_EQ(driver::allocate(size_t{1} << 40), nullptr);
  for (const auto& [gpu, kib] : {std::pair{"9.0", size_t{227}}, {"8.6", 99}, {"7.5", 64}}) {
    emulator::gpu() = emulator::gpu_of(gpu);
    run<1>(nothing, kib * 1024);
    EXPECT_TRUE(faults<1>("shared memory", nothing, kib * 1024 + 1));
  }
  EXPECT_TRUE(faults<1>("lacks this instruction", [] { copy_async_commit(); }));
}

TEST_F(Emulator, ReportsDeadlockAndDivergence) {
  EXPECT_TRUE(faults<32>("wait at sync_block; 31 threads", [] { thread_index() == 7 ? sync_block() : sync_warp(); }));
  EXPECT_TRUE(faults<32>("other lanes", [] { thread_index() == 7 ? ballot(true) : shuffle(1U, 0); }));
}

TEST_F(Emulator, MissingBarrierGivesWrongResults) {
  const DeviceArray<int> sum(1);
  for (const bool barrier : {true, false}) {
    sum[0] = 0;
    run<64>(
        [&] {
          auto& values = shared_memory<int[64]>();
          values[thread_index()] = 1;
          barrier ? sync_block() : sync_warp();
          atomic_add(sum.data(), values[63 - thread_index()]);
        },
        256);
    EXPECT_EQ(sum[0] == 64, barrier);
  }
}

TEST_F(Emulator, OrderOfThreadsAndBlocksVaries) {
  const DeviceArray<int> last(2);
  std::set<int> warps;
  std::set<int> blocks;
  for (int i = 0; i < 40; ++i) {
    run<128>([&] { last[0] = thread_index() / warp_size, last[1] = block_index(); }, 0, 4);
    warps.insert(last[0]);
    blocks.insert(last[1]);
  }
  EXPECT_EQ(warps.size(), 4U);
  EXPECT_EQ(blocks.size(), 4U);
}

TEST_F(Emulator, AsynchronousCopyLandsOnlyWhenWaitedFor) {
  const DeviceArray<float> data(8);
  data[0] = 5;
  run<1>(
      [&] {
        auto& tile = shared_memory<float[8]>();
        tile[0] = tile[4] = 1;
        copy_async(&tile[0], data.data(), true);
        copy_async_commit();
        copy_async(&tile[4], nullptr, false);
        copy_async_commit();
        data[4] = tile[0];
        copy_async_wait<1>();
        data[5] = tile[0];
        data[6] = tile[4];
        copy_async_wait<0>();
        data[7] = tile[4];
      },
      32);
  EXPECT_TRUE(std::isnan(data[4]) && std::isnan(data[6]));
  EXPECT_EQ(data[5], 5);
  EXPECT_EQ(data[7], 0);
}

template <class Cores>
void expect_matmul() {
  using Half = typename Cores::Half;
  const auto a = [](int i, int k) { return static_cast<float>((i * 7 + k * 3) % 11); };
  const auto b = [](int k, int j) { return static_cast<float>((k * 5 + j) % 13); };
  const DeviceArray<float> out(128);
  run<32>(
      [&] {
        auto& tiles = shared_memory<Half[2][16][16]>();
        const int lane = thread_index();
        for (int i = lane; i < 256; i += warp_size) {
          tiles[0][i / 16][i % 16] = Half(a(i / 16, i % 16));
          tiles[1][i / 16][i % 16] = Half(b(i / 16, i % 16));
        }
        sync_warp();
        uint32_t left[4];
        uint32_t right[4];
        load_matrices(left, &tiles[0][lane % 16][lane & 16 ? 8 : 0]);
        load_matrices_transposed(right, &tiles[1][lane % 16][0]);
        float d[4] = {1, 1, 1, 1};
        Cores::multiply_add(d, left, right[0], right[1]);
        for (int e = 0; e < 4; ++e) out[(lane / 4 + e / 2 * 8) * 8 + lane % 4 * 2 + e % 2] = d[e];
      },
      1024);
  for (int i = 0; i < 128; ++i) {
    float expected = 1;
    for (int k = 0; k < 16; ++k) expected += a(i / 8, k) * b(k, i % 8);
    ASSERT_EQ(out[i], expected) << i;
  }
}

TEST_F(Emulator, TensorCoresComputeAMatmul) {
  expect_matmul<Ampere<BFloat16>>();
  expect_matmul<Ampere<Float16>>();
  expect_matmul<Turing>();
}

TEST_F(Emulator, GraphReplaysArgumentsByValueAndRefusesToWait) {
  const DeviceArray<int> total(1);
  total[0] = 0;
  int step = 3;
  const auto graph = driver::record([&] { run<1>([&total, step] { total[0] += step; }); });
  step = 100;
  EXPECT_EQ(total[0], 0);
  graph->launch();
  graph->launch();
  EXPECT_EQ(total[0], 6);
  EXPECT_TRUE(reports("cannot record", [&] { driver::record([&] { driver::download(&step, total.data(), 4); }); }));
  EXPECT_TRUE(reports("cannot record", [] { driver::record(driver::synchronize); }));
}

TEST_F(Emulator, CompilesSourceWithoutStandardHeaders) {
  const std::string source = R"(
    #include "cuda/platform.h"
    using namespace flashgrad::detail::cuda;
    struct Reverse : KernelOf<32> {
      int* out;
      FG_DEVICE void operator()() const { out[thread_index()] = shuffle_xor(thread_index(), 31); }
    };
    FG_EXPORT_KERNEL(reverse, Reverse))";
  const DeviceArray<int> out(32);
  int* const kernel = out.data();
  driver::launch(driver::load(driver::compile(source), {"reverse"})[0], {"reverse", 1, 32}, &kernel, sizeof kernel);
  EXPECT_EQ(out[1], 30);
  EXPECT_TRUE(reports("cstdint", [] { driver::compile("#include <cstdint>"); }));
}

}  // namespace
}  // namespace flashgrad::detail::cuda
