// One kind of matrix product, as cuBLASLt sees it.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "../../backend/arguments.h"
#include "library.h"

namespace flashgrad::detail::cuda::driver {

/// How much of `bias` and `activated` the product's own kernel applies.
enum class Fusion : unsigned char { none, bias, all };

/// Serves all arguments that have the same `product_key`. One thread at a time may use products.
class Product {
 public:
  Product(const MatmulArgs& args, Fusion fusion);

  /// cuBLASLt's candidates, its favourite first. There are none if it cannot fuse that much.
  std::vector<cublasLtMatmulAlgo_t> algorithms(const MatmulArgs& args, int most) const;
  /// The product and all of its epilogue, fused or not.
  void run(const MatmulArgs& args, const cublasLtMatmulAlgo_t& algorithm) const;

 private:
  void point_at(const MatmulArgs& args) const;

  Fusion fusion_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation_;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> left_, right_, result_;
};

/// Throws if it is not installed.
Library open_cublas_lt();
/// cuBLASLt's.
size_t library_version();
/// The fusions that are worth trying, the fullest first.
std::vector<Fusion> fusions(const MatmulArgs& args);
/// Everything about the arguments that bears on which algorithms are valid, or on which is fastest.
std::vector<int64_t> product_key(const MatmulArgs& args);

}  // namespace flashgrad::detail::cuda::driver
