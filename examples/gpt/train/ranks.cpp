#include "ranks.h"

#include <flashgrad/flashgrad.h>
#include <fmt/format.h>

namespace flashgrad::gpt::detail {

void check_ranks_agree(const std::string& what, const std::string& value) {
  if (distributed::world_size() == 1) return;
  std::vector<double> hashes(distributed::world_size());
  hashes[distributed::rank()] = static_cast<double>(std::hash<std::string>()(value) >> 12);  // as a double holds it
  hashes = distributed::all_reduce(tensor(hashes)).to_vector<double>();
  const auto other = std::ranges::find_if(hashes, [&](double hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return;
  throw Error(fmt::format("the {} of rank {} differs from that of rank 0; every process needs the same", what,
                          other - hashes.begin()));
}

void check_ranks_agree(const Settings& settings) {
  check_ranks_agree("model", settings.model.architecture_name() + " " + settings.model.attention);
  for (const SettingDescription& setting : setting_descriptions(settings)) {
    if (setting.name != "device" && setting.name != "threads") check_ranks_agree("--" + setting.name, setting.value);
  }
}

}  // namespace flashgrad::gpt::detail
