// Compiled kernels and tuned choices on disk. Any number of processes may share the folder, and it may be deleted at
// any time.
//
// A kernel is keyed by its source, flashgrad's kernel headers, the compiler's version and the GPU's architecture. A
// matmul's algorithm is keyed by the GPU, cuBLASLt's version, and the shapes, layouts and dtypes. Each entry carries a
// format version and a checksum.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace flashgrad::detail {

/// $FLASHGRAD_CACHE_DIR, or else flashgrad/ in the user's cache folder. Empty if there is neither.
std::filesystem::path kernel_cache_folder();

/// Returns the cached result for this key, or else calls `compile` and caches that. A damaged entry is replaced, and a
/// folder that cannot be written only costs time. Past $FLASHGRAD_CACHE_MB, the least recently used entries go.
std::string cached_on_disk(const std::filesystem::path& folder, const std::string& key,
                           const std::function<std::string()>& compile);

/// Returns the cached choice among `count` candidates for this question, or else calls `choose` and caches that. Every
/// candidate must be correct, so that a stale answer costs only speed. If `choose` gives nothing, this returns 0 and
/// caches nothing.
size_t remembered_choice(const std::filesystem::path& folder, const std::string& question, size_t count,
                         const std::function<std::optional<size_t>()>& choose);

}  // namespace flashgrad::detail
