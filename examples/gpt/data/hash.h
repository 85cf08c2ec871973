// Hashes that are the same on every machine, as stored ones must be.
#pragma once

#include <cstdint>
#include <string_view>

namespace flashgrad::gpt::detail {

/// FNV-1a, over symbols of any size.
struct Hash {
  uint64_t value = 0xCBF29CE484222325;
  void add(uint64_t symbol) { value = (value ^ symbol) * 0x100000001B3; }
  void add_bytes(std::string_view bytes) {
    for (const unsigned char byte : bytes) add(byte);
  }
};

/// SplitMix64's step, after which neighbouring numbers are unrelated.
constexpr uint64_t scrambled(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace flashgrad::gpt::detail
