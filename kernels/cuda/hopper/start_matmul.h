// The host's side of matmul.h. Its matrices are views of [1, rows, columns].
#pragma once

#include <algorithm>

#include "../launch.h"
#include "matmul.h"

namespace flashgrad::detail::cuda {

inline int64_t matmul_tiles(const View& out) {
  return ceil_div<int64_t>(out.shape[1], matmul_rows) * ceil_div<int64_t>(out.shape[2], matmul_columns);
}

/// Whether the GPU has the kernel, `out` has the tiles to occupy it, and TMA can move all the matrices. That takes
/// bfloat16, at least 128 rows, widths that are multiples of 8, and one tile of 128 x 256 results for every two SMs.
inline bool suits_hopper_matmul(const View& out, std::initializer_list<View> others) {
  const auto fits = [](const View& matrix) {
    constexpr int64_t most = int64_t{1} << 30;
    return matrix.dtype == bfloat16 && matrix.shape[0] == 1 && matrix.shape[1] <= most && matrix.shape[2] <= most &&
           matrix.strides[2] == 1 && matrix.strides[1] > 0 && matrix.strides[1] % 8 == 0 && matrix.shape[2] % 8 == 0 &&
           matrix.is_aligned(16);
  };
  const driver::Properties& gpu = driver::properties();
  return gpu.compute_capability == 90 && out.shape[1] >= matmul_rows && 2 * matmul_tiles(out) >= gpu.sm_count &&
         fits(out) && std::all_of(others.begin(), others.end(), fits);
}

/// For an epilogue's tensors, `box_rows` is `warp_rows`.
inline TensorMap matrix_map(View matrix, int box_rows) {
  matrix.shape.insert(0, 1);
  matrix.strides.insert(0, 0);
  TensorMap map;
  driver::tensor_map(map, matrix, box_rows, box_side);
  return map;
}

/// `b` is given as it lies in memory; see `DownB` in matmul.h.
template <bool DownB, class Epilogue>
void start_matmul(const char* name, const View& a, const View& b, const Epilogue& epilogue,
                  const int* only_if = nullptr) {
  using Kernel = Matmul<DownB, Epilogue>;
  const auto count = [](int64_t size, int64_t each) { return static_cast<unsigned>(ceil_div(size, each)); };
  const Bands tiles = {count(a.shape[1], matmul_rows), count(b.shape[DownB ? 2 : 1], matmul_columns), 32};
  launch(
      name, std::min<int64_t>(tiles.jobs(), driver::properties().sm_count),
      Kernel{
          {}, matrix_map(a, box_side), matrix_map(b, box_side), epilogue, tiles, count(a.shape[2], box_side), only_if},
      sizeof(typename Kernel::Shared));
}

}  // namespace flashgrad::detail::cuda
