#pragma once

#include <functional>

namespace flashgrad::detail::cuda::driver {

using Work = std::function<void()>;

/// Runs `work` now, or adds it to the graph that this thread is recording.
void enqueue(Work work);

}  // namespace flashgrad::detail::cuda::driver
