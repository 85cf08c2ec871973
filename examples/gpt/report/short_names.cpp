#include "short_names.h"

#include <algorithm>
#include <map>
#include <set>

namespace flashgrad::gpt::detail {

std::vector<std::string> short_names(const std::vector<std::filesystem::path>& paths) {
  std::vector<std::vector<std::string>> endings;  // of each path, from its last name to all of them
  std::map<std::string, std::set<std::filesystem::path>> owners;
  for (const std::filesystem::path& path : paths) {
    const std::filesystem::path whole = (absolute(path) / "").lexically_normal().parent_path().relative_path();
    std::vector<std::string>& own = endings.emplace_back();
    for (std::filesystem::path rest = whole; !rest.empty(); rest = rest.parent_path()) {
      own.push_back(rest.filename().string() + (own.empty() ? "" : "/" + own.back()));
      owners[own.back()].insert(whole);
    }
    if (own.empty()) own.emplace_back("/");
  }
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const std::vector<std::string>& own : endings) {
    const auto is_unique = [&](const std::string& ending) { return owners[ending].size() == 1; };
    names.push_back(*std::find_if(own.begin(), own.end() - 1, is_unique));
  }
  return names;
}

}  // namespace flashgrad::gpt::detail
