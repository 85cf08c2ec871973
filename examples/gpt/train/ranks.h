// Each process of a job reads its own files and flags, which may not be the others'.
#pragma once

#include "../config/settings.h"

namespace flashgrad::gpt::detail {

/// Throws in every process, naming the first whose `value` is not rank 0's.
void check_ranks_agree(const std::string& what, const std::string& value);
/// But for the device and the threads.
void check_ranks_agree(const Settings& settings);

}  // namespace flashgrad::gpt::detail
