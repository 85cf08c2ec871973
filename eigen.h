// Copies between tensors and Eigen matrices. It needs Eigen's headers, so flashgrad.h leaves it out.
#pragma once

#include <Eigen/Core>

#include "ops/creation.h"

namespace flashgrad {

/// Copies an Eigen matrix, array or expression to a tensor, in its own dtype unless `options` names another. A type
/// that is a vector at compile time gives one dimension, and any other gives two.
template <class Derived>
Tensor from_eigen(const Eigen::DenseBase<Derived>& matrix, const TensorOptions& options = {}) {
  const Eigen::Matrix<typename Derived::Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> rows = matrix;
  const Shape shape = Derived::IsVectorAtCompileTime ? Shape{rows.size()} : Shape{rows.rows(), rows.cols()};
  return tensor(std::span(rows.data(), static_cast<size_t>(rows.size())), shape, options);
}

/// Copies a 2-D tensor, or a 1-D one as a column, to an Eigen matrix of T. The tensor may be on any device.
template <class T = float>
Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic> to_eigen(const Tensor& x) {
  if (x.dim() != 1 && x.dim() != 2) throw Error("to_eigen: needs a vector or a matrix, not " + to_string(x.shape()));
  Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> rows(x.size(0), x.dim() == 2 ? x.size(1) : 1);
  x.copy_to(std::span(rows.data(), static_cast<size_t>(rows.size())));
  return rows;
}

}  // namespace flashgrad
