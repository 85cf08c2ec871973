#pragma once

#include <map>
#include <string>

#include "tensor.h"

namespace flashgrad {

/// Tensors by name: the saved form of a module or an optimizer.
using StateDict = std::map<std::string, Tensor>;

}  // namespace flashgrad
