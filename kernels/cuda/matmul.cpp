// Sends each matmul to the kernel that serves it.
#include "../backend/matmul_fallbacks.h"
#include "driver.h"
#include "few_rows.h"
#include "hopper/activated_matmul.h"

namespace flashgrad::detail::cuda {

void CudaBackend::matmul(const MatmulArgs& args) {
  // cuBLASLt puts the batch on a grid dimension that holds no more than this.
  constexpr int64_t max_batch = 65535;
  if (multiply_few_rows(args) || multiply_and_activate(args)) return;

  const int64_t batch = args.out.shape[0];
  for (int64_t first = 0; first < batch; first += max_batch) {
    MatmulArgs part = args;
    for (View* view : {&part.out, &part.a, &part.b, &part.activated, &part.slope_at, &part.addend}) {
      *view = sliced(*view, first, std::min(max_batch, batch - first));
    }
    const bool widens = args.a.dtype == bfloat16 && driver::properties().compute_capability < 80;
    if (widens || args.a.dtype == float64 || args.out.shape[2] % 8 != 0) part = fold_bias(*this, part);
    widens ? multiply_in_float32(*this, Device::cuda, part) : driver::matmul(part);
  }
}

}  // namespace flashgrad::detail::cuda
