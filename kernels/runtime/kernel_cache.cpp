#include "kernel_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "../check.h"

namespace flashgrad::detail {
namespace {

namespace fs = std::filesystem;

// An entry is this line, the whole key, the binary, and a checksum of all three.
std::string entry_start(const std::string& key) { return message("flashgrad kernel 1 {}\n{}", key.size(), key); }

constexpr size_t digest_size = 16;
std::string digest(std::string_view bytes) { return message("{:016x}", hash_bytes(bytes)); }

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
  if (binary.empty()) {
    binary = compile();
    write_entry(path, start + binary);
  }
  return binary;
}

}  // namespace flashgrad::detail
