// NumPy's files of one array.
#pragma once

#include <filesystem>

#include "tensor.h"

namespace flashgrad {

/// Gives a contiguous CPU tensor of the file's dtype, except that int8 and int16 become int32, and uint32 and uint64
/// become int64. Refuses a damaged file by name, before allocating anything for it.
Tensor load_npy(const std::filesystem::path& path);

/// Replaces `path` atomically, and adds no extension to it. NumPy lacks bfloat16, so that is saved as float32.
void save_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace flashgrad
