// Linear attention on tensor cores, for 16-bit dtypes from compute capability 8.0 on, if the key and value sizes are
// multiples of 8.
#pragma once

#include "../../backend/arguments.h"

namespace flashgrad::detail::cuda::chunked {

/// This depends only on the GPU, the dtype and the sizes, so forward and backward agree.
bool serves(const LinearAttentionArgs& args);
/// The size of `args.kept`, in which these kernels keep their tables and their history.
int64_t kept_bytes(const LinearAttentionArgs& args);

void forward(const LinearAttentionArgs& args);
/// `dlog_decay` and `dbeta` have a copy for each of `key_parts`, which the caller adds up.
void backward(const LinearAttentionBackwardArgs& args);
int key_parts(const LinearAttentionArgs& args);

}  // namespace flashgrad::detail::cuda::chunked
