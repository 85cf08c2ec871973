#pragma once

#include <filesystem>
#include <functional>

#include "json_limits.h"
#include "state_dict.h"

namespace flashgrad {

struct Safetensors {
  StateDict tensors;
  std::map<std::string, std::string> metadata;
};

/// Replaces `path` atomically and durably: after a crash it holds the old content or the new, whole.
void save_safetensors(const std::filesystem::path& path, const Safetensors& content);

struct LoadOptions {
  Device device = cpu;
  std::string prefix;          ///< reads only the tensors whose names start with it
  bool metadata_only = false;  ///< checks the whole header, and reads no tensor
  /// If set, only the tensors whose names it accepts are read.
  std::function<bool(const std::string&)> wanted{};
  bool keep_float16 = false;  ///< otherwise float16 tensors load as float32
};

/// A damaged file throws an error that names it, before anything is allocated. A dtype that flashgrad lacks is an error
/// only if that tensor is read.
Safetensors load_safetensors(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace flashgrad
