#include "kernel_cache.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "../check.h"

namespace flashgrad::detail {
namespace {

namespace fs = std::filesystem;

// An entry is this line, the whole key, the binary, and a checksum of all three.
std::string entry_start(const std::string& key) { return message("flashgrad kernel 1 {}\n{}", key.size(), key); }

constexpr size_t digest_size = 16;
// Another standard library may hash differently. That costs only a miss, since an entry holds its whole key.
std::string digest(std::string_view bytes) { return message("{:016x}", std::hash<std::string_view>()(bytes)); }

// Empty for an entry that is missing, damaged, or of another key or format.
std::string read_entry(const fs::path& path, const std::string& start) {
  std::ostringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = file.str();
  if (entry.size() < start.size() + digest_size || !entry.starts_with(start)) return {};
  const std::string_view checked(entry.data(), entry.size() - digest_size);
  return entry.ends_with(digest(checked)) ? std::string(checked.substr(start.size())) : std::string();
}

// Renaming a finished file means that no reader sees half of one.
void write_entry(const fs::path& path, const std::string& contents) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::string temporary = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream file(temporary, std::ios::binary);
  file << contents << digest(contents);
  file.close();
  if (file) fs::rename(temporary, path, error);
  if (!file || error) fs::remove(temporary, error);
}

uintmax_t size_limit() {
  const char* given = std::getenv("FLASHGRAD_CACHE_MB");
  const std::string_view text = given != nullptr ? given : "256";
  uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), megabytes);
  check(error == std::errc() && end == text.end(), "FLASHGRAD_CACHE_MB must be a whole number, but is '{}'", text);
  return uintmax_t{megabytes} << 20;
}

/// Deletes the least recently used entries past the size limit. It touches only entries, and temporary files that a
/// writer left when it died.
void trim(const fs::path& folder) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator each(folder, error), end; !error && each != end; each.increment(error)) {
    std::error_code gone;
    const std::string name = each->path().filename();
    const bool is_entry =
        name.find_first_not_of("0123456789abcdef") == digest_size && name.compare(digest_size, 7, ".kernel") == 0;
    const uintmax_t bytes = is_entry ? each->file_size(gone) : 0;
    // A small file takes a whole block.
    if (is_entry && !gone)
      entries.emplace_back(each->last_write_time(gone), std::max<uintmax_t>(bytes, 4096), each->path());
  }
  std::sort(entries.begin(), entries.end(), std::greater<>());
  const uintmax_t limit = size_limit();
  uintmax_t total = 0;
  for (const auto& [time, bytes, path] : entries) {
    if ((total += bytes) > limit) fs::remove(path, error);
  }
}

fs::path from_environment(const char* variable, const char* below) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? fs::path(value) / below : fs::path();
}

}  // namespace

fs::path kernel_cache_folder() {
  fs::path folder = from_environment("FLASHGRAD_CACHE_DIR", "");
  if (folder.empty()) folder = from_environment("XDG_CACHE_HOME", "flashgrad");
  return folder.empty() ? from_environment("HOME", ".cache/flashgrad") : folder;
}

std::string cached_on_disk(const fs::path& folder, const std::string& key,
                           const std::function<std::string()>& compile) {
  if (folder.empty()) return compile();
  const std::string start = entry_start(key);
  const fs::path path = folder / (digest(start) + ".kernel");
  std::string binary = read_entry(path, start);
  if (std::error_code ignored; !binary.empty()) {
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return binary;
  }
  binary = compile();
  if (binary.empty()) return binary;
  write_entry(path, start + binary);
  trim(folder);
  return binary;
}

size_t remembered_choice(const fs::path& folder, const std::string& question, size_t count,
                         const std::function<std::optional<size_t>()>& choose) {
  const std::string answer = cached_on_disk(folder, message("choice among {}\n{}", count, question), [&] {
    const std::optional<size_t> choice = choose();
    return choice ? std::to_string(*choice) : "";
  });
  const size_t choice = std::strtoul(answer.c_str(), nullptr, 10);
  return choice < count ? choice : 0;
}

}  // namespace flashgrad::detail
