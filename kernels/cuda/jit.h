#pragma once

#include "driver.h"

namespace flashgrad::detail::cuda {

/// The entry points of `source`, from memory, from the cache on disk, or else from the compiler.
const std::vector<driver::Function>& compiled(const std::string& source, const std::vector<std::string>& symbols);

}  // namespace flashgrad::detail::cuda
