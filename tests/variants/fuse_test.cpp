#include "references.h"

#ifdef FLASHGRAD_HAS_NVRTC
#include <flashgrad/kernels/cuda/driver/nvrtc.h>
#include <flashgrad/kernels/expr/fused_source.h>
#endif

namespace flashgrad::test {
namespace {

FG_DEVICE_SUITE(Fuse);

const auto swiglu = [](const auto& gate, const auto& up) { return silu(gate) * up; };

void expect_swiglu(Device device, DType dtype, const Shape& a, const Shape& b,
                   const std::function<Tensor(Tensor)>& view) {
  SCOPED_TRACE(to_string(a) + " and " + to_string(b) + " in " + name(dtype));
  expect_agreement(
      {"", device, {}, dtype}, {exact_randn(a), exact_randn(b)},
      [&](const Tensors& x) { return fuse(swiglu)(view(x[0]), x[1]); },
      [&](const Tensors& x) { return swiglu(view(x[0]), x[1]); });
}

TEST_P(Fuse, SwigluMatchesItsComposedFormInEveryLayout) {
  const auto whole = [](Tensor x) { return x; };
  for (const DType dtype : {float32, bfloat16, float16}) expect_swiglu(device(), dtype, {9, 2052}, {9, 2052}, whole);
  expect_swiglu(device(), float32, {3, 7}, {3, 7}, whole);
  expect_swiglu(device(), float32, {}, {}, whole);
  expect_swiglu(device(), float32, {3, 1, 8}, {5, 1}, whole);
  expect_swiglu(device(), float32, {8, 5}, {5, 8}, [](const Tensor& x) { return transpose(x); });
  expect_swiglu(device(), float32, {5, 16}, {5, 8}, [](const Tensor& x) { return slice(x, 1, 8); });
  expect_swiglu(device(), float32, {5, 16}, {5, 8}, [](const Tensor& x) { return slice(x, 1, 1, 9); });

  const Tensor none = zeros({0, 3}, on(float32, true));
  backward(sum(fuse(swiglu)(none, none)));
  EXPECT_EQ(none.grad().shape(), Shape({0, 3}));
}

TEST_P(Fuse, CapturedTensorsGetGradientsAndTheirIndicesAreChecked) {
  const Tensor gain = randn({}, on(float64, true));
  const Tensor table = randn({3}, on(float64, true));
  const auto scaled =
      fuse([&](const Expr& x, const Expr& id) { return tanh(x * at(gain)) * at(table, id) + at(table, 0); });
  const Tensor ids = tensor({2, 0, 2, 1}, {4}, on(int64));
  const Tensor x = randn({2, 4}, on(float64, true));

  EXPECT_TRUE(close(scaled(x, ids), tanh(x * gain) * index_select(table, 0, ids) + select(table, 0, 0), 1e-12));
  const GradcheckResult result = gradcheck([&](const Tensors&) { return scaled(x, ids); }, {x, gain, table});
  EXPECT_TRUE(result) << result.message;
  EXPECT_TRUE(throws([&] { scaled(x, ids + 1).to_vector(); }, {"fuse", "index 3", "out of range"}));
}

TEST(Fused, FollowsTheTypesOfPlainOps) {
  const Tensor big = tensor({(int64_t{1} << 60) + 1, int64_t{-7}});
  const Tensor exact = fuse([](const Expr& i) { return i % 4 + i; })(big);
  EXPECT_EQ(exact.to_vector<int64_t>(), (std::vector<int64_t>{(int64_t{1} << 60) + 2, -6}));
  EXPECT_EQ(fuse([](const Expr& i) { return i / 2; })(big).dtype(), float32);
  EXPECT_EQ(fuse([](const Expr& x) { return x > 0.5; })(ones({2})).dtype(), boolean);
  EXPECT_EQ(fuse(swiglu)(ones({2}, {bfloat16}), ones({2}, {float64})).dtype(), float64);
}

TEST(Fused, SeesTheCurrentValueOfACapturedNumber) {
  double factor = 2;
  const auto scaled = fuse([&](const Expr& x) { return x * factor; });
  const Tensor x = ones({}).set_requires_grad();
  const Tensor first = scaled(x);
  factor = 3;
  EXPECT_EQ(scaled(x).item(), 3);
  EXPECT_EQ(grad({first}, {x})[0].item(), 2);
}

TEST(Fused, MistakesAreNamed) {
  EXPECT_TRUE(throws([] { fuse(swiglu)(ones({2}), ones({3})); }, {"fuse", "[2]", "[3]"}));
  EXPECT_TRUE(throws([] { fuse(swiglu)(ones({2}), Tensor()); }, {"fuse", "undefined"}));
  const Tensor x = ones({}).set_requires_grad();
  EXPECT_TRUE(throws([&] { backward(grad({fuse(swiglu)(x, x)}, {x}, {.create_graph = true})[0]); }, {"fuse"}));
}

TEST(Fused, EachKindOfInstructionCompilesWithNvrtc) {
#ifdef FLASHGRAD_HAS_NVRTC
  using detail::Formula;
  detail::Program program(float32);
  const int table = program.capture({nullptr, bfloat16, {5}, {1}});
  const detail::Value id = program.input(1, true);
  detail::Value x = program.apply(Formula::add, program.input(0, false), program.read(table, {id}));
  x = program.apply(Formula::add, x, program.apply(Formula::remainder, program.as_integer(x), id));
  for (const Formula formula : {Formula::sigmoid, Formula::gelu, Formula::erf, Formula::maximum, Formula::where}) {
    x = program.apply(formula, x, program.number(0.5), x);
  }
  const auto checks = index_checks(program, x, std::vector(2, detail::interval::anything()));
  ASSERT_EQ(checks.size(), 1);
  for (const DType half : {bfloat16, float16}) {
    const detail::FusedArgs args = {"fuse", &program, {{.dtype = half}, {.dtype = uint8}}, {{.dtype = half}},
                                    {x},    checks};

    const auto compiled = detail::cuda::nvrtc::compile(fused_source(args, {.needs_64_bits = half == float16}), 80);
    EXPECT_NE(compiled.binary.find("fused_kernel"), std::string::npos);
    EXPECT_EQ(compiled.log.find("warning"), std::string::npos) << compiled.log;
    EXPECT_NE(compiled.log.find(" 0 bytes spill stores"), std::string::npos) << compiled.log;
  }
#else
  GTEST_SKIP() << "no CUDA toolkit was found";
#endif
}

}  // namespace
}  // namespace flashgrad::test
