#include <cmath>

#include "fixture.h"

namespace flashgrad::detail::cuda {
namespace {

struct Shared {
  alignas(1024) BFloat16 tile[64][64];
  alignas(1024) float values[4];
  Barrier full;
};

Shared& shared() { return shared_memory<Shared>(); }

/// The tile's first 16 columns.
uint64_t descriptor() { return shared_address(shared().tile) >> 4 | uint64_t{1024 / 16} << 32 | uint64_t{1} << 62; }

void fill_tile_with_ones() {
  for (int i = thread_index(); i < 64 * 64; i += 128) shared().tile[i / 64][i % 64] = BFloat16(1);
  sync_block();
}

TEST_F(Emulator, TensorLoadSwizzlesPadsAndLandsOnlyWhenWaitedFor) {
  const DeviceArray<BFloat16> matrix(120);
  for (int i = 0; i < 120; ++i) matrix[i] = BFloat16(static_cast<float>(i));
  TensorMap map;
  driver::tensor_map(map, {matrix.data(), bfloat16, {1, 1, 3, 40}, {0, 0, 40, 1}}, 64, 64);
  const DeviceArray<float> seen(4);
  const auto load = [&] {
    barrier_init(shared().full, 1);
    barrier_expect(shared().full, sizeof shared().tile);
    tensor_load(shared().tile, map, 0, 0, 0, 0, shared().full);
  };
  run<1>(
      [&] {
        shared().tile[0][0] = BFloat16(1);
        load();
        seen[0] = shared().tile[0][0];
        barrier_wait(shared().full, 0);
        seen[1] = shared().tile[2][(1 ^ 2) * 8 + 5];
        seen[2] = shared().tile[0][40];
        seen[3] = shared().tile[3][0];
      },
      sizeof(Shared));
  EXPECT_TRUE(std::isnan(seen[0]));
  EXPECT_EQ(seen[1], 2 * 40 + 8 + 5);
  EXPECT_EQ(seen[2], 0);
  EXPECT_EQ(seen[3], 0);
  EXPECT_TRUE(faults<1>("nobody has waited", load, sizeof(Shared)));
  EXPECT_TRUE(reports("16 bytes", [&] {
    driver::tensor_map(map, {matrix.data(), bfloat16, {1, 1, 3, 36}, {0, 0, 36, 1}}, 64, 64);
  }));
}

TEST_F(Emulator, BarrierThatExpectsTooManyBytesDeadlocks) {
  const DeviceArray<float> source(4);
  const auto body = [&] {
    barrier_init(shared().full, 1);
    barrier_expect(shared().full, 32);
    bulk_load(shared().values, source.data(), 16, shared().full);
    barrier_wait(shared().full, 0);
  };
  EXPECT_TRUE(faults<1>("deadlock", body, sizeof(Shared)));
  emulator::gpu() = emulator::gpu_of("8.6");
  EXPECT_TRUE(faults<1>("lacks this instruction", body, sizeof(Shared)));
}

TEST_F(Emulator, StoreReadsSharedMemoryOnlyWhenWaitedFor) {
  const DeviceArray<BFloat16> stored(8);
  TensorMap map;
  driver::tensor_map(map, {stored.data(), bfloat16, {1, 1, 1, 8}, {0, 0, 0, 1}}, 1, 64);
  const auto store = [&] {
    auto& first = shared_memory<BFloat16>();
    first = BFloat16(1.0F);
    tensor_store(&first, map, 0, 0, 0, 0);
    bulk_commit();
    bulk_wait_read<1>();
    first = BFloat16(2.0F);
  };
  run<1>([&] { store(), bulk_wait_read(); }, sizeof(Shared));
  EXPECT_EQ(static_cast<float>(stored[0]), 2);
  EXPECT_TRUE(faults<1>("before a store has read", store, sizeof(Shared)));
}

TEST_F(Emulator, WgmmaResultArrivesOnlyWhenWaitedFor) {
  const DeviceArray<float> totals(2);
  totals[0] = totals[1] = 0;
  run<128>(
      [&] {
        fill_tile_with_ones();
        float d[32] = {};
        wgmma_fence();
        wgmma<BFloat16, false, false>(d, descriptor(), descriptor(), true);
        wgmma_commit();
        wgmma_wait<1>();
        atomic_add(&totals[0], d[31]);
        wgmma_wait<0>();
        atomic_add(&totals[1], d[31]);
      },
      sizeof(Shared));
  EXPECT_EQ(totals[0], 0);
  EXPECT_EQ(totals[1], 128 * 16);
}

TEST_F(Emulator, CatchesMisusedWgmma) {
  const auto multiply = [](bool fence, bool overwrite) {
    return [=] {
      fill_tile_with_ones();
      float d[32];
      if (fence) wgmma_fence();
      wgmma<BFloat16, false, false>(d, descriptor(), descriptor(), false);
      wgmma_commit();
      if (overwrite) shared().tile[0][0] = BFloat16(2);
      wgmma_wait<0>();
    };
  };
  EXPECT_TRUE(faults<128>("no fence", multiply(false, false), sizeof(Shared)));
  EXPECT_TRUE(faults<128>("in flight", multiply(true, true), sizeof(Shared)));
  EXPECT_TRUE(faults<64>("deadlock", [] { sync_named(1, 96); }));
}

}  // namespace
}  // namespace flashgrad::detail::cuda
