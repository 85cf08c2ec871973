#pragma once

#include <functional>

#include "machine.h"

namespace flashgrad::detail::emulator {

/// Runs `copy`, and counts its bytes on `barrier`, only when a thread waits there.
void land_when_waited_for(cuda::Barrier& barrier, int bytes, std::function<void()> copy);

}  // namespace flashgrad::detail::emulator
