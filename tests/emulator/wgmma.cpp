// Hopper's warpgroup matmuls. A thread only notes each one; the matmul runs when some thread waits for it and all
// 128 have committed it. Its operands in shared memory must not change in between.
#include <algorithm>
#include <cstring>
#include <deque>

#include "block.h"
#include "fragments.h"

namespace flashgrad::detail::emulator {
namespace {

constexpr int group_threads = 128;
constexpr int rows = 64;
constexpr int depth = 16;
constexpr int max_columns = 256;

/// A matrix in shared memory, of `extent` by `depth` elements, as a descriptor gives it.
class Operand {
 public:
  Operand(uint64_t descriptor, int extent, bool down)
      : start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        extent_(extent),
        down_(down) {
    if (descriptor >> 46 != 1U << 16) fault("wgmma: only the 128-byte swizzle, with no base offset, is modelled");
    require_shared(chunk(0, 0), 16, 16, "wgmma");
    require_shared(chunk(extent - (down ? 8 : 1), depth - (down ? 1 : 8)), 16, 16, "wgmma");
  }

  uint64_t checksum() const {
    uint64_t sum = 0;
    for_each_chunk([&](int /*outer*/, int /*inner*/, const uint16_t* values) {
      std::array<uint64_t, 2> words;
      std::memcpy(words.data(), values, sizeof words);
      sum = sum * 31 + words[0] + 3 * words[1];
    });
    return sum;
  }

  /// Calls visit(outer, inner, bits).
  template <class Visit>
  void for_each(Visit visit) const {
    for_each_chunk([&](int outer, int inner, const uint16_t* values) {
      for (int i = 0; i < 8; ++i) down_ ? visit(outer + i, inner, values[i]) : visit(outer, inner + i, values[i]);
    });
  }

 private:
  static uint32_t field(uint64_t descriptor, int first_bit) { return (descriptor >> first_bit & 0x3FFFU) << 4; }

  /// Eight lines of 128 bytes make a swizzled block. A line runs along the inner index, or if `down`, the outer one.
  const uint16_t* chunk(uint32_t outer, uint32_t inner) const {
    const uint32_t offset = down_ ? outer / 64 * leading_ + inner / 8 * stride_ + inner % 8 * 128 + outer % 64 * 2
                                  : outer / 8 * stride_ + outer % 8 * 128 + inner * 2;
    return reinterpret_cast<const uint16_t*>(shared_pointer(swizzled(start_ + offset, 128)));
  }

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (int outer = 0; outer < extent_; outer += down_ ? 8 : 1) {
      for (int inner = 0; inner < depth; inner += down_ ? 1 : 8) visit(outer, inner, chunk(outer, inner));
    }
  }

  uint32_t start_, leading_, stride_;
  int extent_;
  bool down_;
};

class PendingMatmul {
 public:
  explicit PendingMatmul(const WgmmaForm& form) : form_(form), checksum_(checksum()) {}

  void join(const WgmmaForm& form, int thread, float* d, const uint32_t* a) {
    if (!(form == form_)) fault("wgmma: the threads of a warpgroup disagree on a matmul");
    ++joined_;
    results_[thread] = d;
    if (a != nullptr) unpack_left(form.dtype, &left_[thread / lanes * 16], thread % lanes, a);
  }

  void run() {
    if (joined_ != group_threads) fault("wgmma: some threads of the warpgroup left a matmul out");
    if (checksum() != checksum_) fault("wgmma: an operand in shared memory changed while the matmul was in flight");
    if (form_.a != 0)
      left().for_each([&](int row, int k, uint16_t bits) { left_[row][k] = value_in(form_.dtype, bits, 0); });
    alignas(64) static float b[depth][max_columns];
    right().for_each([&](int column, int k, uint16_t bits) { b[k][column] = value_in(form_.dtype, bits, 0); });

    for (int row = 0; row < rows; ++row) {
      alignas(64) float sums[max_columns];
      for (int column = 0; column < form_.columns; ++column) {
        float sum = 0;
        for (int k = 0; k < depth; ++k) sum += left_[row][k] * b[k][column];
        sums[column] = sum;
      }
      deliver(row, sums);
    }
  }

 private:
  Operand left() const { return {form_.a, rows, form_.down_a}; }
  Operand right() const { return {form_.b, form_.columns, form_.down_b}; }
  uint64_t checksum() const { return right().checksum() + (form_.a != 0 ? left().checksum() : 0); }

  /// Four successive threads hold a row.
  void deliver(int row, const float* sums) const {
    for (int lane = row % 8 * 4; lane < row % 8 * 4 + 4; ++lane) {
      float* d = results_[row / 16 * lanes + lane];
      for (int e = row / 8 % 2 * 2; e < form_.columns / 2; e += 4) {
        const float* pair = sums + result_column(lane, e);
        for (int i = 0; i < 2; ++i) d[e + i] = form_.add ? d[e + i] + pair[i] : pair[i];
      }
    }
  }

  WgmmaForm form_;
  uint64_t checksum_;
  int joined_ = 0;
  std::array<float*, group_threads> results_;
  float left_[rows][depth];
};

class Warpgroup {
 public:
  void fence() { me().fenced = true; }

  void start(const WgmmaForm& form, float* d, const uint32_t* a) {
    if (!me().fenced) fault("wgmma: no fence since the last wait");
    std::deque<PendingMatmul>& matmuls = open_group().matmuls;
    if (me().started == matmuls.size()) matmuls.emplace_back(form);
    matmuls[me().started++].join(form, running.thread % group_threads, d, a);
  }

  void commit() {
    if (++open_group().commits == group_threads) waiters_.wake_all();
    ++me().committed;
    me().started = 0;
  }

  void wait(int pending) {
    me().fenced = false;
    while (finished_ < me().committed - pending) {
      if (groups_.front().commits < group_threads) {
        waiters_.join("wgmma_wait");
        continue;
      }
      for (PendingMatmul& matmul : groups_.front().matmuls) matmul.run();
      groups_.pop_front();
      ++finished_;
    }
  }

 private:
  struct Group {
    std::deque<PendingMatmul> matmuls;
    int commits = 0;
  };
  struct Thread {
    int committed = 0;
    size_t started = 0;  ///< matmuls since its last commit
    bool fenced = false;
  };

  Thread& me() { return threads_[running.thread % group_threads]; }

  Group& open_group() {
    const size_t index = me().committed - finished_;
    return index < groups_.size() ? groups_[index] : groups_.emplace_back();
  }

  std::array<Thread, group_threads> threads_;
  std::deque<Group> groups_;  ///< the unfinished ones
  int finished_ = 0;
  Waiters waiters_;
};

Warpgroup& warpgroup() {
  require_hopper("wgmma");
  return block_state<std::array<Warpgroup, max_threads / group_threads>>()[running.thread / group_threads];
}

}  // namespace

void wgmma(const WgmmaForm& form, float* d, const uint32_t* a) { warpgroup().start(form, d, a); }
void wgmma_fence() { warpgroup().fence(); }
void wgmma_commit() { warpgroup().commit(); }
void wgmma_wait(int pending) { warpgroup().wait(pending); }

}  // namespace flashgrad::detail::emulator
