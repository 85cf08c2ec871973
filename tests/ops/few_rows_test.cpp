// Linear layers on the few rows of decoding, which have kernels of their own.
#include "testing.h"

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(FewRows);

Tensor in_float64(const Tensor& x) { return to(to(x, cpu), float64); }
double rounding_of(DType dtype) { return dtype == bfloat16 ? 0x1p-8 : dtype == float16 ? 0x1p-11 : 1e-5; }

TEST_P(FewRows, MatchFloat64AtEverySize) {
  manual_seed(0);
  // The depths take one, two and four warps, and several rounds of them. The last is not in whole packs.
  const std::vector<Shape> sizes = {{1, 8, 1},    {2, 72, 7},    {3, 1032, 5},  {4, 2056, 6},
                                    {5, 4104, 3}, {8, 136, 131}, {1, 1544, 67}, {7, 67, 9}};
  for (const DType dtype : {bfloat16, float16, float32}) {
    for (const Shape& size : sizes) {
      SCOPED_TRACE(name(dtype) + (" " + to_string(size)));
      const Tensor x = narrow(randn({size[0], size[1] + 8}, on(dtype)), 1, 8, size[1]);
      const Tensor weight = randn({size[2], size[1]}, on(dtype)) / 32, bias = randn({size[2]}, on(dtype));
      const Tensor reference = linear(in_float64(x), in_float64(weight));
      EXPECT_TRUE(close(linear(x, weight), reference, rounding_of(dtype)));
      const Tensor biased = linear(x, weight, bias);
      EXPECT_TRUE(close(biased, reference + in_float64(bias), rounding_of(dtype)));
      EXPECT_TRUE(close(linear(x, weight, bias, Activation::gelu), gelu(in_float64(biased)), rounding_of(dtype)));
      EXPECT_TRUE(same(linear(x, weight, bias, Activation::relu_squared), relu_squared(biased)));
      const Tensor added = baddbmm(unsqueeze(biased, 0), unsqueeze(x, 0), unsqueeze(transpose(weight), 0), 0.5, 2);
      EXPECT_TRUE(close(squeeze(added, 0), 0.5 * in_float64(biased) + 2 * reference, rounding_of(dtype)));
    }
  }
}

TEST_P(FewRows, GiveTheBitsOfPlainOpsForSwiglu) {
  manual_seed(0);
  for (const DType dtype : {bfloat16, float16, float32, float64}) {
    for (const int64_t rows : {1, 3, 8}) {
      const Tensor x = randn({rows, 1, 72}, on(dtype)), weight = randn({70, 72}, on(dtype)) / 4;
      for (const Tensor& bias : {Tensor(), randn({70}, on(dtype))}) {
        const Tensors halves = chunk(linear(x, weight, bias), 2, -1);
        EXPECT_TRUE(same_bits(linear(x, weight, bias, Activation::swiglu), silu(halves[0]) * halves[1])) << dtype;
      }
    }
  }
  EXPECT_TRUE(throws([] { linear(ones({2}), ones({3, 2}), {}, Activation::swiglu); }, {"even", "[3, 2]"}));
}

TEST(WeightPrefetch, ChangesNoBitAndPassesErrorsOn) {
  const int threads = num_threads();
  const Tensor x = randn({2, 256}, {bfloat16});
  const Tensor first = randn({700, 256}, {bfloat16});
  Tensor second = randn({256, 700}, {bfloat16});
  set_num_threads(1);
  const Tensor expected = linear(linear(x, first), second);
  for (const int count : {2, 3, 5}) {
    set_num_threads(count);
    for (int step = 0; step < 3; ++step) {
      second = clone(second);  // The weight that is expected next has been freed.
      with_weight_prefetch([&] { EXPECT_TRUE(same_bits(linear(linear(x, first), second), expected)); });
    }
    const auto fails_in_a_kernel = [] { index_select(ones({2, 512}), 0, full({64}, 2)); };
    EXPECT_TRUE(throws([&] { with_weight_prefetch([&] { with_weight_prefetch(fails_in_a_kernel); }); }, {"index 2"}));
  }
  set_num_threads(threads);
}

}  // namespace
}  // namespace flashgrad::test
