// Compiling kernels at run time. This needs no GPU.
#pragma once

#include <string>

namespace flashgrad::detail::cuda::nvrtc {

struct Compiled {
  std::string binary;  ///< a cubin, or PTX for a GPU that is newer than the compiler
  std::string log;     ///< warnings, and each kernel's registers and spills
};

/// `compute_capability` is 86 for 8.6. The source includes kernel headers by their path under kernels/. A first line of
/// "// --fmad=false" turns contraction to FMA off. Throws with the compiler's messages.
Compiled compile(const std::string& source, int compute_capability);

/// Everything but the source that decides the result: the compiler's version, its options and the headers.
std::string identity(int compute_capability);

}  // namespace flashgrad::detail::cuda::nvrtc
