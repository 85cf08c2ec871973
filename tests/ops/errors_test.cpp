// A wrong shape, dtype, device or index gives an error with the op and the values.
#include <cmath>

#include "testing.h"

namespace flashgrad::test {
namespace {

struct Mistake {
  const char* code;
  void (*action)();
  std::array<const char*, 3> message_parts;
};

#define TRY(...) #__VA_ARGS__, [] { (void)(__VA_ARGS__); }

Device here = cpu;

Tensor x(const Shape& shape, DType dtype = float32) { return ones(shape, {dtype, here}); }
Tensor ids(std::initializer_list<int> values, const Shape& shape = {-1}) { return tensor(values, shape, {{}, here}); }
Tensor leaf(const Shape& shape) { return x(shape).set_requires_grad(); }

constexpr int64_t huge = int64_t{1} << 62;

// clang-format off
const Mistake bad_arguments[] = {
    {TRY(x({2, 3}) + x({4})), {"add", "[2, 3]", "[4]"}},
    {TRY(x({2}) * Tensor()), {"mul", "undefined"}},
    {TRY(exp(Tensor())), {"undefined"}},
    {TRY(-x({2}, boolean)), {"neg", "bool"}},
    {TRY(x({2}, boolean) - x({2}, boolean)), {"sub", "bool"}},
    {TRY(pow(x({2}, int64), -1)), {"pow", "-1"}},
    {TRY(x({2}, int64) % 0), {"remainder", "zero"}},
    {TRY(floor_divide(x({2}, int64), 0)), {"floor_divide", "zero"}},
    {TRY(clamp(x({2}), {}, {})), {"clamp"}},
    {TRY(where(x({2}), 1, 0)), {"where", "bool", "float32"}},
    {TRY(where(x({2}, boolean), x({3}), 0)), {"where", "[2]", "[3]"}},
    {TRY(masked_fill(x({2}), x({2}, int64), 0)), {"masked_fill", "bool", "int64"}},
    {TRY(masked_fill(x({2}), x({3}, boolean), 0)), {"masked_fill", "[2]", "[3]"}},

    {TRY(zeros({2, -3})), {"[2, -3]"}},
    {TRY(zeros({huge, huge})), {"4611686018427387904"}},
    {TRY(zeros({2}, {int64, here, true})), {"int64"}},
    {TRY(full({2}, 300, {uint8})), {"full", "300", "uint8"}},
    {TRY(fill_(x({2}, int64), NAN)), {"fill_", "nan", "int64"}},
    {TRY(eye(-1)), {"eye", "-1"}},
    {TRY(arange(0, 5, 0)), {"arange", "step"}},
    {TRY(arange(257, {uint8})), {"arange", "uint8", "256"}},
    {TRY(arange(0, INFINITY)), {"arange", "inf"}},
    {TRY(linspace(0, 1, -2)), {"linspace", "-2"}},
    {TRY(tensor({1, 2, 3}, {2, 2})), {"tensor", "3", "[2, 2]"}},

    {TRY(sum(x({2, 3}), 2)), {"sum", "2"}},
    {TRY(sum(x({2, 3}), {1, -1})), {"sum", "1"}},
    {TRY(mean(x({2}, int64))), {"mean", "int64"}},
    {TRY(var(x({2}), -3)), {"var", "-3"}},
    {TRY(amax(x({2, 0}), 1)), {"amax", "[2, 0]"}},
    {TRY(argmin(x({0}))), {"argmin", "[0]"}},
    {TRY(max(x({2}), 5)), {"max", "5"}},
    {TRY(cumsum(x({2}), 4)), {"cumsum", "4"}},
    {TRY(softmax(x({2}), 3)), {"softmax", "3"}},
    {TRY(log_softmax(x({2}, int64))), {"log_softmax", "int64"}},
    {TRY(logsumexp(x({2}), 3)), {"logsumexp", "3"}},

    {TRY(matmul(x({8, 32}), x({64, 10}))), {"matmul: inner sizes differ: [8, 32] x [64, 10]"}},
    {TRY(matmul(x({2, 1, 4}), x({3, 4, 1}))), {"matmul", "2", "3"}},
    {TRY(matmul(x({}), x({1}))), {"matmul", "[]"}},
    {TRY(matmul(x({2}), x({2}, float64))), {"matmul", "float32", "float64"}},
    {TRY(matmul(x({2}, int64), x({2}, int64))), {"matmul", "int64"}},
    {TRY(baddbmm(x({5}), x({1, 2, 3}), x({1, 3, 4}))), {"baddbmm", "[5]"}},
    {TRY(baddbmm(x({}), x({2, 3}), x({3, 4}))), {"baddbmm", "[2, 3]"}},
    {TRY(linear(x({2, 3}), x({4, 5}))), {"linear", "[2, 3]", "[4, 5]"}},
    {TRY(linear(x({2, 3}), x({4, 3}), x({3}))), {"linear", "bias", "[3]"}},

    {TRY(reshape(x({2, 3}), {4, 2})), {"reshape", "6", "[4, 2]"}},
    {TRY(reshape(x({2, 3}), {-1, -1})), {"reshape", "[-1, -1]"}},
    {TRY(reshape(x({0}), {0, -1})), {"reshape", "[0, -1]"}},
    {TRY(reshape(x({0}), {huge, 4})), {"reshape", "4611686018427387904"}},
    {TRY(flatten(x({2, 3}), 1, 0)), {"flatten", "1", "0"}},
    {TRY(unflatten(x({6}), 0, {4, -1})), {"unflatten", "[4, -1]"}},
    {TRY(unsqueeze(x({2}), 2)), {"unsqueeze", "2"}},
    {TRY(unsqueeze(x({1, 1, 1, 1, 1, 1, 1, 1}), 0)), {"8"}},
    {TRY(permute(x({2, 3}), {0, 0})), {"permute", "[0, 0]"}},
    {TRY(permute(x({2, 3}), {0})), {"permute", "[0]"}},
    {TRY(transpose(x({2}))), {"transpose", "-2"}},
    {TRY(expand(x({2, 3}), {4, 3})), {"expand", "[2, 3]", "[4, 3]"}},
    {TRY(expand(x({3}), {-1, 3})), {"expand", "[-1, 3]"}},
    {TRY(expand(x({1}), {huge, huge})), {"4611686018427387904"}},
    {TRY(slice(x({4}), 0, 0, 4, -1)), {"slice", "step", "-1"}},
    {TRY(narrow(x({4}), 0, 3, 2)), {"narrow", "3", "2"}},
    {TRY(narrow(x({4}), 0, 1, to_end)), {"narrow", "9223372036854775807"}},
    {TRY(select(x({4}), 0, -5)), {"select", "-5", "4"}},
    {TRY(select(x({}), 0, 0)), {"select"}},
    {TRY(unfold(x({4}), 0, 5, 1)), {"unfold", "5", "4"}},
    {TRY(unfold(x({4}), 0, 2, 0)), {"unfold", "0"}},

    {TRY(cat({})), {"cat"}},
    {TRY(cat({x({2, 3}), x({2, 4})})), {"cat", "[2, 3]", "[2, 4]"}},
    {TRY(cat({x({}), x({})})), {"cat"}},
    {TRY(stack({x({2}), x({3})})), {"stack", "[2]", "[3]"}},
    {TRY(split(x({4}), 0)), {"split", "0"}},
    {TRY(split(x({4}), {1, 2})), {"split", "4"}},
    {TRY(split(x({4}), {-1, 5})), {"split", "-1"}},
    {TRY(chunk(x({4}), 0)), {"chunk", "0"}},
    {TRY(unbind(x({}))), {"unbind"}},
    {TRY(pad(x({4}), {1, 1, 1})), {"pad", "3"}},
    {TRY(pad(x({4}), {-3, -2})), {"pad", "-3"}},
    {TRY(repeat(x({2, 3}), {2})), {"repeat", "[2, 3]", "[2]"}},
    {TRY(repeat_interleave(x({2}), -1, 0)), {"repeat_interleave", "-1"}},

    {TRY(gather(x({2, 3}), 1, x({2, 3}))), {"gather", "float32"}},
    {TRY(gather(x({2, 3}), 1, ids({0}))), {"gather", "[2, 3]", "[1]"}},
    {TRY(gather(x({2, 3}), 1, ids({0, 0, 0}, {3, 1}))), {"gather", "[2, 3]", "[3, 1]"}},
    {TRY(scatter_add(x({3}), 0, ids({0, 1}), x({1}))), {"scatter_add", "[2]", "[1]"}},
    {TRY(scatter_add(x({3}), 0, ids({0}), x({1}, float64))), {"scatter_add", "float32", "float64"}},
    {TRY(index_select(x({3}), 0, ids({0, 1}, {2, 1}))), {"index_select", "[2, 1]"}},
    {TRY(embedding(ids({0}), x({3}))), {"embedding", "[3]"}},
    {TRY(embedding(x({1}, boolean), x({3, 2}))), {"embedding", "bool"}},
    {TRY(tril(x({3}))), {"tril", "[3]"}},
    {TRY(flip(x({3}), 1)), {"flip", "1"}},
    {TRY(topk(x({3}), 4)), {"topk", "4", "3"}},

    {TRY(conv1d(x({1, 1, 4}), to(x({1, 1, 3}), float64))), {"conv1d", "the input is float32", "weight float64"}},
    {TRY(conv1d(x({1, 1, 4}), x({1, 1, 3}), x({2}))), {"conv1d", "bias", "[1, 1, 3]"}},
    {TRY(conv2d(x({1, 3, 4, 4}), x({2, 2, 3, 3}))), {"conv2d", "[1, 3, 4, 4]", "[2, 2, 3, 3]"}},
    {TRY(conv2d(x({1, 1, 2, 2}), x({1, 1, 3, 3}))), {"conv2d", "2", "3"}},
    {TRY(conv2d(x({1, 1, 2, 2}), x({1, 1, 1, 1}), x({2}))), {"conv2d", "bias", "[2]"}},
    {TRY(conv2d(x({1, 1, 2, 2}), x({1, 1, 1, 1}), {}, {.stride = 0})), {"conv2d", "stride", "0"}},
    {TRY(conv2d(x({1, 1, 2, 2}), x({1, 1, 1, 1}), {}, {.groups = 0})), {"conv2d", "groups", "0"}},
    {TRY(conv2d(x({1, 1, 2, 2}), x({1, 1, 1, 1}, float64))), {"conv2d", "float32", "float64"}},
    {TRY(max_pool2d(x({4, 4}), 2)), {"max_pool2d", "[4, 4]"}},
    {TRY(max_pool2d(x({1, 4, 4}), 2, {.padding = 2})), {"max_pool2d", "padding", "2"}},
    {TRY(avg_pool2d(x({1, 4, 4}), 0)), {"avg_pool2d", "0"}},

    {TRY(layer_norm(x({2, 3}), x({2}))), {"layer_norm", "weight", "[2]"}},
    {TRY(layer_norm(x({}))), {"layer_norm"}},
    {TRY(rms_norm(x({2}, int64))), {"rms_norm", "int64"}},
    {TRY(rms_norm(x({2}), {}, -1)), {"rms_norm", "eps", "-1"}},
    {TRY(add_norm(x({2, 3}), x({3}))), {"add_norm", "[2, 3]", "[3]"}},
    {TRY(rotary(x({1, 2, 2, 3}))), {"rotary", "3"}},
    {TRY(rotary(x({1, 2, 2, 4}), {.heads = 5})), {"rotary", "5"}},
    {TRY(rotary(x({1, 2, 2, 4}), {.base = -2})), {"rotary", "-2"}},

    {TRY(cross_entropy(x({2, 3}), ids({0}))), {"cross_entropy", "[2, 3]", "[1]"}},
    {TRY(cross_entropy(x({2, 3}), x({2}))), {"cross_entropy", "float32"}},
    {TRY(cross_entropy(x({1, 3}), ids({0}), {.label_smoothing = 2})), {"cross_entropy", "2"}},
    {TRY(cross_entropy(x({1, 3}), ids({0}), {.classes = 4})), {"cross_entropy", "4"}},
    {TRY(mse_loss(x({2, 1}), x({2}))), {"mse_loss", "[2, 1]", "[2]"}},
    {TRY(binary_cross_entropy_with_logits(x({2}), x({3}))), {"binary_cross_entropy_with_logits", "[2]", "[3]"}},

    {TRY(add_(x({3}), x({2, 3}))), {"add_", "[3]", "[2, 3]"}},
    {TRY(mul_(x({3}, int64), 0.5)), {"mul_", "int64"}},
    {TRY(div_(x({3}, int64), 2)), {"div_", "int64"}},
    {TRY(add_(leaf({3}), 1)), {"add_", "NoGrad"}},
    {TRY(copy_(x({3}), leaf({3}))), {"copy_", "NoGrad"}},
    {TRY(add_(expand(x({1}), {3}), x({3}))), {"add_"}},
    {TRY(mul_(unfold(x({4}), 0, 2, 1), 2)), {"mul_"}},

    {TRY(rand({2}, {int64})), {"rand", "int64"}},
    {TRY(randint(3, 3, {2})), {"randint", "3"}},
    {TRY(randint(0, 1000, {2}, {uint8})), {"randint", "uint8"}},
    {TRY(randint(0, 1000, {2}, {bfloat16})), {"randint", "bfloat16", "999"}},
    {TRY(randperm(-1)), {"randperm", "-1"}},
    {TRY(randperm(1000, {uint8})), {"randperm", "uint8"}},
    {TRY(multinomial(x({3}), 4)), {"multinomial", "4", "3"}},
    {TRY(multinomial(x({2, 2, 2}), 1)), {"multinomial", "[2, 2, 2]"}},
    {TRY(dropout(x({3}), 1.5)), {"dropout", "1.5"}},
    {TRY(dropout(x({3}), NAN, false)), {"dropout", "nan"}},
};

// Only a kernel sees these, so a GPU reports them at the next synchronisation.
const Mistake bad_values[] = {
    {TRY(gather(x({3}), 0, ids({0, 7}))), {"gather", "7", "3"}},
    {TRY(gather(x({3}), 0, ids({-1}))), {"gather", "-1"}},
    {TRY(gather(x({0}), 0, ids({0}))), {"gather", "0"}},
    {TRY(scatter_add(x({3}), 0, ids({3}), x({1}))), {"scatter_add", "3"}},
    {TRY(index_select(x({2, 3}), 1, ids({9}))), {"index_select", "9", "3"}},
    {TRY(index_select(x({2, 3}), 0, ids({9}))), {"index_select", "9", "2"}},
    {TRY(embedding(ids({1, 65}), x({65, 2}))), {"embedding", "65"}},
    {TRY(embedding(ids({0}), x({0, 2}))), {"embedding", "0"}},
    {TRY(one_hot(ids({4}), 3)), {"one_hot", "4", "3"}},
    {TRY(cross_entropy(x({1, 3}), ids({5}))), {"cross_entropy", "5", "3"}},
    {TRY(cross_entropy(x({1, 8}), ids({6}), {.classes = 5})), {"cross_entropy", "6", "5"}},
    {TRY(multinomial(x({3}) * 0, 1)), {"multinomial"}},
    {TRY(multinomial(ids({2, -1}) * 1.0, 1, true)), {"multinomial"}},
    {TRY(multinomial(x({3}) * NAN, 1)), {"multinomial"}},
    {TRY(multinomial(ids({1, 0, 0}) * 1.0, 2)), {"multinomial"}},
};

const Mistake mixed_devices[] = {
    {TRY(x({2}) + ones({2})), {"add", "cuda", "cpu"}},
    {TRY(where(ones({2}, {boolean}), x({2}), 0)), {"where", "cuda", "cpu"}},
    {TRY(add_(x({2}), ones({2}))), {"add_", "cuda", "cpu"}},
    {TRY(matmul(x({2}), ones({2}))), {"matmul", "cuda", "cpu"}},
    {TRY(baddbmm(ones({1}), x({1, 1, 1}), x({1, 1, 1}))), {"baddbmm", "cuda", "cpu"}},
    {TRY(linear(x({2}), x({2, 2}), ones({2}))), {"linear", "cuda", "cpu"}},
    {TRY(cat({x({2}), ones({2})})), {"cat", "cuda", "cpu"}},
    {TRY(gather(x({2}), 0, arange(2))), {"gather", "cuda", "cpu"}},
    {TRY(scatter_add(x({2}), 0, ids({0}), ones({1}))), {"scatter_add", "cuda", "cpu"}},
    {TRY(index_select(x({2}), 0, arange(2))), {"index_select", "cuda", "cpu"}},
    {TRY(embedding(arange(2), x({2, 2}))), {"embedding", "cuda", "cpu"}},
    {TRY(conv2d(x({1, 1, 1}), ones({1, 1, 1, 1}))), {"conv2d", "cuda", "cpu"}},
    {TRY(layer_norm(x({2}), ones({2}))), {"layer_norm", "cuda", "cpu"}},
    {TRY(add_norm(x({2}), ones({2}))), {"add_norm", "cuda", "cpu"}},
    {TRY(cross_entropy(x({2, 2}), arange(2))), {"cross_entropy", "cuda", "cpu"}},
};
// clang-format on

void expect_errors(std::span<const Mistake> mistakes, Device device) {
  here = device;
  for (const Mistake& mistake : mistakes) {
    const auto& parts = mistake.message_parts;
    const auto action = [&] {
      mistake.action();
      synchronize(device);
    };
    EXPECT_TRUE(throws(action, {parts.begin(), std::find(parts.begin(), parts.end(), nullptr)})) << mistake.code;
  }
  EXPECT_EQ(sum(x({3})).item(), 3) << "the device still works";
}

FG_DEVICE_SUITE(OpErrors);

TEST_P(OpErrors, NameTheOpAndItsArguments) { expect_errors(bad_arguments, device()); }
TEST_P(OpErrors, NameAValueOutOfRange) { expect_errors(bad_values, device()); }

TEST_P(OpErrors, AProbabilityOutOfRangeGivesNoNumber) {
  for (const double p : {-0.5, 1.5}) {
    const auto loss = [&] { return binary_cross_entropy(full({2}, p, on()), ones({2}, on())).item(); };
    EXPECT_TRUE(device() == cpu ? throws(loss, {"binary_cross_entropy", "0 to 1"})
                                : testing::AssertionResult(std::isnan(loss())));
  }
}

TEST(MixedDevices, NameBothCpuAnd_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  expect_errors(mixed_devices, cuda);
}

}  // namespace
}  // namespace flashgrad::test
