// The small kernels that every backward pass runs before and after its main one.
#include <algorithm>

#include "../../expr/variant.h"
#include "call.h"
#include "captured_gradients.h"

namespace flashgrad::detail::cuda::flash {
namespace {

using Zeros = Aligned<float, 4>;

/// Fills `shift` and `delta` (step 5 in docs/derivations.md). Eight lanes take a row, `Width` elements at a time. Each
/// block also clears its share of `dq_sum`.
template <class T, int Width>
struct RowTerms : KernelOf<256> {
  using Real = Wide<T>;
  static constexpr int lanes = 8;
  using Piece = Aligned<T, Width>;

  HeadTensor out, dout;
  const Real *lse, *dlse;
  Real *shift, *delta;
  Real shift_unit;
  int64_t rows;  ///< of all heads, with their padding
  int heads, padded_queries;
  Zeros* dq_sum;
  int64_t zeros, zeros_a_block;

  FG_DEVICE void operator()() const {
    for (int64_t i = thread_index(); i < zeros_a_block; i += threads) {
      if (const int64_t at = block_from_end() * zeros_a_block + i; at < zeros) dq_sum[at] = {};
    }
    const int64_t index = int64_t{block_from_end()} * (threads / lanes) + thread_index() / lanes;
    const auto head = static_cast<int>(index / padded_queries);
    const auto row = static_cast<int>(index % padded_queries);
    const bool exists = index < rows && row < out.rows;
    const int64_t unpadded = int64_t{head} * out.rows + row;
    const Real row_lse = exists ? lse[unpadded] : -math::infinity<Real>();
    Real dot = 0;
    if (exists) {
      const auto* a = reinterpret_cast<const Piece*>(out.from<T>(head / heads, head % heads, row).data);
      const auto* b = reinterpret_cast<const Piece*>(dout.from<T>(head / heads, head % heads, row).data);
      for (int piece = thread_index() % lanes; piece < out.columns / Width; piece += lanes) {
        const Piece x = a[piece];
        const Piece y = b[piece];
        FG_UNROLL
        for (int i = 0; i < Width; ++i) dot += convert<Real>(x.at[i]) * convert<Real>(y.at[i]);
      }
    }
    dot = sum_over_lanes<1, lanes>(dot);
    if (index >= rows || thread_index() % lanes != 0) return;

    const bool has_keys = row_lse != -math::infinity<Real>();
    shift[index] = has_keys ? row_lse * shift_unit : math::infinity<Real>();
    delta[index] = has_keys ? dot - (dlse != nullptr ? dlse[unpadded] : 0) : 0;
  }
};

template <class T, int Width>
void start_row_terms(const Problem& p, const View& dlse, float shift_unit, int64_t dq_bytes) {
  using Real = Wide<T>;
  using Kernel = RowTerms<T, Width>;
  const int64_t rows = int64_t{p.batches} * p.heads * p.padded_queries;
  const auto blocks = ceil_div<int64_t>(rows, Kernel::threads / Kernel::lanes);
  const int64_t zeros = dq_bytes / int64_t{sizeof(Zeros)};
  launch("attention_row_terms", blocks,
         Kernel{{},
                p.out,
                p.dout,
                static_cast<Real*>(p.lse),
                dlse.as<Real>(),
                static_cast<Real*>(p.shift),
                static_cast<Real*>(p.delta),
                shift_unit,
                rows,
                p.heads,
                p.padded_queries,
                static_cast<Zeros*>(p.dq_sum),
                zeros,
                ceil_div(zeros, blocks)});
}

template <class Real>
struct CapturedTotals : KernelOf<256> {
  Real* gradient;
  const Real* sums;
  const ExactSum* exact;
  int64_t count;

  FG_DEVICE void operator()() const {
    const int64_t i = int64_t{block_index()} * threads + thread_index();
    if (i < count) gradient[i] = exact != nullptr ? static_cast<Real>(sums[i] + value_of(exact[i])) : sums[i];
  }
};

template <class Real>
void start_captured_totals(const Problem& p, const View& gradient, int64_t first) {
  using Kernel = CapturedTotals<Real>;
  const ExactSum* exact = p.captured_exact != nullptr ? p.captured_exact + first : nullptr;
  launch("attention_captured_totals", ceil_div<int64_t>(gradient.numel(), Kernel::threads),
         Kernel{{}, gradient.as<Real>(), static_cast<Real*>(p.captured_sums) + first, exact, gradient.numel()});
}

void* zeros(std::optional<Buffer>& buffer, int64_t bytes) {
  driver::fill_zero(buffer.emplace(Device::cuda, bytes).data(), bytes);
  return buffer->data();
}

}  // namespace

BackwardCall::BackwardCall(const AttentionBackwardArgs& args, const Kernels& kernels, const Layout& layout)
    : Call(args.forward, kernels), args_(args) {
  p_.dq = head_tensor(args.dq);
  p_.dk = head_tensor(args.dk);
  p_.dv = head_tensor(args.dv);
  p_.dout = head_tensor(args.dout);
  p_.padded_queries = ceil_div(p_.queries, layout.rows) * layout.rows;

  const DType dtype = args.dout.dtype;
  const int64_t bytes = int64_t{p_.batches} * p_.heads * p_.padded_queries * element_size(wide(dtype));
  p_.shift = row_terms_.emplace(Device::cuda, 2 * bytes).data();
  p_.delta = row_terms_->data<char>() + bytes;
  const int64_t dq_bytes = prepare_dq(layout);
  if (is_half(dtype) && in_whole_chunks(args.dout) && in_whole_chunks(args.forward.out)) {
    with_half_type(dtype,
                   [&](auto half) { start_row_terms<decltype(half), 8>(p_, args.dlse, layout.shift_unit, dq_bytes); });
  } else {
    with_floating_type(
        dtype, [&](auto type) { start_row_terms<decltype(type), 1>(p_, args.dlse, layout.shift_unit, dq_bytes); });
  }
  prepare_captured();
}

int64_t BackwardCall::prepare_dq(const Layout& layout) {
  const int64_t elements = int64_t{p_.batches} * p_.heads * p_.padded_queries * layout.dq_columns;
  p_.splits = ceil_div(p_.keys, layout.keys);
  p_.slices = 1;
  if (deterministic()) {
    // Each block needs its own slice of `dq_sum`, so there are only enough to fill the GPU, and few enough to bound the
    // memory.
    constexpr int most_slices = 16;
    const int to_fill = ceil_div(2 * driver::properties().sm_count, p_.batches * p_.kv_heads);
    p_.splits = p_.slices = std::min({p_.splits, to_fill, most_slices});
    p_.slice_stride = elements;
  }
  const int64_t bytes = ceil_div<int64_t>(p_.slices * elements * element_size(wide(args_.dq.dtype)), sizeof(Zeros)) *
                        int64_t{sizeof(Zeros)};
  if (bytes > 0) p_.dq_sum = dq_sum_.emplace(Device::cuda, bytes).data();
  return bytes;
}

void BackwardCall::prepare_captured() {
  if (!has_captured_gradients(args_.forward)) return;
  BoundVariant variant = *args_.forward.variant;
  const int real_bytes = element_size(variant.program.real());
  int64_t elements = 0;
  for (const View& gradient : variant.gradients) elements += gradient.numel();
  p_.captured_sums = zeros(captured_sums_, elements * real_bytes);
  if (deterministic()) {
    p_.captured_exact = static_cast<ExactSum*>(zeros(captured_exact_, elements * int64_t{sizeof(ExactSum)}));
  }
  // With all of them in one buffer, an element's address gives a small index for the GradientTables and the exact sums.
  char* next = captured_sums_->data<char>();
  for (View& gradient : variant.gradients) {
    gradient.data = next;
    next += gradient.numel() * real_bytes;
  }
  p_.arguments = variant_arguments(variant);
}

void BackwardCall::finish_captured() const {
  if (!has_captured_gradients(args_.forward)) return;
  int64_t first = 0;
  for (const View& gradient : args_.forward.variant->gradients) {
    (gradient.dtype == float64 ? start_captured_totals<double> : start_captured_totals<float>)(p_, gradient, first);
    first += gradient.numel();
  }
}

}  // namespace flashgrad::detail::cuda::flash
