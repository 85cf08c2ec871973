// NumPy's .npy files, which hold one array each.
#pragma once

#include <filesystem>

#include "tensor.h"

namespace flashgrad {

/// Returns a contiguous CPU tensor of the file's dtype, except that int8 and int16 become int32, and uint32 and uint64
/// become int64. It reads C and Fortran order, either byte order, and format versions 1 to 3. A damaged file throws an
/// error that names it, before anything is allocated.
Tensor load_npy(const std::filesystem::path& path);

/// Replaces `path` atomically, and adds no extension to it. NumPy lacks bfloat16, so that is saved as float32.
void save_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace flashgrad
