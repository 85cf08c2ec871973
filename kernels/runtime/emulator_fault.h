#pragma once

#include "../error.h"

namespace flashgrad::detail {

/// A mistake that the emulator has caught in a running kernel, and that a GPU might let pass.
struct EmulatorFault : Error {
  using Error::Error;
};

}  // namespace flashgrad::detail
