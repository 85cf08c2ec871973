#pragma once

#include <flashgrad/kernels/error.h>

#include <string>

namespace flashgrad::gpt::detail {

/// Runs `work`, and puts `context` before whatever it finds wrong. A lack of memory is no fault of what it reads.
template <class Work>
auto explaining(const std::string& context, Work work) {
  try {
    return work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    throw Error(context + error.what());
  }
}

}  // namespace flashgrad::gpt::detail
