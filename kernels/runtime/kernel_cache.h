// Compiled kernels on disk. Any number of processes may share the folder, and it may be deleted at any time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace flashgrad::detail {

/// $FLASHGRAD_CACHE_DIR, or else flashgrad/ in the user's cache folder. Empty if there is neither.
std::filesystem::path kernel_cache_folder();

/// What `compile` gave for this key before, or else what it gives now. A damaged entry is replaced, and a folder that
/// cannot be written only costs time.
std::string cached_on_disk(const std::filesystem::path& folder, const std::string& key,
                           const std::function<std::string()>& compile);

/// FNV-1a.
constexpr uint64_t hash_bytes(std::string_view bytes, uint64_t hash = 0xCBF29CE484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace flashgrad::detail
