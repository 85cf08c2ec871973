#pragma once

#include <map>
#include <string>

#include "tensor.h"

namespace flashgrad {

/// Tensors by name, as modules and optimizers store themselves.
using StateDict = std::map<std::string, Tensor>;

}  // namespace flashgrad
