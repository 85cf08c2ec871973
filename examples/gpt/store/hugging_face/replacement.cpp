#include "replacement.h"

#include <dirent.h>
#include <fmt/format.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <unistd.h>

#include <set>

#include "tokenizer_files.h"
#include "weights.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

/// Inside the folder, so that it is on the same file system, wherever that is mounted.
constexpr const char* workspace_name = ".export";

/// Beside the tokenizer's files, what transformers, PEFT or llama.cpp's converter would take for part of the model.
constexpr std::array model_file_patterns = {config_file,
                                            weights_file,
                                            "model*-of-*.safetensors",
                                            "model.safetensors.index.json",
                                            "pytorch_model.bin",
                                            "pytorch_model-*-of-*.bin",
                                            "pytorch_model.bin.index.json",
                                            "tf_model.h5",
                                            "flax_model.msgpack",
                                            adapter_file,
                                            "adapter_model.safetensors",
                                            "adapter_model.bin",
                                            "tokenizer.model",
                                            "tiktoken.model",
                                            chat_templates_folder};

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Shards may have any name. A damaged index is replaced like any other.
std::set<std::string> indexed_shards(const fs::path& folder) try {
  const Json shards = read_json(folder / "model.safetensors.index.json").at("weight_map");
  return {shards.begin(), shards.end()};
} catch (const std::exception&) {
  return {};
}

std::set<std::string> model_files(const fs::path& folder) {
  const std::set<std::string> shards = indexed_shards(folder);
  std::set<std::string> names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) {
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
    return std::ranges::none_of(model_file_patterns, matches) && std::ranges::none_of(tokenizer_file_names, matches) &&
           !(shards.contains(name) && matches("*.safetensors"));
  });
  return names;
}

void check_may_replace(const fs::path& folder, bool overwrite) {
  const std::set<std::string> replaced = model_files(folder);
  if (!overwrite && !replaced.empty()) {
    throw Error(fmt::format("{} already holds {}; give --overwrite to replace it", folder.string(), *replaced.begin()));
  }
  // This may be someone's backup, so it is not ours to delete.
  for (const std::string& name : names_in(folder)) {
    if (replaced.contains(name) || fnmatch("model*.safetensors", name.c_str(), 0) != 0) continue;
    throw Error(fmt::format("{} holds {}, which llama.cpp would read as a part of the new model; move or rename it",
                            folder.string(), name));
  }
}

/// The one writer of a folder, which leaves no workspace behind unless the only whole model is in it.
class ModelWriter {
 public:
  explicit ModelWriter(fs::path folder) : folder_(std::move(folder)), handle_(opendir(folder_.c_str()), closedir) {
    if (!handle_) fail("cannot open the folder");
    // The system drops the lock of a killed process. On a file system without locks, writing goes ahead.
    if (flock(dirfd(handle_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw Error("another process is writing into " + folder_.string());
  }
  ~ModelWriter() {
    std::error_code ignored;
    if (whole_model_in(folder_) == folder_) remove_all(workspace_, ignored);
  }
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;

  void prepare(const std::function<void(const fs::path&)>& write) const {
    remove_all(workspace_);
    create_directories(workspace_ / "partial");
    std::error_code ignored;
    permissions(workspace_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove, ignored);
    write(workspace_ / "partial");
    rename(workspace_ / "partial", workspace_ / "whole");
  }

  /// Nothing reads a folder with no config.json, so that leaves first and comes last. In between there are only
  /// renames, and the whole copy stays.
  void put_in_place() const {
    const fs::path coming = workspace_ / "coming";
    const fs::path leaving = workspace_ / "leaving";
    link_or_copy(workspace_ / "whole", coming);
    remove_all(leaving);
    create_directory(leaving);
    std::set<std::string> old_names = model_files(folder_);
    std::set<std::string> new_names = names_in(coming);
    // A file that its owner has made private stays so.
    std::error_code ignored;
    for (const std::string& name : new_names) {
      if (!is_regular_file(folder_ / name)) continue;
      permissions(coming / name, status(folder_ / name).permissions() | fs::perms::owner_write, ignored);
    }

    if (old_names.erase(config_file) > 0) rename(folder_ / config_file, leaving / config_file);
    for (const std::string& name : old_names) rename(folder_ / name, leaving / name);
    new_names.erase(config_file);
    for (const std::string& name : new_names) rename(coming / name, folder_ / name);
    rename(coming / config_file, folder_ / config_file);
    // Some network file systems cannot flush a folder, and say so with EINVAL.
    if (fsync(dirfd(handle_.get())) != 0 && errno != EINVAL) fail("cannot flush the folder");
  }

 private:
  static void link_or_copy(const fs::path& from, const fs::path& to) {
    std::error_code no_links;
    remove_all(to);
    copy(from, to, fs::copy_options::recursive | fs::copy_options::create_hard_links, no_links);
    if (no_links) copy(from, to, fs::copy_options::recursive | fs::copy_options::skip_existing);
  }
  [[noreturn]] void fail(const char* what) const {
    throw Error(fmt::format("{} {}: {}", what, folder_.string(), std::generic_category().message(errno)));
  }

  fs::path folder_;
  fs::path workspace_ = folder_ / workspace_name;
  std::unique_ptr<DIR, int (*)(DIR*)> handle_;
};

}  // namespace

void replace_model(const fs::path& folder, bool overwrite, const std::function<void(const fs::path&)>& write) try {
  create_directories(folder);
  const ModelWriter writer(folder);
  if (whole_model_in(folder) != folder) writer.put_in_place();
  check_may_replace(folder, overwrite);
  writer.prepare(write);
  writer.put_in_place();
} catch (const fs::filesystem_error& error) {
  throw Error(fmt::format("cannot write into the folder {}: {}", folder.string(), error.code().message()));
}

fs::path whole_model_in(const fs::path& folder) {
  std::error_code ignored;
  const fs::path whole = folder / workspace_name / "whole";
  return !exists(folder / config_file, ignored) && exists(whole / config_file, ignored) ? whole : folder;
}

}  // namespace flashgrad::gpt::detail
