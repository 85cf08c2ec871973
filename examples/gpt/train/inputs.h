// What runs read: their texts, and the model that they start from.
#pragma once

#include "../config/settings.h"
#include "../run.h"
#include "../store/private_file.h"

namespace flashgrad::gpt::detail {

struct Texts {
  Text main;
  std::optional<Text> val;

  std::string name() const { return val ? main.name() + " or " + val->name() : main.name(); }
  /// Changes if either text does.
  std::string digest() const { return val ? main.fingerprint() + "+" + val->fingerprint() : main.fingerprint(); }
  /// By path. Empty past 10,000 files.
  std::map<std::string, std::string> file_fingerprints() const;
  /// As in "; new: a.txt; changed: b.txt". Empty if that is not known.
  std::string differences_from(const std::map<std::string, std::string>& fingerprints) const;
};

struct SourceModel : LoadedAnyModel {
  KnownItems items;
  std::string digest;  ///< of its weights
};

/// A sweep's runs share one, so that each input is read once, and all of them get the same.
class Inputs {
 public:
  explicit Inputs(bool shared = false) : shared_(shared) {}

  bool is_shared() const { return shared_; }

  /// Those that the settings name. It leaves out the run's own folder or its sweep's, and any validation text that
  /// lies among the training text, and tells the observer. `digest` is what a stored run expects.
  std::shared_ptr<const Texts> texts(const Settings& settings, Encoding encoding,
                                     const std::filesystem::path& run_folder, RunObserver& observer,
                                     const std::string& digest = "");
  /// Null for an empty path.
  std::shared_ptr<const SourceModel> source(const std::filesystem::path& path);

 private:
  bool shared_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<const Texts>> texts_;  ///< by --encoding and --items
  std::shared_ptr<const SourceModel> source_;
};

/// Throws in every process, naming the first whose `value` is not rank 0's.
void check_ranks_agree(const std::string& what, const std::string& value);
/// But for the device and the threads.
void check_ranks_agree(const Settings& settings);

}  // namespace flashgrad::gpt::detail
