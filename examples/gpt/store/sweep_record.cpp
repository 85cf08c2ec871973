#include "sweep_record.h"

#include "../util/json.h"
#include "files.h"
#include "run_folder.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr const char* sweep_format_name = "flashgrad-gpt sweep";
constexpr int sweep_format_version = 2;

SweepRecord sweep_record_from(const nlohmann::json& json) {
  if (json.at("format") != sweep_format_name) throw Error("flashgrad-gpt did not write it");
  if (const int version = json.at("format_version"); version < 1 || version > sweep_format_version)
    fail("it has format {}, and this version reads formats 1 to {}", version, sweep_format_version);
  SweepRecord record{paths_from_json(json.at("data")), paths_from_json(json.at("val-data")),
                     path_from_json(json.at("init-from"))};
  json.at("flags").get_to(record.flags);
  json.at("vary").get_to(record.vary);
  json.at("seeds").get_to(record.seeds);
  json.at("runs").get_to(record.runs);
  json.at("diverged").get_to(record.diverged);
  if (json.contains("replacing")) json.at("replacing").get_to(record.replacing);
  if (json.contains("earlier")) record.earlier = std::make_shared<SweepRecord>(sweep_record_from(json.at("earlier")));
  std::vector<std::string> names = record.runs;
  for (const auto& [name, run_id] : record.replacing) names.push_back(name);
  for (const std::string& run : names) {
    // --overwrite removes these runs, so none may lie outside the sweep.
    if (run.find('=') == std::string::npos || run.find('/') != std::string::npos)
      throw Error("\"" + run + "\" is not the name of a sweep's run");
  }
  return record;
}

nlohmann::json sweep_record_to_json(const SweepRecord& record, const std::filesystem::path& folder) {
  // A source inside the sweep's folder moves with it.
  std::error_code missing;
  const std::string inside = std::filesystem::relative(record.init_from, folder, missing);
  const bool is_inside = !record.init_from.empty() && !inside.empty() && !inside.starts_with("..");
  nlohmann::json json = {{"format", sweep_format_name},
                         {"format_version", sweep_format_version},
                         {"data", paths_to_json(record.data)},
                         {"val-data", paths_to_json(record.val_data)},
                         {"init-from", path_to_json(is_inside ? inside : record.init_from)},
                         {"flags", record.flags},
                         {"vary", record.vary},
                         {"seeds", record.seeds},
                         {"runs", record.runs},
                         {"diverged", record.diverged}};
  if (!record.replacing.empty()) json["replacing"] = record.replacing;
  if (record.earlier) json["earlier"] = sweep_record_to_json(*record.earlier, folder);
  return json;
}

}  // namespace

bool SweepRecord::has_started(const std::filesystem::path& folder, const std::string& name) const {
  const auto replaced = replacing.find(name);
  if (replaced == replacing.end()) return any_checkpoint(folder / name).has_value();
  return run_id_in(folder / name).value_or(replaced->second) != replaced->second;
}

bool SweepRecord::has_replaced_nothing(const std::filesystem::path& folder) const {
  return earlier && std::ranges::none_of(runs, [&](const std::string& name) {
           if (!has_started(folder, name)) return false;
           const std::optional<CheckpointInfo> info = read_run_info(folder / name);
           return !info || info->progress.step > 0 || exists(checkpoint_path(folder / name, Which::best)) ||
                  std::ranges::count(earlier->runs, name) > 0;
         });
}

std::optional<std::string> run_id_in(const std::filesystem::path& folder) {
  if (!any_checkpoint(folder)) return {};
  return read_run_info(folder).value_or(CheckpointInfo()).progress.run_id;
}

std::optional<SweepRecord> read_sweep_record(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / sweep_record_name;
  if (std::error_code ignored; !is_regular_file(file, ignored)) return {};
  try {
    SweepRecord record = sweep_record_from(parse_json(read_text_file(file)));
    if (record.has_replaced_nothing(folder)) record = SweepRecord(*record.earlier);
    record.earlier = nullptr;
    if (!record.init_from.empty()) record.init_from = absolute(folder / record.init_from);
    return record;
  } catch (const std::exception& error) {
    fail("{} cannot be read as a sweep's record: {:.200}", file.string(), error.what());
  }
}

void write_sweep_record(const std::filesystem::path& folder, const SweepRecord& record) {
  const nlohmann::json json = sweep_record_to_json(record, folder);
  replace_file(folder / sweep_record_name, json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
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
