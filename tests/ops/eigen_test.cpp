#include <flashgrad/eigen.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(EigenMatrices);

TEST_P(EigenMatrices, KeepTheirRowsAndColumnsBothWays) {
  Eigen::MatrixXd matrix(2, 3);
  matrix << 1, 2, 3, 4, 5, 6;
  const Tensor x = from_eigen(matrix, {.device = device()});
  EXPECT_EQ(x.dtype(), float64);
  EXPECT_EQ(x.device(), device());
  EXPECT_TRUE(same(x, reshape(arange(1, 7), {2, 3})));
  EXPECT_TRUE(same(from_eigen(matrix.array().col(1)), tensor({2, 5})));
  EXPECT_EQ(from_eigen(Eigen::MatrixXd(0, 3)).shape(), Shape({0, 3}));

  EXPECT_TRUE(to_eigen<double>(to(transpose(x), bfloat16)) == matrix.transpose());
  EXPECT_TRUE(to_eigen<double>(select(x, 1, 1)) == matrix.col(1));
  EXPECT_TRUE(throws([] { to_eigen<double>(ones({1, 2, 3})); }, {"to_eigen", "[1, 2, 3]"}));
}

}  // namespace
}  // namespace flashgrad::test
