// The host must wait for a GPU to learn the count anyway, so it builds the list too, for every device.
#include <bit>
#include <cstring>

#include "../kernels/runtime/capture.h"
#include "arithmetic.h"
#include "indexing.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

constexpr int64_t word_bits = 64;

/// One bit for each of 64 bools.
uint64_t word_of(const bool* flags) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t word = 0;
  for (int first = 0; first < word_bits; first += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, flags + first, sizeof eight);
    // The multiplication moves the low bit of byte i to bit 56 + i.
    word |= (eight * 0x0102040810204080 >> 56) << first;
  }
  return word;
}

std::vector<uint64_t> words_of(const bool* flags, int64_t count) {
  std::vector<uint64_t> words(count / word_bits + 1);
  for (int64_t i = 0; i < count / word_bits; ++i) words[i] = word_of(flags + i * word_bits);
  std::array<bool, word_bits> rest = {};
  std::copy_n(flags + count - count % word_bits, count % word_bits, rest.begin());
  words.back() = word_of(rest.data());
  return words;
}

/// Writes the position in `shape` of each bit that is set.
void list_positions(const std::vector<uint64_t>& words, const Shape shape, int64_t* out) {
  // Multiplying by the reciprocal is quicker than dividing, and is exact for any count that fits in memory.
  std::array<double, Shape::max_rank> reciprocals = {};
  for (int d = 0; d < shape.size(); ++d) reciprocals[d] = 1 / static_cast<double>(shape[d]);
  for (int64_t i = 0; i < std::ssize(words); ++i) {
    for (uint64_t bits = words[i]; bits != 0; bits &= bits - 1, out += shape.size()) {
      int64_t flat = i * word_bits + std::countr_zero(bits);
      for (int d = shape.size() - 1; d > 0; --d) {
        const double quotient = (static_cast<double>(flat) + 0.5) * reciprocals[d];
        out[d] = flat - static_cast<int64_t>(quotient) * shape[d];
        flat = static_cast<int64_t>(quotient);
      }
      out[0] = flat;
    }
  }
}

}  // namespace

Tensor nonzero(const Tensor& x) {
  FG_OP;
  check_not_capturing("nonzero");
  const Tensor mask = dense(to(x.dtype() == boolean ? x : x != 0, Device::cpu));
  const std::vector<uint64_t> words = words_of(view_of(mask).as<bool>(), mask.numel());
  int64_t count = 0;
  for (const uint64_t word : words) count += std::popcount(word);
  const Tensor positions = allocate({count, x.dim()}, int64, Device::cpu);
  if (positions.numel() > 0) list_positions(words, x.shape(), view_of(positions).as<int64_t>());
  return to(positions, x.device());
}

}  // namespace flashgrad
