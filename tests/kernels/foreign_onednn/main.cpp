// Makes oneDNN look like a build on TBB, by standing in for two of its functions. flashgrad must then do without it.
#include <dnnl.h>
#include <flashgrad/flashgrad.h>

#include <cstdlib>

namespace fg = flashgrad;

const dnnl_version_t* dnnl_version() {
  static const dnnl_version_t on_tbb = {.cpu_runtime = DNNL_RUNTIME_TBB};
  return &on_tbb;
}

dnnl_status_t dnnl_engine_create(dnnl_engine_t* /*engine*/, dnnl_engine_kind_t /*kind*/, size_t /*index*/) {
  std::abort();
}

int main() {
  const fg::Tensor sums = fg::conv2d(fg::ones({2, 4, 8, 8}), fg::ones({4, 4, 3, 3}));
  return fg::mean(sums).item() == 36 && !fg::device_info(fg::cpu).fast_bfloat16 ? 0 : 1;
}
