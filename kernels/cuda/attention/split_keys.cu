// Starts the kernels for one query.
#include <algorithm>

#include "../jit.h"
#include "call.h"
#include "split_keys_forward.h"

namespace flashgrad::detail::cuda::flash {
namespace {

/// A block takes a head, and a thread a column of its output.
template <class T>
struct JoinStretches : KernelOf<256> {
  using Real = Wide<T>;
  Problem p;
  Stretches<Real> stretches;

  FG_DEVICE void operator()() const {
    const int head = block_index(), column = thread_index(), size = p.v.columns;
    if (column >= size) return;
    Real top = -math::infinity<Real>();
    for (int i = 0; i < stretches.count; ++i) top = larger(top, stretches.of(p, head, i)[size]);
    const Real shift = top == -math::infinity<Real>() ? 0 : top;
    Real sum = 0, total = 0;
    for (int i = 0; i < stretches.count; ++i) {
      const Real* part = stretches.of(p, head, i);
      const Real factor = math::exp(part[size] - shift);
      sum += factor * part[column];
      total += factor * part[size + 1];
    }
    *p.out.from<T>(head / p.heads, head % p.heads, 0, column).data = convert<T>(total == 0 ? 0 : sum / total);
    if (column != 0) return;
    static_cast<Real*>(p.lse)[head] = top + math::log(total);
    write_correction(p, head, top, total);
  }
};

template <class T>
void run_split(const AttentionArgs& args) {
  using Real = Wide<T>;
  using Kernel = SplitKeysForward<T, Plain<Real>>;
  driver::Function function{reinterpret_cast<const void*>(&entry<Kernel>)};
  if (args.variant != nullptr) {
    function = compiled(split_keys_source(args.q.dtype, *args.variant), {"attention_forward"})[0];
  }
  const Problem p = problem_of(args);
  const int heads = p.batches * p.heads;
  const int to_fill = ceil_div(8 * driver::properties().multiprocessors, heads);
  const int blocks = std::min({ceil_div(p.keys, split_threads), to_fill, 64});
  const int count = blocks * split_warps;
  const Buffer parts(Device::cuda, int64_t{heads} * count * (p.v.columns + 2) * sizeof(Real));
  const Stretches<Real> stretches{parts.data<Real>(), count, ceil_div(p.keys, count * warp_size) * warp_size};
  start(function, {"attention_split_keys", int64_t{heads} * blocks, split_threads, p.q.columns * sizeof(Real)},
        Kernel{{}, p, stretches});
  launch("attention_join_keys", heads, JoinStretches<T>{{}, p, stretches});
}

}  // namespace

bool suits_split_keys(const AttentionArgs& args) {
  return args.kernel == AttentionKernel::automatic && args.q.shape[2] == 1 && args.k.shape[2] >= 256 &&
         !args.dropout.active();
}

void split_keys_forward(const AttentionArgs& args) {
  with_floating_type(args.q.dtype, [&](auto type) { run_split<decltype(type)>(args); });
}

}  // namespace flashgrad::detail::cuda::flash
