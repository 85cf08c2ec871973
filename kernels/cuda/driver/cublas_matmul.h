// One shape and layout of matmul, described to cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "../../backend/arguments.h"
#include "library.h"

namespace flashgrad::detail::cuda::driver {

/// How much of the epilogue (`bias` and `activated`) cuBLASLt's kernel applies.
enum class Fusion : unsigned char { none, bias, all };

/// Serves all arguments that have the same `matmul_key`. Only one thread at a time may use any of these.
class CublasMatmul {
 public:
  CublasMatmul(const MatmulArgs& args, Fusion fusion);

  /// cuBLASLt's candidates, its first suggestion first. There are none if it cannot fuse that much.
  std::vector<cublasLtMatmulAlgo_t> algorithms(const MatmulArgs& args, int most) const;
  /// The matmul and all of its epilogue, fused or not.
  void run(const MatmulArgs& args, const cublasLtMatmulAlgo_t& algorithm) const;

 private:
  void point_at(const MatmulArgs& args) const;

  Fusion fusion_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> left_, right_, result_;
};

/// Throws if it is not installed.
Library open_cublas_lt();
/// cuBLASLt's version.
size_t library_version();
/// The levels of fusion that are worth trying, the highest first.
std::vector<Fusion> fusions(const MatmulArgs& args);
/// Everything about the arguments that bears on which algorithms are valid, or on which is fastest.
std::vector<int64_t> matmul_key(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda::driver
