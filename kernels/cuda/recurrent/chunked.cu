// Launches linear attention's tensor-core kernels. Only the state and its gradient have to go from chunk to chunk. So
// each pass has one kernel that carries them, and one that does the rest for all chunks at once.
//
//   pass       file          a block takes                         and writes
//   forward    tables.h      a chunk                               the decays, `reads` and `inverse`
//   forward    states.h      a head's slice, through all chunks    `out`; for backward, each chunk's state and writes
//   backward   states.h      the same, from the last chunk         each chunk's `dnext` and `du`
//   backward   gradients.h   one part of a chunk at a time         dq, dk, dv, and its share of dlog_decay and dbeta
//
// Operands are rounded to 16 bits. Where nearly equal keys meet a beta of 1 or more, errors in bfloat16 reach 2 to 5%.
//
// In bfloat16, forward saves 11.25 KiB of tables for each chunk of a head, and 8 KiB x slices x (parts + 1) of states
// and writes. Backward needs the second amount once more while it runs.
//
// bfloat16 with keys of up to 128 columns is built with the library. NVRTC compiles the other forms at first use.
#include <list>
#include <optional>

#include "../grid.h"
#include "../jit.h"
#include "chunked.h"
#include "gradients.h"
#include "source.h"
#include "states.h"
#include "tables.h"

namespace flashgrad::detail::cuda::chunked {
namespace {

struct Kernels {
  driver::Function fill_tables, carry_state, carry_gradient, find_gradients;
};

template <class Kernel>
driver::Function built_in() {
  static_assert(sizeof(Kernel) == sizeof(Problem));
  return {reinterpret_cast<const void*>(&entry<Kernel>)};
}

template <int Parts>
Kernels bfloat16_kernels() {
  return {built_in<FillTables<BFloat16>>(), built_in<CarryState<BFloat16, Parts>>(),
          built_in<CarryGradient<BFloat16, Parts>>(), built_in<FindGradients<BFloat16>>()};
}

Kernels kernels_for(DType dtype, int parts) {
  if (dtype == bfloat16 && parts == 1) return bfloat16_kernels<1>();
  if (dtype == bfloat16 && parts == 2) return bfloat16_kernels<2>();
  const auto& functions =
      compiled(source_text(dtype, parts), {"fill_tables", "carry_state", "carry_gradient", "find_gradients"});
  return {functions[0], functions[1], functions[2], functions[3]};
}

/// A call's counts, and the bytes that follow from them.
struct Plan {
  int parts, slices;
  int64_t all_heads, chunks;
  int64_t tables_bytes = 0, history_bytes = 0;
  int tables_shared = 0, stage_shared = 0, gradients_shared = 0;

  explicit Plan(const LinearAttentionArgs& args)
      : parts(key_parts(args)),
        slices(ceil_div(static_cast<int>(args.v.shape[3]), tile_size)),
        all_heads(args.q.shape[0] * args.q.shape[1]),
        chunks(ceil_div<int64_t>(args.q.shape[2], chunk_size)) {
    with_half_type(args.q.dtype, [&](auto half) {
      using Half = decltype(half);
      tables_bytes = all_heads * chunks * sizeof(Tables<Half>);
      history_bytes = all_heads * chunks * slices * (parts + 1) * sizeof(PackedTile<Half>);
      tables_shared = FillTables<Half>::shared_bytes(parts);
      stage_shared = stage_bytes<Half>(parts);
      gradients_shared = FindGradients<Half>::shared_bytes;
    });
  }
};

flash::HeadTensor as_heads(const View& x) {
  const auto rows = static_cast<int>(x.shape[2]), columns = static_cast<int>(x.shape[3]);
  // A single row may have any stride, but even the copies that read nothing need an aligned address.
  return {x.data, x.strides[0], x.strides[1], rows > 1 ? x.strides[2] : 0, rows, columns};
}

/// Replaces inputs whose rows do not start on multiples of 16 bytes by copies.
class AlignedInputs {
 public:
  flash::HeadTensor operator()(const View& x) {
    if (in_packs(x)) return as_heads(x);
    const View& copy = copies_.emplace_back(Device::cuda, x.shape, x.dtype).view;
    backend().copy(copy, x);
    return as_heads(copy);
  }

 private:
  std::list<Scratch> copies_;
};

Problem problem_of(const LinearAttentionArgs& args, const Plan& plan, AlignedInputs& aligned) {
  Problem p{};
  p.q = aligned(args.q);
  p.k = aligned(args.k);
  p.v = aligned(args.v);
  p.log_decay = args.log_decay.as<float>();
  p.beta = args.beta.as<float>();
  p.tables = args.kept.data;
  p.history = args.kept ? args.kept.as<char>() + plan.tables_bytes : nullptr;
  p.heads = static_cast<int>(args.q.shape[1]);
  p.time = p.q.rows;
  p.chunks = static_cast<int>(plan.chunks);
  p.parts = plan.parts;
  p.slices = plan.slices;
  p.stages = 2 * plan.stage_shared <= driver::properties().shared_bytes ? 2 : 1;
  p.scale = static_cast<float>(args.scale);
  return p;
}

void start(const char* name, driver::Function function, int64_t blocks, size_t shared_bytes, const Problem& p) {
  driver::launch(function, {name, blocks, chunk_threads, shared_bytes}, &p, sizeof p);
}

}  // namespace

int key_parts(const LinearAttentionArgs& args) { return ceil_div(static_cast<int>(args.q.shape[3]), tile_size); }

bool serves(const LinearAttentionArgs& args) {
  const bool half = args.q.dtype == bfloat16 || args.q.dtype == float16;
  const bool whole_packs = args.q.shape[3] % pack_size == 0 && args.v.shape[3] % pack_size == 0;
  if (!half || !whole_packs || args.q.shape[2] > INT32_MAX || driver::properties().compute_capability < 80)
    return false;
  const Plan plan(args);
  return std::max({plan.tables_shared, plan.stage_shared, plan.gradients_shared}) <= driver::properties().shared_bytes;
}

int64_t kept_bytes(const LinearAttentionArgs& args) {
  const Plan plan(args);
  return plan.tables_bytes + plan.history_bytes;
}

void forward(const LinearAttentionArgs& args) {
  const Plan plan(args);
  const Kernels kernels = kernels_for(args.q.dtype, plan.parts);
  AlignedInputs aligned;
  Problem p = problem_of(args, plan, aligned);
  p.out = as_heads(args.out);
  p.first_state = args.first_state.as<float>();
  p.last_state = args.last_state.as<float>();
  std::optional<Buffer> tables;
  if (!args.kept) p.tables = tables.emplace(Device::cuda, plan.tables_bytes).data();

  start("linear_attention_tables", kernels.fill_tables, plan.all_heads * plan.chunks, plan.tables_shared, p);
  start("linear_attention_states", kernels.carry_state, plan.all_heads * plan.slices, p.stages * plan.stage_shared, p);
}

void backward(const LinearAttentionBackwardArgs& args) {
  const Plan plan(args.forward);
  const Kernels kernels = kernels_for(args.dq.dtype, plan.parts);
  AlignedInputs aligned;
  Problem p = problem_of(args.forward, plan, aligned);
  const Buffer dhistory(Device::cuda, plan.history_bytes);
  p.dout = aligned(args.dout);
  p.dq = as_heads(args.dq);
  p.dk = as_heads(args.dk);
  p.dv = as_heads(args.dv);
  p.dlast_state = args.dlast_state.as<float>();
  p.dfirst_state = args.dfirst_state.as<float>();
  p.dhistory = dhistory.data();
  p.dlog_decay = args.dlog_decay.as<float>();
  p.dbeta = args.dbeta.as<float>();
  p.part_stride = plan.all_heads * p.time;
  p.jobs = static_cast<int>(plan.all_heads * plan.chunks * plan.parts);

  start("linear_attention_dstates", kernels.carry_gradient, plan.all_heads * plan.slices, p.stages * plan.stage_shared,
        p);
  start("linear_attention_gradients", kernels.find_gradients, blocks_up_to(p.jobs, FindGradients<BFloat16>::min_blocks),
        plan.gradients_shared, p);
}

}  // namespace flashgrad::detail::cuda::chunked
