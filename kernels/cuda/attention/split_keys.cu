// Launches the kernel for one query. `attention` uses it from 256 keys on, with any variant, but not with dropout or a
// forced kernel; `cached_attention` uses it at any length. A head's keys are split among up to 32 blocks.
#include <algorithm>

#include "../jit.h"
#include "../job_counter.h"
#include "call.h"
#include "split_keys_forward.h"

namespace flashgrad::detail::cuda {
namespace flash {
namespace {

void start_split_keys(const AttentionArgs& args, const NewToken& token) {
  const Problem p = problem_of(args);
  const int heads = p.batches * p.heads;
  const int to_fill = heads <= job_counters ? ceil_div(8 * driver::properties().sm_count, heads) : 1;
  const int blocks = std::min({ceil_div(p.keys, split_threads), to_fill, 32});
  with_floating_type(args.q.dtype, [&](auto type) {
    using Real = Wide<decltype(type)>;
    using Kernel = SplitKeysForward<decltype(type), Plain<Real>>;
    driver::Function function{reinterpret_cast<const void*>(&entry<Kernel>)};
    if (args.variant != nullptr) {
      function = compiled(split_keys_source(args.q.dtype, *args.variant), {"attention_forward"})[0];
    }
    const Buffer parts(Device::cuda, blocks > 1 ? int64_t{heads} * blocks * (p.v.columns + 2) * sizeof(Real) : 0);
    start(function, {"attention_split_keys", int64_t{heads} * blocks, split_threads, sizeof(typename Kernel::Shared)},
          Kernel{{}, p, {blocks, parts.data(), job_counter()}, token});
  });
}

}  // namespace

bool suits_split_keys(const AttentionArgs& args) {
  return args.kernel == AttentionKernel::automatic && args.q.shape[2] == 1 && args.k.shape[2] >= 256 &&
         !args.dropout.active();
}

void split_keys_forward(const AttentionArgs& args) { start_split_keys(args, {}); }

}  // namespace flash

void CudaBackend::cached_attention(const CachedAttentionArgs& args) {
  attention_kernel(args.attention);  // It checks the sizes.
  flash::start_split_keys(args.attention, {.k = flash::head_tensor(args.k),
                                           .v = flash::head_tensor(args.v),
                                           .position = args.position.as<int64_t>(),
                                           .guard = index_guard("cached_attention"),
                                           .cos_sin = args.cos_sin.data,
                                           .normalize = args.normalize,
                                           .eps = args.eps});
}

}  // namespace flashgrad::detail::cuda
