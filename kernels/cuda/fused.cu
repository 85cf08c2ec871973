#include "fused.h"

#include "../backend/backend.h"
#include "../expr/fused.h"
#include "../expr/printer.h"
#include "jit.h"

namespace flashgrad::detail::cuda {
namespace {

static_assert(FusedLayout::max_views == FusedArgs::max_views && FusedLayout::max_rank == Shape::max_rank);

/// Whether each row is whole aligned runs, or one element repeated.
bool allows_long_runs(const View& view) {
  constexpr int length = FusedLayout::long_run;
  if (view.shape.back() % length != 0) return false;
  if (view.strides.back() != 1) return view.strides.back() == 0;
  const auto aligned = [](int64_t stride) { return stride % length == 0; };
  return view.is_aligned(length * element_size(view.dtype)) &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, aligned);
}

}  // namespace

void CudaBackend::fused(const FusedArgs& args) {
  const std::vector<View> views = args.coalesced_views();
  const bool long_runs = std::all_of(views.begin(), views.end(), allows_long_runs);
  Shape sizes = views[0].shape;
  if (long_runs) sizes.back() /= FusedLayout::long_run;

  FusedKernel kernel{{}, {sizes.numel(), sizes.size()}, arguments_of(*args.program), index_guard(args.op)};
  std::copy(sizes.begin(), sizes.end(), kernel.layout.sizes);
  for (size_t i = 0; i < views.size(); ++i) {
    std::copy(views[i].strides.begin(), views[i].strides.end(), kernel.layout.strides[i]);
    kernel.layout.data[i] = views[i].data;
  }
  const auto& functions = compiled(args.source(), {"fused_elements", "fused_runs"});
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(sizes.numel(), FusedKernel::threads), 1 << 16);
  driver::launch(functions[long_runs ? 1 : 0], {args.op, blocks, FusedKernel::threads}, &kernel, sizeof kernel);
}

void CudaBackend::source_kernel(const SourceKernelArgs& args) {
  driver::launch(compiled(*args.source, {"user_kernel"})[0], {args.name, args.blocks, args.threads}, args.words.data(),
                 args.words.size() * sizeof(uint64_t));
}

}  // namespace flashgrad::detail::cuda
