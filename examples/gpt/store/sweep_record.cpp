#include "sweep_record.h"

#include <flashgrad/tensor/atomic_file.h>
#include <fmt/format.h>

#include <fstream>

#include "../text/json.h"
#include "json_paths.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr const char* sweep_format_name = "flashgrad-gpt sweep";
constexpr int sweep_format_version = 1;

SweepRecord sweep_record_from(const nlohmann::json& json) {
  if (json.at("format") != sweep_format_name) throw Error("flashgrad-gpt did not write it");
  if (const int version = json.at("format_version"); version != sweep_format_version) {
    throw Error(fmt::format("it has format {}, and this version reads format {}", version, sweep_format_version));
  }
  SweepRecord record{paths_from_json(json.at("data")), paths_from_json(json.at("val-data")),
                     path_from_json(json.at("init-from"))};
  json.at("flags").get_to(record.flags);
  json.at("vary").get_to(record.vary);
  json.at("seeds").get_to(record.seeds);
  json.at("runs").get_to(record.runs);
  json.at("diverged").get_to(record.diverged);
  for (const std::string& run : record.runs) {
    // --overwrite removes these runs, so none may lie outside the sweep.
    if (run.find('=') == std::string::npos || run.find('/') != std::string::npos) {
      throw Error("\"" + run + "\" is not the name of a sweep's run");
    }
  }
  return record;
}

}  // namespace

std::optional<SweepRecord> read_sweep_record(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / sweep_record_name;
  if (std::error_code ignored; !is_regular_file(file, ignored)) return {};
  try {
    return sweep_record_from(parse_json(std::ifstream(file)));
  } catch (const std::exception& error) {
    throw Error(fmt::format("{} cannot be read as a sweep's record: {:.200}", file.string(), error.what()));
  }
}

void write_sweep_record(const std::filesystem::path& folder, const SweepRecord& record) {
  const nlohmann::json json = {{"format", sweep_format_name},
                               {"format_version", sweep_format_version},
                               {"data", paths_to_json(record.data)},
                               {"val-data", paths_to_json(record.val_data)},
                               {"init-from", path_to_json(record.init_from)},
                               {"flags", record.flags},
                               {"vary", record.vary},
                               {"seeds", record.seeds},
                               {"runs", record.runs},
                               {"diverged", record.diverged}};
  AtomicFile file(folder / sweep_record_name);
  file.write(json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  file.commit();
}

std::optional<std::filesystem::path> enclosing_sweep(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path entry = (absolute(path, ignored) / "").lexically_normal().parent_path();
  const std::string name = entry.filename();
  const bool made_by_a_sweep =
      name.find("seed=") != std::string::npos || name == sweep_record_name || name == sweep_page_name;
  if (made_by_a_sweep && is_regular_file(entry.parent_path() / sweep_record_name, ignored)) return entry.parent_path();
  return {};
}

}  // namespace flashgrad::gpt::detail
