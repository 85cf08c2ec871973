// sweep.json, which lets a sweep go on where it stopped. docs/formats.md describes the format.
#pragma once

#include <filesystem>
#include <set>

#include "../config/settings.h"

namespace flashgrad::gpt::detail {

constexpr const char* sweep_record_name = "sweep.json";
constexpr const char* sweep_page_name = "compare.html";

struct SweepRecord {
  // What every run shares. Paths are absolute here; the file stores a source inside the sweep's folder as a relative
  // one.
  std::vector<std::string> data;
  std::vector<std::string> val_data;
  std::string init_from;
  Overrides flags;

  std::vector<std::string> vary;  ///< as the flags were given
  int64_t seeds = 0;
  std::vector<std::string> runs;  ///< the names of their folders, also of those that have not started
  std::set<std::string> diverged;

  /// Under --overwrite: the folders that held a run when this sweep began, each with that run's id. Such a run is not
  /// this sweep's, and stays until it is replaced or the sweep has finished.
  std::map<std::string, std::string> replacing{};
  /// The sweep that this one replaces.
  std::shared_ptr<const SweepRecord> earlier{};

  /// Whether `name` in the sweep's `folder` holds a run of this sweep.
  bool has_started(const std::filesystem::path& folder, const std::string& name) const;
  /// Whether `earlier` is still intact: no run of this sweep has saved a step, or replaced one of its runs.
  bool has_replaced_nothing(const std::filesystem::path& folder) const;
};

/// Empty if the folder holds no checkpoint. A run of an earlier format, or a damaged one, has the id "".
std::optional<std::string> run_id_in(const std::filesystem::path& folder);

/// Empty if `folder` holds no sweep.
std::optional<SweepRecord> read_sweep_record(const std::filesystem::path& folder);
void write_sweep_record(const std::filesystem::path& folder, const SweepRecord& record);
/// The sweep's folder, if `path` is one of a sweep's runs or files.
std::optional<std::filesystem::path> enclosing_sweep(const std::filesystem::path& path);

}  // namespace flashgrad::gpt::detail
