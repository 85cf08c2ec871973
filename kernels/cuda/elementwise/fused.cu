// Launches generated kernels, and the built-in reduction along rows, which shares their code.
#include "../fused.h"

#include <mutex>
#include <unordered_map>

#include "../../expr/fused_source.h"
#include "../../expr/printer.h"
#include "../grid.h"
#include "../jit.h"
#include "row_reduction.h"

namespace flashgrad::detail::cuda {
namespace {

static_assert(fused_max_rank == Shape::max_rank && fused_max_masks == FusedArgs::max_masks &&
              most_row_threads * pack_size == longest_fused_row);

constexpr size_t reduction_bytes = most_row_threads / warp_size * sizeof(double);
constexpr int64_t end_of_32_bits = int64_t{1} << 31;

FusedSize size_of(int64_t value) {
  if (value >= end_of_32_bits) return {value};
  const int shift = static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
  return {value, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift), value)), shift};
}

FusedGrid grid_of(const Shape& shape, bool reduces) {
  const int outer_rank = shape.size() - 1;
  FusedGrid grid = {shape.sub(0, outer_rank).numel(), shape.back(), fused_threads};
  int64_t row_threads = ceil_div<int64_t>(grid.columns, pack_size);
  if (reduces) {
    row_threads = row_threads <= warp_size ? threads_for(row_threads, warp_size)
                                           : ceil_div<int64_t>(row_threads, warp_size) * warp_size;
    grid.block_threads = static_cast<int>(std::max<int64_t>(fused_threads / row_threads, 1) * row_threads);
  }
  grid.row_threads = size_of(row_threads);
  grid.outer_rank = std::max(outer_rank, 1);
  for (int dim = 0; dim < outer_rank; ++dim) grid.sizes[dim] = size_of(shape[dim]);
  return grid;
}

int64_t blocks_of(const FusedGrid& grid) {
  return ceil_div<int64_t>(grid.rows * grid.row_threads.value, grid.block_threads);
}

/// A dropout mask counts as packed only if each pack is a whole group of its random bits.
FusedView fused_view(const View& view, bool is_mask = false) {
  FusedView result = {view.data, {}, view.strides.back(), view.strides.back() == 1};
  const int64_t bytes = std::min(pack_size * element_size(view.dtype), 16);
  for (int dim = 0; dim + 1 < view.shape.size(); ++dim) {
    result.strides[dim] = view.strides[dim];
    if (view.shape[dim] > 1 && view.strides[dim] * element_size(view.dtype) % bytes != 0) result.in_packs = false;
  }
  if (!is_mask && !view.is_aligned(bytes)) result.in_packs = false;
  return result;
}

bool needs_64_bits(const FusedGrid& grid, std::span<const View> views) {
  int64_t largest = blocks_of(grid) * grid.block_threads + grid.columns;
  for (const View& view : views) {
    int64_t last = 0;
    for (int dim = 0; dim < view.shape.size(); ++dim) last += view.strides[dim] * (view.shape[dim] - 1);
    largest = std::max(largest, last);
  }
  return largest >= end_of_32_bits;
}

driver::Function kernel_for(const FusedArgs& args, const FusedForm& form) {
  static std::mutex mutex;
  static std::unordered_map<std::string, driver::Function> known;
  std::string key = fused_key(args, form);
  std::unique_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  lock.unlock();
  const driver::Function function = compiled(fused_source(args, form), {"fused_kernel"})[0];
  lock.lock();
  return known[std::move(key)] = function;
}

template <class In, class T>
struct ReduceRows : KernelOf<most_row_threads> {
  FusedGrid grid;
  FusedView views[2];
  DType out_dtype;
  Combine combine;

  FG_DEVICE void operator()() const {
    const FusedThread<uint32_t, 2> thread(grid, views);
    const T total = thread.template reduce<T>(combine, thread.template load<In>(1).values());
    if (thread.leads_a_row()) Elements{views[0].data, out_dtype}.write(thread.offset(0), total);
  }
};

}  // namespace

void reduce_short_rows(const ReduceArgs& args) {
  const int64_t columns = args.in.shape[1], most_rows = end_of_32_bits / 2 / columns;
  for (int64_t first = 0; first < args.in.shape[0]; first += most_rows) {
    const int64_t rows = std::min(most_rows, args.in.shape[0] - first);
    const View in = reshaped(sliced(args.in, first, rows), {rows, columns});
    const View out = {sliced(args.out, first, rows).data, args.out.dtype, in.shape, {1, 0}};
    const FusedGrid grid = grid_of(in.shape, true);
    with_floating_type(in.dtype, [&](auto type) {
      using In = decltype(type);
      const auto start = [&](auto total) {
        using Kernel = ReduceRows<In, decltype(total)>;
        const Kernel kernel = {{}, grid, {fused_view(out), fused_view(in)}, out.dtype, args.combine};
        launch("reduce", blocks_of(grid), kernel, reduction_bytes, grid.block_threads);
      };
      args.combine == Combine::sum_of_squares&& out.dtype == float64 ? start(double{}) : start(Wide<In>{});
    });
  }
}

bool CudaBackend::can_fuse() { return driver::has_compiler(); }

void CudaBackend::fused(const FusedArgs& args) {
  const std::vector<View> views = args.coalesced_views();
  const bool reduces = args.reduces();

  FusedParameters<FusedArgs::max_views> parameters{};
  static_assert(sizeof parameters <= 4096, "older drivers take 4 KB of arguments");
  const FusedGrid& grid = parameters.grid = grid_of(views[0].shape, reduces);
  if (!args.checks.empty()) parameters.guard = index_guard(args.op);
  parameters.arguments = arguments_of(*args.program);
  for (size_t i = 0, masks = 0; i < views.size(); ++i) {
    const bool is_mask = i >= args.outputs.size() && args.is_mask(i - args.outputs.size());
    parameters.views[i] = fused_view(views[i], is_mask);
    if (is_mask) parameters.masks[masks++] = *views[i].as<Dropout>();
  }
  const driver::Function kernel = kernel_for(args, {per_row_views(views), needs_64_bits(grid, views)});
  driver::launch(kernel, {args.op, blocks_of(grid), grid.block_threads, reduces ? reduction_bytes : 0}, &parameters,
                 sizeof parameters);
}

void CudaBackend::source_kernel(const SourceKernelArgs& args) {
  driver::launch(compiled(*args.source, {"user_kernel"})[0], {args.name, args.blocks, args.threads}, args.words.data(),
                 args.words.size() * sizeof(uint64_t));
}

}  // namespace flashgrad::detail::cuda
