// Compiled kernels and tuned choices on disk. Any number of processes may share the folder, and it may be deleted at
// any time.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace flashgrad::detail {

/// $FLASHGRAD_CACHE_DIR, or else flashgrad/ in the user's cache folder. Empty if there is neither.
std::filesystem::path kernel_cache_folder();

/// What `compile` gave for this key before, or else what it gives now. A damaged entry is replaced, and a folder that
/// cannot be written only costs time. Past $FLASHGRAD_CACHE_MB, the entries that were used longest ago go.
std::string cached_on_disk(const std::filesystem::path& folder, const std::string& key,
                           const std::function<std::string()>& compile);

/// Which of `count` candidates `choose` took for this question before, or else what it takes now. Any of them must be
/// right, so that a stale answer costs only speed. If `choose` gives nothing, that is the first, and is not remembered.
size_t remembered_choice(const std::filesystem::path& folder, const std::string& question, size_t count,
                         const std::function<std::optional<size_t>()>& choose);

}  // namespace flashgrad::detail
