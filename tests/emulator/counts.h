// What the host has asked of the emulated GPU so far.
#pragma once

#include <cstdint>

namespace flashgrad::detail::emulator {

struct Counts {
  int64_t launches = 0;           ///< kernels, matmuls and fills that the host started one by one
  int64_t replays = 0;            ///< of graphs
  int64_t replayed_launches = 0;  ///< in those
  int64_t uploads = 0;
  int64_t synchronizations = 0;  ///< waits for all the work so far, as in a plain copy to the host
};

}  // namespace flashgrad::detail::emulator

/// Weak, since tests are linked to the real library, which lacks it.
extern "C" [[gnu::weak]] const flashgrad::detail::emulator::Counts* flashgrad_emulator_counts();
