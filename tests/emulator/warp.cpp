// The instructions of a single warp, with the register layouts of the PTX manual.
#include <cstring>

#include "block.h"
#include "fragments.h"
#include "memory.h"

namespace flashgrad::detail::emulator {
namespace {

template <class Operands>
class Lanes {
 public:
  explicit Lanes(const std::array<void*, lanes>& operands) : operands_(operands) {}
  Operands& operator[](int lane) const { return *static_cast<Operands*>(operands_[lane]); }

 private:
  const std::array<void*, lanes>& operands_;
};

/// Meets the other lanes, and has `Operands::run` fill in everyone's results.
template <class Operands>
Operands together(Operands mine) {
  static constexpr Collective instruction = {
      Operands::name, [](const std::array<void*, lanes>& all) { Operands::run(Lanes<Operands>(all)); }};
  meet(instruction, &mine);
  return mine;
}

struct Sync {
  static constexpr const char* name = "sync_warp";
  static void run(Lanes<Sync> /*warp*/) {}
};

struct Shuffle {
  static constexpr const char* name = "shuffle";
  uint64_t value;
  int source;
  uint64_t result = 0;

  static void run(Lanes<Shuffle> warp) {
    for (int lane = 0; lane < lanes; ++lane) warp[lane].result = warp[warp[lane].source & (lanes - 1)].value;
  }
};

struct Ballot {
  static constexpr const char* name = "ballot";
  uint32_t votes;

  static void run(Lanes<Ballot> warp) {
    uint32_t votes = 0;
    for (int lane = 0; lane < lanes; ++lane) votes |= warp[lane].votes << lane;
    for (int lane = 0; lane < lanes; ++lane) warp[lane].votes = votes;
  }
};

struct LoadMatrices {
  static constexpr const char* name = "ldmatrix";
  uint32_t* registers;
  const uint16_t* row;
  bool transposed;

  static void run(Lanes<LoadMatrices> warp) {
    for (int lane = 0; lane < lanes; ++lane) {
      const int major = lane / 4;
      const int minor = lane % 4 * 2;
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int i, int j) -> uint32_t { return warp[8 * matrix + i].row[j]; };
        warp[lane].registers[matrix] = warp[lane].transposed ? at(minor, major) | at(minor + 1, major) << 16
                                                             : at(major, minor) | at(major, minor + 1) << 16;
      }
    }
  }
};

struct StoreMatrices {
  static constexpr const char* name = "stmatrix";
  const uint32_t* registers;
  uint32_t* row;

  static void run(Lanes<StoreMatrices> warp) {
    for (int lane = 0; lane < lanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix)
        warp[8 * matrix + lane / 4].row[lane % 4] = warp[lane].registers[matrix];
    }
  }
};

struct Mma {
  static constexpr const char* name = "mma";
  DType dtype;
  float* d;
  const uint32_t* a;
  std::array<uint32_t, 2> b;

  static void run(Lanes<Mma> warp) {
    using Row = float __attribute__((vector_size(8 * sizeof(float))));
    const DType dtype = warp[0].dtype;
    float a[16][16];
    Row b[16];
    for (int lane = 0; lane < lanes; ++lane) {
      unpack_left(dtype, a, lane, warp[lane].a);
      for (int r = 0; r < 2; ++r) {
        b[lane % 4 * 2 + r * 8][lane / 4] = value_in(dtype, warp[lane].b[r], 0);
        b[lane % 4 * 2 + r * 8 + 1][lane / 4] = value_in(dtype, warp[lane].b[r], 1);
      }
    }
    Row result[16] = {};
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 16; ++i) result[i] += a[i][k] * b[k];
    }
    for (int lane = 0; lane < lanes; ++lane) {
      for (int e = 0; e < 4; ++e) warp[lane].d[e] += result[result_row(lane, e)][result_column(lane, e)];
    }
  }
};

struct Copy {
  static constexpr size_t bytes = 16;
  void* to;
  const void* from;  ///< null for zeros

  void operator()() const { from != nullptr ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes); }
};

Groups<Copy>& copies() {
  require_ampere("cp.async");
  auto& all = block_state<std::vector<Groups<Copy>>>();
  all.resize(running.threads);
  return all[running.thread];
}

}  // namespace

void sync_warp() { together(Sync{}); }
uint64_t shuffle(uint64_t value, int lane) { return together(Shuffle{value, lane}).result; }
uint32_t ballot(bool vote) { return together(Ballot{vote ? 1U : 0U}).votes; }

void load_matrices(uint32_t* registers, const void* row, bool transposed) {
  require_shared(row, 16, 16, LoadMatrices::name);
  together(LoadMatrices{registers, static_cast<const uint16_t*>(row), transposed});
}

void store_matrices(void* row, const uint32_t (&registers)[4]) {
  require_hopper(StoreMatrices::name);
  require_shared(row, 16, 16, StoreMatrices::name);
  together(StoreMatrices{registers, static_cast<uint32_t*>(row)});
}

void mma(DType dtype, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  require_ampere(Mma::name);
  together(Mma{dtype, d, a, {b0, b1}});
}

// Its registers are laid out as the first half of those of m16n8k16.
void mma_depth_8(float* d, uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1, 0, 0};
  together(Mma{float16, d, a, {b, 0}});
}

// The old bytes are lost at once and the new ones come as late as they may, so both kinds of race show.
void copy_async(void* shared, const void* global, bool valid) {
  require_shared(shared, Copy::bytes, Copy::bytes, "cp.async");
  if (valid) require_global(global, Copy::bytes, Copy::bytes, "cp.async");
  std::memset(shared, poison, Copy::bytes);
  copies().add({shared, valid ? global : nullptr});
}
void copy_async_commit() { copies().commit(); }
void copy_async_wait(int pending) { copies().finish(pending); }

}  // namespace flashgrad::detail::emulator
