// Division by a multiplication and a shift, at sizes that no tensor in a test reaches.
#include <flashgrad/kernels/cuda/divisor.h>

#include "testing.h"

namespace flashgrad::test {
namespace {

TEST(Divisor, IsExactAroundPowersOfTwoAndItsOwnMultiples) {
  std::vector<int64_t> edges = {INT64_MAX};
  for (int bit = 1; bit < 63; ++bit) {
    for (const int64_t beside : {-1, 0, 1}) edges.push_back((int64_t{1} << bit) + beside);
  }
  for (const int64_t value : edges) {
    const detail::cuda::Divisor divisor(value);
    for (const int64_t edge : edges) {
      const int64_t multiple = std::max(edge - edge % value, value);
      for (const int64_t n : {edge, multiple, multiple - 1}) {
        ASSERT_EQ(std::pair(n / divisor, n % divisor), std::pair(n / value, n % value)) << n << " by " << value;
      }
    }
  }
}

}  // namespace
}  // namespace flashgrad::test
