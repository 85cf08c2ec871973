// A row or a few for every public op. After a change here, run tests/fixtures/ops.py.
#include <cmath>

#include "table.h"

namespace flashgrad::test {
namespace {

// The sets with more than 32,768 elements take several threads, and end in part of a vector.
constexpr const char* few = "[2,3] | [] | [0,3] | int[4]";
constexpr const char* reals = "[2,3] | [] | [0,3] | extreme[12] | nonfinite[7] | [131,259]";
constexpr const char* numbers = "[2,3] | [] | [0,3] | extreme[12] | nonfinite[7] | [131,259] | int[4]";
constexpr const char* positives = "positive[2,3] | positive[] | [0,3] | nonfinite[7] | positive[131,259] | below9[4]";
constexpr const char* pair = "[2,3] [3]";
constexpr const char* pairs =
    "[2,3] [2,3] | [2,1,3] [2,1] | [] [3] | [] [] | [0,3] [3] | [3] int[3] | int[2,3] int[3] | [131,259] [259]";
constexpr const char* compared = "[2,3] [3] | [] [] | [0,3] [3] | ties[12] ties[12] | int[6] [] | nonfinite[7] fixed[]";
constexpr const char* truths = "mask[2,4] mask[4] | mask[] mask[] | mask[0,3] mask[3] | ties[6] below2[6]";
constexpr const char* block = "[2,3,4] | [0,3,4] | [1,3,4] | int[2,3,4]";
constexpr const char* summed = "[2,3,2] | [2,1,1] | [0,3,2] | [2,0,2] | [7,131,37] | [1,11003,3] | [2,3,1031]";
constexpr const char* chosen =
    "[2,3,2] | [2,1,1] | [0,3,2] | ties[2,5,1] | nonfinite[3,3,1] | int[2,3,2] | [7,131,37] | "
    "[1,11003,3] | [1,33001,1] | nonfinite[2,37,1] | nonfinite[1,2053,2]";
constexpr const char* whole = "[2,3] | [] | ties[9] | nonfinite[7] | int[4] | [131,259]";
constexpr const char* scores = "[2,3] | [] | [0,3] | [2,0] | extreme[3,4] | nonfinite[5,2] | [131,259] | [1031,5]";
constexpr const char* images = "[2,2,5,4] | [2,4,5] | [0,2,4,4] | ties[1,1,4,4] | [3,5,47,49]";
constexpr const char* batched_images = "[2,2,5,4] | [1,1,1,3] | [0,2,4,4] | [3,5,47,49]";
constexpr const char* channels =
    "[2,4,3,3] [4] [4] | [5,6] [6] [6] | [9,4,2] [4] [4] | [2,4,9] fixed[4] [4] | [7,6,31,29] [6] [6]";
constexpr const char* classified = "[3,5] below5[3] | [5] below5[] | extreme[3,4] below4[3] | [131,259] below256[131]";
constexpr const char* targeted = "[2,3] [2,3] | [] [] | [0,3] [0,3] | ties[9] ties[9] | [131,259] [131,259]";
constexpr const char* updated = "fixed[2,3] fixed[3] | fixed[] fixed[] | fixed[0,3] fixed[3] | fixed[3] int[3]";
constexpr const char* scattered =
    "[3,2] below3[5,2] [5,2] | [3,3] below3[2,2] [2,2] | [3,2] below3[0,2] [0,2] | [] below1[] [] | "
    "int[3] below3[5] int[5] | [131,67] below131[259,67] [259,67]";
constexpr const char* scattered_rows =
    "[4,2] below3[5,1] [5,2] | int[4,2] below3[5,1] int[5,2] | [259,23] below256[731,1] [731,23]";
constexpr const char* attended =
    "[1,2,2,3] [1,2,3,3] [1,2,3,3] | [2,2,1,2] [2,1,3,2] [2,1,3,3] | [0,1,2,2] [0,1,2,2] [0,1,2,2] | "
    "[2,2,35,24] [2,2,67,24] [2,2,67,24]";

Expr swiglu(const Expr& gate, const Expr& up) { return silu(gate) * up; }
Tensor assigned(const Tensor& x, const Tensor& index, const Tensor& values) {
  Tensor copy = clone(x);
  copy[index] = values;
  return copy;
}
Tensor both(const AddNormResult& result) { return stack({result.sum, result.normalized}); }

// clang-format off
const OpRow rows[] = {
    // Arithmetic
    {pairs, OP(add(a, b)), alike},
    {pairs, OP(sub(a, b)), alike},
    {pairs, OP(mul(a, b)), alike},
    {pairs, OP(div(a, b)), alike},
    {numbers, OP(neg(a)), alike},
    {pairs, OP(maximum(a, b)), alike},
    {pairs, OP(minimum(a, b)), alike},
    {compared, OP(maximum(b, a)), alike},
    {compared, OP(minimum(b, a)), alike},
    {pair, OP(max(a, b) - 2 * min(a, b)), alike},
    {"fixed[2,3] fixed[3] | fixed[] fixed[] | int[12] int[12] | fixed[3] int[3]", OP(floor_divide(a, b)), alike},
    {"[2,3] [3] | [] [] | [0,3] [3] | int[12] int[12] | [3] int[3]", OP(remainder(a, b)), alike},
    {"positive[2,3] [3] | positive[] [] | [0,3] [3] | int[6] below4[6] | ties[12] below4[12]", OP(pow(a, b)), alike},
    {"ties[9] ties[9]", OP(pow(abs(a), abs(b) + 1)), alike},
    {numbers, OP(pow(a, 3)), alike},
    {"[2,3] | ties[6]", OP(pow(a, 0)), alike},
    {positives, OP(pow(a, -1.5)), alike},
    {few, OP(pow(2.5, a)), alike},
    {few, OP(2 - a * 3 + 1), alike},
    {few, OP(0.5 / a - 1.5 * -a), alike},
    {few, OP(a / 4), alike},
    {few, OP(a % 3), alike},
    {numbers, OP(clamp(a, -1, 1)), alike},
    {few, OP(clamp(a, 0.5)), alike},
    {few, OP(clamp(a, {}, 0.5)), "clamp(a, None, 0.5)"},
    {few, OP(clamp(a, 1, -1)), alike},
    {"[2,3] [3] [2,1] | [] [] [] | [0,3] [3] []", OP(lerp(a, b, c)), alike},
    {pair, OP(lerp(a, b, 0.25)), alike},
    {"mask[2,3] [2,3] [3] | mask[3] [] [2,1] | mask[] [] [] | mask[0,3] [3] [] | mask[4] int[4] [4]",
     OP(where(a, b, c)), alike},
    {"mask[7] [7] | mask[7] nonfinite[7] | mask[7] int[7]", OP(where(a, 2, b)), alike},
    {"[2,4] mask[4] | [] mask[] | [0,3] mask[3] | [131,259] mask[259]", OP(masked_fill(a, b, -INFINITY)),
     "masked_fill(a, b, -inf)"},
    {"int[6] mask[6]", OP(masked_fill(a, b, 7)), alike},

    // Comparisons
    {compared, OP(stack({eq(a, b), ne(a, b), lt(a, b), le(a, b), gt(a, b), ge(a, b)})), alike},
    {"ties[4]", OP(stack({a == 0.5, a != 0, a < 0.5, a <= 0, 0 > a, a >= 1})), alike},
    {truths, OP(stack({logical_and(a, b), logical_or(a, b)})), alike},
    {"mask[8] mask[8]", OP((a && !b) || (b && !a)), "a ^ b"},
    {"mask[8] mask[8]", OP((a & ~b) | (b & ~a)), alike},
    {"mask[4] | ties[6]", OP(logical_not(a)), alike},
    {"nonfinite[7] | int[2] | []", OP(isnan(a)), alike},
    {"nonfinite[7] | int[2] | []", OP(isfinite(a)), alike},

    // Unary maths and activations
    {numbers, OP(abs(a)), alike},
    {numbers, OP(sign(a)), alike},
    {numbers, OP(square(a)), alike},
    {numbers, OP(reciprocal(a)), alike},
    {positives, OP(sqrt(a)), alike},
    {positives, OP(rsqrt(a)), alike},
    {numbers, OP(exp(a)), alike},
    {numbers, OP(expm1(a)), alike},
    {positives, OP(log(a)), alike},
    {positives, OP(log1p(a)), alike},
    {numbers, OP(sin(a)), alike},
    {numbers, OP(cos(a)), alike},
    {numbers, OP(tanh(a)), alike},
    {numbers, OP(erf(a)), alike},
    {numbers, OP(floor(a)), alike},
    {numbers, OP(ceil(a)), alike},
    {numbers, OP(round(a)), alike},
    {numbers, OP(relu(a)), alike},
    {numbers, OP(relu_squared(a)), "relu(a).square()"},
    {reals, OP(leaky_relu(a, 0.2)), alike},
    {reals, OP(elu(a, 1.5)), alike},
    {numbers, OP(sigmoid(a)), alike},
    {reals, OP(logsigmoid(a)), alike},
    {reals, OP(silu(a)), alike},
    {reals, OP(softplus(a)), alike},
    {reals, OP(gelu(a)), "gelu(a, approximate='tanh')"},
    {"[2,3] | [] | [0,3] | [131,259]", OP(gelu_exact(a)), "gelu(a)"},
    {"[2,3] [3] | [] [] | [0,3] [3] | [131,259] [259]", OP(fuse(swiglu)(a, b)), "silu(a) * b", fused},

    // Reductions
    {"[2,3] | [] | [0,3] | int[4] | mask[5] | nonfinite[2] | [131,259]", OP(sum(a)), alike},
    {summed, OP(sum(a, 1)), alike},
    {summed, OP(sum(a, {0, -1}, true)), alike},
    {"[] | [3]", OP(sum(a, -1)), alike},
    {"[2,3] | [] | [0,3] | [131,259]", OP(mean(a)), alike},
    {summed, OP(mean(a, {1, 2})), alike},
    {summed, OP(mean(a, 0, true)), alike},
    {"[2,3] | [0] | [131,259]", OP(var(a)), alike},
    {summed, OP(var(a, 1, {.correction = 0, .keepdim = true})), "var(a, 1, correction=0, keepdim=True)"},
    {"[2,3,2] | [2,0,2] | ties[2,9,1] | [7,131,37]", OP(stddev(a, {0, 2})), "std(a, [0, 2])"},
    {"[2,3]", OP(var(a, {.correction = 0}) + stddev(a, {.keepdim = true})), "var(a, correction=0) + std(a, keepdim=True)"},
    {"[2,3] | [] | [0,3] | [131,259]", OP(norm(a)), alike},
    {"[2,3] | ties[9,1]", OP(norm(a, 1, true)), "linalg.vector_norm(a, 2, 1, True)"},
    {chosen, OP(amax(a, 1)), alike},
    {chosen, OP(amin(a, {1, 2}, true)), alike},
    {whole, OP(max(a)), alike},
    {whole, OP(min(a)), alike},
    {chosen, OP(max(a, 1).values), alike},
    {chosen, OP(max(a, 1, true).indices), alike},
    {chosen, OP(min(a, -2, true).values), alike},
    {chosen, OP(min(a, -2).indices), alike},
    {"[] | [3]", OP(max(a, 0).values), alike},
    {whole, OP(argmax(a)), alike},
    {whole, OP(argmin(a, -1, true)), alike},
    {"mask[6,2] | mask[2,0] | ties[6,1]", OP(stack({any(a, 1), all(a, 1)})), alike},
    {"mask[5] | mask[] | mask[0]", OP(stack({any(a), all(a)})), alike},
    {summed, OP(cumsum(a, 1)), alike},
    {"[] | int[2,3] | mask[5] | [3,11003]", OP(cumsum(a, -1)), alike},
    {"[2,3,2] | [2,1,1] | [0,3,2] | [2,0,2] | ties[3,5,2] | [131,3,259]", OP(cumprod(a, 1)), alike},
    {"[] | [2,5] | ties[4,6] | int[2,3] | mask[5] | nonfinite[2,7] | [11003,3]", OP(cumprod(a, -1)), alike},
    {scores, OP(logsumexp(a, -1)), alike},
    {summed, OP(logsumexp(a, {0, 2}, true)), alike},
    {scores, OP(softmax(a)), "softmax(a, -1)"},
    {summed, OP(softmax(a, 1)), alike},
    {scores, OP(log_softmax(a)), "log_softmax(a, -1)"},
    {summed, OP(log_softmax(a, 0)), alike},

    // Products
    {"[2,3] [3,4] | [3] [3] | [3] [3,2] | [2,3] [3] | [1,3] [3,1] | [2,1] [1,3] | [2,2,3] [3,2] | [2,3] [2,3,2] | "
     "[2,2,3] [3] | [3] [2,3,2] | [2,1,2,3] [3,3,2] | [0,3] [3,2] | [2,0] [0,3] | [0,2,3] [3,2] | [0] [0] | "
     "[131,67] [67,37] | [5,33,19] [5,19,41] | [1,1031] [1031,67] | [7,67] [67,259] | [131,67] [67] | "
     "[19,531] [531,3] | [531,4] [4,7]", OP(matmul(a, b)), alike},
    {"[3,2] [4,3] | [2,3,2] [2,4,3]", OP(matmul(transpose(a), transpose(b))), "a.mT @ b.mT"},
    {"[1,3] [3,1]", OP(matmul(expand(a, {2, 3}), expand(b, {3, 4}))), "a.expand(2, 3) @ b.expand(3, 4)"},
    // tests/ops/einsum_test.cpp has many more equations.
    {"[2,3,2] [2,2,4] | [1,3,2] [2,2,1] | [0,3,2] [0,2,4] | [2,3,0] [2,0,4]", OP(einsum("bij,bjk->bik", {a, b})), alike},
    {"[2,2,17] [3,2]", OP(einsum("bcp,oc->bop", a, b)), alike},
    {"[2,3] [2,3] | [2,2,3] [3]", OP(einsum("...d,...d", a, b)), alike},
    {"[3] [2] | int[3] int[2] | [3] mask[2]", OP(einsum("i,j->ji", a, b)), alike},
    {"[3,2,3] | int[3,2,3] | [0,2,0]", OP(einsum("iji->i", a)), alike},
    {"[2,3] [2,3,2] [2,2]", OP(einsum("bi,oij,bj->bo", a, b, c)), alike},
    {"[2,2,4] [2,2,3] [2,3,4] | [4] [2,2,3] [2,3,4] | [2,2,4] [2,2,0] [2,0,4]", OP(baddbmm(a, b, c, 0.5, -2)),
     "baddbmm(a, b, c, beta=0.5, alpha=-2)"},
    {"nonfinite[1,2,4] [1,2,3] [1,3,4]", OP(baddbmm(a, b, c, 0)), "baddbmm(a, b, c, beta=0)"},
    {"[2,3] [4,3] [4] | [3] [4,3] [4] | [2,2,3] [1,3] [1] | [0,3] [4,3] [4] | [2,0] [4,0] [4] | [131,67] [37,67] [37] | "
     "[1,1031] [67,1031] [67] | [7,67] [259,67] [259] | [1031,19] [787,19] [787]",
     OP(linear(a, b, c)), alike},
    {"[2,2,3] [4,3]", OP(linear(a, b)), alike},
    {"[2,3] [4,3] [4] | [0,3] [4,3] [4] | [2,0] [4,0] [4] | [131,7] [259,7] [259]",
     OP(linear(a, b, c, Activation::gelu)), "gelu(linear(a, b, c), approximate='tanh')"},
    {"[2,3] [4,3] | [131,7] [259,7]", OP(linear(a, b, {}, Activation::relu_squared)), "relu(linear(a, b)).square()"},
    {"[2,3] [4,3] [4] | [0,3] [4,3] [4] | fixed[3,8] fixed[6,8] fixed[6] | [131,7] [258,7] [258]",
     OP(linear(a, b, c, Activation::swiglu)), "swiglu(linear(a, b, c))"},
    {"[2,3] [4,3] [5,2] [5]", OP(feed_forward(a, b, c, {.activation = Activation::swiglu, .down_bias = d})),
     "linear(swiglu(linear(a, b)), c, d)"},
    {"[2,2,3] [4,3] [2,4] [4] | [3] [4,3] [2,4] [4] | [0,3] [4,3] [2,4] [4] | [2,3] [4,3] [0,4] [4]",
     OP(feed_forward(a, b, c, {.up_bias = d})), "linear(gelu(linear(a, b, d), approximate='tanh'), c)", fused},
    {"[2,3] [4,3] [2,4] [2]", OP(feed_forward(a, b, c, {.activation = Activation::relu_squared, .down_bias = d})),
     "linear(relu(linear(a, b)).square(), c, d)", fused},

    // Views and conversions
    {"fixed[2,3] | int[3] | mask[4]", OP(to(a, float32)), "a.float()"},
    {"fixed[9] | mask[4]", OP(to(a, int64)), "a.long()"},
    {"ties[6] | nonfinite[7] | below3[6]", OP(to(a, boolean)), "a.bool()"},
    {few, OP(to(a, float64)), "a.double()"},
    {few, OP(to(to(a, cpu) * 2, a.device())), "a * 2"},
    {block, OP(contiguous(transpose(a))), "a.mT.contiguous()"},
    {few, OP(clone(a)), alike},
    {block, OP(reshape(a, {-1, 2, 6})), alike},
    {"[] | [1,1]", OP(reshape(reshape(a, {1}), {})), alike},
    {few, OP(flatten(a)), alike},
    {block, OP(flatten(a, 0, 1)), alike},
    {block, OP(unflatten(a, -1, {2, -1})), alike},
    {few, OP(unsqueeze(a, -1)), alike},
    {"[1,3,1] | [] | [0,1]", OP(squeeze(a)), alike},
    {block, OP(squeeze(a, {0, 1})), alike},
    {block, OP(permute(a, {2, 0, -2})), alike},
    {"[2,3,4] | [] | [7,131,37]", OP(transpose(a, 0, -1)), alike},
    {"[3,1] | [0,1] | [1,3,2]", OP(expand(a, {2, -1, 2})), "a.expand(2, -1, 2)"},
    {"[] | [1]", OP(expand(a, {0, 3})), "a.expand(0, 3)"},
    {block, OP(slice(a, -1, 1, to_end, 2)), "a[..., 1::2]"},
    {block, OP(slice(a, 1, -7, -1)), "a[:, -7:-1]"},
    {block, OP(slice(a, 1, 2, 1)), "a[:, 2:1]"},
    {block, OP(narrow(a, 2, -3, 2)), alike},
    {block, OP(select(a, 1, -1)), alike},
    {"[3]", OP(select(a, 0, 1)), alike},
    {"[7,2] | [3,0]", OP(unfold(a, 0, 3, 2)), "a.unfold(0, 3, 2)"},
    {"[2,8]", OP(unfold(a, -1, 2, 3)), "a.unfold(-1, 2, 3)"},

    // Joining and splitting
    {"[2,3] [2,1] | [2,0] [2,2] | [0,3] [0,1] | [2,3] int[2,1] | [131,259] [131,3]", OP(cat({a, b, a}, 1)), alike},
    {"[2,3] [2,3] | [] [] | [0,3] [0,3] | int[2] [2]", OP(stack({a, b}, -1)), alike},
    {block, OP(split(a, 2, 1)[1]), alike},
    {block, OP(split(a, {1, 0, 3}, -1)[2]), alike},
    {"[5,2] | [6] | [0,2]", OP(chunk(a, 4)[2]), alike},
    {block, OP(unbind(a, 1)[2]), alike},
    {block, OP(pad(a, {1, 2, 0, 1}, 3)), "pad(a, [1, 2, 0, 1], value=3)"},
    {block, OP(pad(a, {-1, 2, 1, -2})), alike},
    {few, OP(repeat(a, {2, 1, 2})), "a.repeat(2, 1, 2)"},
    {block, OP(repeat_interleave(a, 2, 1)), alike},

    // Indexing. tests/ops/subscript_test.cpp has many more subscripts.
    {block, OP(a[{range(), range(1, -1), none, -1}]), "a[:, 1:-1, None, -1]"},
    {"[3,2] below3[2,2] | [10] int[4] | [3,2] below3[0] | int[3] below3[2] | [131,259] below131[259]", OP(a[b]), alike},
    {"[2,3,4] below2[3] below4[2,1]", OP(a[{b, range(), c}]), "a[b, :, c]"},
    {"[4,2] mask[4] | [2,3] mask[2,3] | [131,259] mask[131,259]", OP(clone(a)[b]), "a[b]"},
    {"fixed[4,2] below4[5] fixed[5,2] | int[4,2] below4[3] int[2] | fixed[131,259] below131[67] fixed[259]",
     OP(assigned(a, b, c)), "a.index_put((b,), c)"},
    {"[2,4] below4[2,5] | [3,4] below4[2,1] | [2,4] below4[2,0] | int[2,4] below4[2,3] | [] below1[] | "
     "[131,259] below256[131,259]", OP(gather(a, -1, b)), alike},
    {"[3,2,2] below3[4,2,1]", OP(gather(a, 0, b)), alike},
    {"[3,2] below3[5,2] [5,2] | [3,2] below3[0,2] [0,2] | [] below1[] [] | int[3] below3[5] int[5] | "
     "[131,259] below131[131,259] [131,259]", OP(scatter_add(a, 0, b, c)), alike},
    {"[2,3] below3[1,4] fixed[2,5]", OP(scatter_add(a, 1, b, c)), alike},
    {"[2,3,2] below3[4] | [2,3] below3[0] | [2,3] below3[] | int[2,3] below3[2] | [131,259] below256[259]",
     OP(index_select(a, 1, b)), alike},
    {"[3,2] below3[5] | [3] below3[2] | [] below1[]", OP(index_select(a, 0, b)), alike},
    {"[2,4] fixed[2,3] [2,3] | [2,4] fixed[1,3] fixed[2,5] | [0,3] fixed[0,3] [0,3] | int[2,3] fixed[2,2] int[2,2] | mask[2,3] fixed[2,2] mask[2,2] | "
     "[131,259] fixed[131,200] [131,200]", OP(scatter(a, 1, argsort(b), c)), "scatter(a, 1, b.argsort(stable=True), c)"},
    // Where indices repeat, PyTorch gives a gradient to the elements that were overwritten too.
    {scattered, OP(scatter(a, 0, b, c)), nullptr},
    {"[3,2] below3[5,2] fixed[5,2] | [131,37] below131[259,37] fixed[259,37]", OP(scatter(a, 0, b, c)), alike},
    {scattered_rows, OP(scatter(a, 0, expand(b, c.shape()), c)), nullptr},
    {"[2,4] below4[2,3] | [] below1[] | int[2,4] below4[1,3] | [131,259] below256[131,9]", OP(scatter(a, -1, b, 3)), alike},
    {scattered, OP(scatter_reduce(a, 0, b, c, "sum", {.include_self = false})),
     "scatter_reduce(a, 0, b, c, 'sum', include_self=False)"},
    {scattered, OP(scatter_reduce(a, 0, b, c, "prod")), alike},
    {"ties[6,2] below6[9,2] ties[9,2]", OP(scatter_reduce(a, 0, b, c, "prod")), alike},
    {scattered, OP(scatter_reduce(a, 0, b, c, "mean")), alike},
    {scattered, OP(scatter_reduce(a, 0, b, c, "amin")), alike},
    {"ties[2,3] below3[2,9] ties[2,9] | nonfinite[2,5] below5[2,4] nonfinite[2,4] | mask[2,5] below5[2,4] mask[2,4]",
     OP(scatter_reduce(a, 1, b, c, "amax")), alike},
    {scattered_rows, OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "prod", {.include_self = false})),
     "scatter_reduce(a, 0, b.expand_as(c), c, 'prod', include_self=False)"},
    {scattered_rows, OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "mean", {.include_self = false})),
     "scatter_reduce(a, 0, b.expand_as(c), c, 'mean', include_self=False)"},
    // The 5 keeps `a` from ties, in which PyTorch counts it although it is left out.
    {scattered_rows, OP(scatter_reduce(a + 5, 0, expand(b, c.shape()), c, "amax", {.include_self = false})),
     "scatter_reduce(a + 5, 0, b.expand_as(c), c, 'amax', include_self=False)"},
    {"[3,2,2] below3[5] [5,2,2] | [3] below3[0] [0] | [] below1[] [] | int[3,2] below3[4] int[4,2] | "
     "[131,3,7] below131[1031] [1031,3,7]", OP(index_add(a, 0, b, c)), alike},
    {"[2,3] below3[4] [2,4] | int[2,3] below3[4] int[2,4] | [7,37,21] below37[259] [7,259,21]",
     OP(index_add(a, 1, b, c, -2)), "index_add(a, 1, b, c, alpha=-2)"},
    {"ties[2,3,4] | mask[9] | mask[] | [] | [0,3] | nonfinite[7] | mask[131,259]", OP(nonzero(a)), alike},
    {"below4[2,3] [4,2] | below4[] [4,2] | below4[0] [4,2] | below4[3] [4,0] | below65[131] [65,259]",
     OP(embedding(a, b)), alike},
    {"below4[2,3] | below4[] | below4[0]", OP(one_hot(a, 4)), alike},
    {block, OP(flip(a, {0, 2})), alike},
    {block, OP(tril(a)), alike},
    {"[4,3] | nonfinite[3,3] | mask[3,3]", OP(tril(a, -1)), alike},
    {block, OP(triu(a, 1)), alike},
    {chosen, OP(sort(a, 1).values), "sort(a, dim=1, stable=True).values"},
    {chosen, OP(sort(a, 1, true).indices), "sort(a, dim=1, descending=True, stable=True).indices"},
    {whole, OP(argsort(a)), "argsort(a, stable=True)"},
    {"[2,5] | [0,5] | [2] | fixed[131,259]", OP(topk(a, 2).values), alike},
    {"[5,2] | [3,0]", OP(topk(a, 3, 0, false).indices), alike},

    // Images
    {"[2,2,4,3] [3,2,2,2] [3] | [2,3,3] [1,2,3,3] [1] | [0,2,3,3] [2,2,1,1] [2] | [3,5,23,19] [7,5,3,3] [7]",
     OP(conv2d(a, b, c)), alike},
    {"[1,4,5,4] [2,2,2,3]", OP(conv2d(a, b, {}, {.stride = {2, 1}, .padding = {1, 2}, .dilation = 2, .groups = 2})),
     "conv2d(a, b, None, (2, 1), (1, 2), 2, 2)"},
    {"[11,17,41,43] [18,17,3,3] | [1,17,9,8] fixed[18,17,3,3] | fixed[5,1,12,12] [18,1,3,3]",
     OP(conv2d(a, b, {}, {.stride = 2, .padding = 1})), "conv2d(a, b, None, 2, 1)"},
    {"[3,16,9,8] [16,1,3,3] [16]", OP(conv2d(a, b, c, {.padding = 1, .groups = 16})), "conv2d(a, b, c, 1, 1, 1, 16)"},
    {"[2,3,7] [2,3,3] [2] | [3,5] [2,3,2] [2] | [3,16,259] [9,16,5] [9]", OP(conv1d(a, b, c)), alike},
    {"[2,4,9] [2,2,3]", OP(conv1d(a, b, {}, {.stride = 2, .padding = 1, .dilation = 2, .groups = 2})),
     "conv1d(a, b, None, 2, 1, 2, 2)"},
    {"[2,4,5] [4,1,3] [4] | [2,4,1] [4,1,4] [4]", OP(conv1d(a, b, c, {.groups = 4, .causal = true})),
     "conv1d(pad(a, (b.size(2) - 1, 0)), b, c, groups=4)"},
    {"[2,2,8,8] [3,2,3,3] [3] | [2,4,4,16] [2,4,3,3] [2]", OP(conv2d(a, b, c, {.padding = 1})),
     "conv2d(a, b, c, 1, 1)"},
    {"[2,2,8,8] [3,2,1,1] | [2,2,3,2] [3,2,1,1]", OP(conv2d(a, b)), alike},
    {"[2,2,3,2] [2,3,2,2] [3] | [2,2,3] [2,1,3,2] [1] | [0,2,3,3] [2,2,1,1] [2] | [1,2,8,8] [2,2,1,1] [2] | "
     "[3,5,23,19] [5,7,3,3] [7]", OP(conv_transpose2d(a, b, c)), alike},
    {"[1,2,8,8] [2,1,4,4] [1] | [5,17,16,24] [17,18,4,4] [18] | [1,3,2,2] fixed[3,2,2,3] [2] | fixed[2,1,2,3] [1,2,3,3] [2]",
     OP(conv_transpose2d(a, b, c, {.stride = 2, .padding = 1})), "conv_transpose2d(a, b, c, 2, 1)"},
    {"[2,4,3,2] [4,1,2,3]",
     OP(conv_transpose2d(a, b, {}, {.stride = {3, 1}, .padding = {0, 1}, .output_padding = {2, 1}, .groups = 2, .dilation = 2})),
     "conv_transpose2d(a, b, None, (3, 1), (0, 1), (2, 1), 2, 2)"},
    {images, OP(max_pool2d(a, 2)), alike},
    {images, OP(max_pool2d(a, {3, 2}, {.stride = {{2, 1}}, .padding = 1})), "max_pool2d(a, (3, 2), (2, 1), 1)"},
    {images, OP(avg_pool2d(a, 2)), alike},
    {"[2,2,5,7] | ties[1,1,4,6]", OP(max_pool2d(a, {3, 5}, {.stride = 3, .padding = 1})), "max_pool2d(a, (3, 5), 3, 1)"},
    {"[2,2,5,7]", OP(avg_pool2d(a, {3, 5}, {.stride = 3, .padding = 1})), "avg_pool2d(a, (3, 5), 3, 1)"},
    {images, OP(avg_pool2d(a, 3, {.stride = 2, .padding = 1})), "avg_pool2d(a, 3, 2, 1)"},
    {"[2,2,3,3] | [2,3,3]", OP(max_pool2d(a, 3) + avg_pool2d(a, 3)), alike},
    {images, OP(adaptive_avg_pool2d(a, 1)), alike},
    {images, OP(adaptive_avg_pool2d(a, {3, 7})), alike},
    {batched_images, OP(interpolate(a, {.scale_factor = 2})), "interpolate(a, scale_factor=2)"},
    {"[1,2,7,4] | [1,1,13,9]", OP(interpolate(a, {.scale_factor = {1.1, 2.2}})), "interpolate(a, None, (1.1, 2.2))"},
    {batched_images, OP(interpolate(a, {.size = {7, 3}})), "interpolate(a, (7, 3))"},
    {batched_images, OP(interpolate(a, {.size = {3, 9}, .mode = Interpolation::bilinear})), "interpolate(a, (3, 9), mode='bilinear')"},
    {batched_images, OP(interpolate(a, {.scale_factor = {1.7, 1.4}, .mode = Interpolation::bilinear})),
     "interpolate(a, None, (1.7, 1.4), 'bilinear')"},
    {batched_images, OP(interpolate(a, {.size = {1, 6}, .mode = Interpolation::bilinear, .align_corners = true})),
     "interpolate(a, (1, 6), None, 'bilinear', True)"},

    // Normalisation
    {"[2,4] [4] [4] | [3] [3] [3] | [0,4] [4] [4] | [2,1] [1] [1] | [2,2,3] fixed[3] [3] | [131,259] [259] [259]",
     OP(layer_norm(a, b, c)), "layer_norm(a, a.shape[-1:], b, c)"},
    {"[2,4] | [2,0]", OP(layer_norm(a, {}, {}, 0.1)), "layer_norm(a, a.shape[-1:], eps=0.1)"},
    {"[2,4] [4] | [3] [3] | [0,4] [4] | fixed[2,4] [4] | [131,259] [259]", OP(rms_norm(a, b)),
     "rms_norm(a, a.shape[-1:], b, 1e-6)"},
    {"[2,4] [2,4] [4] [4] | [0,4] [0,4] [4] [4] | fixed[3] [3] [3] [3] | [131,259] [131,259] [259] [259]",
     OP(both(add_norm(a, b, {.weight = c, .bias = d}))), "stack([a + b, layer_norm(a + b, c.shape, c, d)])"},
    {"[2,4] [2,4]", OP(add_norm(a, b, {.rms = true}).normalized), "rms_norm(a + b, [4], None, 1e-5)"},
    {"[2,4] [2,4]", OP(add_norm(a, b).sum), "a + b"},
    {"[3,5] [3,5] | [131,259] [131,259]", OP(both(add_norm(a, b, {.dropout = 0.25}))), nullptr},
    {channels, OP(batch_norm(a, {.weight = b, .bias = c})), "batch_norm(a, None, None, b, c, True)"},
    {"[3,2,9] | [4,2]", OP(batch_norm(a, {.eps = 0.1})), "batch_norm(a, None, None, training=True, eps=0.1)"},
    {"[2,2,9] [2] fixed[2] fixed[2] | [1,2] [2] fixed[2] fixed[2]",
     OP(batch_norm(a, {.weight = b, .running_mean = c, .running_var = abs(d), .training = false})),
     "batch_norm(a, c, abs(d), b)"},
    {"fixed[3,2,9] fixed[2] fixed[2] | fixed[3,2] fixed[2] fixed[2]",
     OP((batch_norm(a, {.running_mean = b, .running_var = c, .momentum = 0.25}), stack({b, c}))),
     "(batch_norm(a, b, c, training=True, momentum=0.25), stack([b, c]))[-1]"},
    {channels, OP(group_norm(a, 2, b, c)), alike},
    {"[2,3,9] | [0,3,9]", OP(group_norm(a, 3)), alike},
    {"[2,3] | [] | [0,3] | ties[9] | [131,259]", OP(vector_norm(a)), "linalg.vector_norm(a)"},
    {"[2,3] | [0,3] | ties[9,2] | [131,259]",
     OP(stack({vector_norm(a, 1, 1), vector_norm(a, 2, 1), vector_norm(a, 3, 1), vector_norm(a, 0, 1)})),
     "norms(a, [1, 2, 3, 0], 1)"},
    {"[2,3] | [] | ties[9,2]", OP(stack({vector_norm(a, 0.5, -1), vector_norm(a, -0.5, -1), vector_norm(a, -2, -1)})),
     "norms(a, [0.5, -0.5, -2], -1)"},
    {"[2,2,2] | ties[2,5,2]", OP(stack({vector_norm(a, INFINITY, {0, 2}, true), vector_norm(a, -INFINITY, {0, 2}, true)})),
     "norms(a, [inf, -inf], [0, 2], True)"},
    {"[2,3] | [2,3,2] | [0,3] | [2,0] | [131,259]", OP(normalize(a)), alike},
    {"[4,2] | ties[9,2]", OP(normalize(a, {.p = 1, .dim = -1, .eps = 0.75})), "normalize(a, 1, -1, 0.75)"},
    {"[2,3,2,4] | [0,3,2,4] | [1,0,2,4] | [3,67,5,38]", OP(rotary(a)), alike, fused},
    {"[1,3,3,4] | [3,67,5,38]", OP(rotary(a, {.offset = 5, .base = 100, .normalize = true, .heads = 2})),
     "cat([rotary(rms_norm(a[:, :, :2], a.shape[-1:], eps=1e-6), 5, 100), a[:, :, 2:]], 2)", fused},
    {"[2,3,2,4] below9[3] | [2,3,2,4] below9[2,3] | [0,3,2,4] below9[0,3]",
     OP(rotary(a, {.offset = 2, .positions = b, .frequencies = {0.7, 0.01}})), "turn(a, b + 2, [0.7, 0.01])", fused},

    // Attention. tests/attention and tests/variants go through its kernels, sizes and variants.
    {attended, OP(attention(a, b, c)), "attention(a, b, c)", fused},
    {attended, OP(attention(a, b, c, {.causal = true, .scale = 0.3})), "attention(a, b, c, True, 0.3)", fused},
    {"[1,3,4,2] | [2,67,4,24]", OP(attention(a, 2, {.causal = true})),
     "attention(*a.transpose(1, 2).split([2, 1, 1], 1), True).transpose(1, 2)", fused},
    {"[1,1,3,2] [1,1,5,2] [1,1,5,2]", OP(attention(a, b, c, {.dropout = 0.25})), nullptr, fused},
    {"[1,2,2,4] [1,2,3,4] [1,2,3,4]", OP(attention_with_lse(a, b, c).lse), "logsumexp(wide(a @ b.mT) / 2, -1)", fused},
    {"fixed[2,1,4,4] fixed[2,2,1,5,4]", OP(cached_attention(a, 2, clone(b), full({1}, 3, {int64, a.device()}), {}, RotaryOptions{})),
     "cached_attention(a, 2, b, 3)"},
    {"fixed[1,2,2,4] fixed[1,2,3,4]", OP(attention_weights(a, b)), "softmax(wide(a @ b.mT) / 2, -1)"},

    // Losses
    {classified, OP(cross_entropy(a, b)), "cross_entropy(wide(a), b)"},
    {classified, OP(cross_entropy(a, b, {.label_smoothing = 0.1, .reduction = Reduction::sum})),
     "cross_entropy(wide(a), b, label_smoothing=0.1, reduction='sum')"},
    {"[9,3] below3[9] | [2,3] below1[2] | [0,3] below3[0]",
     OP(cross_entropy(a, b, {.ignore_index = 0, .label_smoothing = 0.2})),
     "cross_entropy(wide(a), b, ignore_index=0, label_smoothing=0.2)"},
    {"[2,3,4] below4[2,3] | [0,3,4] below4[0,3]",
     OP(cross_entropy(a, b, {.ignore_index = 1, .reduction = Reduction::none})),
     "cross_entropy(wide(a).mT, b, ignore_index=1, reduction='none')"},
    {"[3,8] below5[3]", OP(cross_entropy(a, b, {.label_smoothing = 0.1, .classes = 5})),
     "cross_entropy(wide(a)[:, :5], b, label_smoothing=0.1)"},
    {"[5,3] [4,3] below4[5] | [3] [4,3] below4[] | [131,24] [259,24] below256[131]",
     OP(linear_cross_entropy(a, b, c, {}, 2)), "cross_entropy(wide(linear(a, b)), c)", fused},
    {"[5,3] [6,3] below4[5] | [0,3] [6,3] below4[0]",
     OP(linear_cross_entropy(a, b, c, {.ignore_index = 1, .label_smoothing = 0.1, .reduction = Reduction::sum, .classes = 4})),
     "cross_entropy(wide(linear(a, b[:4])), c, ignore_index=1, label_smoothing=0.1, reduction='sum')", fused},
    {"[2,4,3] [5,3] below4[2,4]", OP(linear_cross_entropy(a, b, c, {.ignore_index = 1, .reduction = Reduction::none}, 3)),
     "cross_entropy(wide(linear(a, b)).mT, c, ignore_index=1, reduction='none')", fused},
    {"[3,5] unit[3,5] | [5] unit[5] | [0,3] [0,3] | extreme[3,4] unit[3,4] | [131,259] unit[131,259]",
     OP(cross_entropy(a, b)), "cross_entropy(wide(a), wide(b))"},
    {"[2,2,5] unit[2,2,5] | [2,2,5] unit[2,2,4]",
     OP(cross_entropy(a, b, {.label_smoothing = 0.1, .reduction = Reduction::none, .classes = 4})),
     "cross_entropy(wide(a)[..., :4].mT, wide(b)[..., :4].mT, label_smoothing=0.1, reduction='none')"},
    {"[5,3] [4,3] unit[5,4] | [3] [4,3] unit[4] | fixed[5,3] fixed[4,3] unit[5,4]",
     OP(linear_cross_entropy(a, b, c, {}, 2)), "cross_entropy(wide(linear(a, b)), wide(c))", fused},
    {"[2,2,3] [5,3] unit[2,2,5] | [2,2,3] [5,3] unit[2,2,4] | [0,2,3] [5,3] unit[0,2,4]",
     OP(linear_cross_entropy(a, b, c, {.label_smoothing = 0.1, .reduction = Reduction::none, .classes = 4}, 3)),
     "cross_entropy(wide(linear(a, b[:4])).mT, wide(c)[..., :4].mT, label_smoothing=0.1, reduction='none')", fused},
    {targeted, OP(huber_loss(a, b)), "huber_loss(wide(a), wide(b))"},
    {"[8,48] [8,48]", OP(stack({huber_loss(a, b), huber_loss(a, b, {.reduction = Reduction::sum}) / 64})),
     "stack([huber_loss(wide(a), wide(b)), huber_loss(wide(a), wide(b), reduction='sum') / 64])"},
    {"[2,3] [2,3] | ties[9] ties[9] | extreme[12] fixed[12]", OP(huber_loss(a, b, {.reduction = Reduction::none, .delta = 0.5})),
     "huber_loss(wide(a), wide(b), reduction='none', delta=0.5)"},
    {"[2,3] unit[2,3] | [] unit[] | [0,3] [0,3] | [131,259] unit[131,259]",
     OP(kl_div(a, b, {.reduction = Reduction::batchmean})), "kl_div(wide(a), wide(b), reduction='batchmean')"},
    {"[9] ties[9]", OP(kl_div(a, abs(detach(b)), {.reduction = Reduction::none})),
     "kl_div(wide(a), wide(abs(detach(b))), reduction='none')"},
    {"[2,3] [2,3]", OP(kl_div(a, b, {.log_target = true})), "kl_div(wide(a), wide(b), log_target=True)"},
    {targeted, OP(mse_loss(a, b)), "mse_loss(wide(a), wide(b))"},
    {targeted, OP(l1_loss(a, b, Reduction::sum)), "l1_loss(wide(a), wide(b), reduction='sum')"},
    {"unit[2,3] unit[2,3] | unit[] unit[] | [0] [0]", OP(binary_cross_entropy(a, b)),
     "binary_cross_entropy(wide(a), wide(b))"},
    {"ties[12] unit[12]", OP(binary_cross_entropy(abs(a), detach(b), Reduction::none)),
     "binary_cross_entropy(wide(abs(a)), wide(detach(b)), reduction='none')"},
    {"[2,3] unit[2,3] | [] unit[] | [0] [0] | extreme[12] unit[12]",
     OP(binary_cross_entropy_with_logits(a, b, Reduction::none)),
     "binary_cross_entropy_with_logits(wide(a), wide(b), reduction='none')"},

    // In place
    {updated, OP(copy_(a, b)), "a.copy_(b)"},
    {updated, OP(add_(a, b, 2)), "a.add_(b, alpha=2)"},
    {updated, OP(sub_(a, b)), "a.sub_(b)"},
    {updated, OP(mul_(a, b)), "a.mul_(b)"},
    {updated, OP(div_(a, b)), "a.div_(b)"},
    {"fixed[2,3] fixed[3]", OP(lerp_(a, b, 0.25)), "a.lerp_(b, 0.25)"},
    {"fixed[2,3] | int[2,3] | mask[2,3]", OP((fill_(select(a, 0, 1), 1), zero_(select(a, 1, 2)), a)),
     "(a[1].fill_(1), a[:, 2].zero_(), a)[-1]"},
    {"fixed[3,3] | fixed[191,191]", OP(add_(a, transpose(a))), "a + a.T"},
    {"fixed[6]", OP((copy_(slice(a, 0, 1), slice(a, 0, 0, -1)), a)), "cat([a[:1], a[:-1]])"},

    // Creation. The input gives the dtype and the device.
    {few, OP(stack({zeros_like(a), ones_like(a), full_like(a, 3)})), alike},
    {"[]", OP(cat({zeros({2}, like(a)), ones({1}, like(a)), full({2}, 2.5, like(a)), empty({0}, like(a))})),
     "tensor([0, 0, 1, 2.5, 2.5]).to(a)"},
    {"[] | int[]", OP(tensor({1, 2, 3, 4, 5, 6}, {-1, 2}, like(a))), "tensor([[1, 2], [3, 4], [5, 6]]).to(a)"},
    {"[] | int[] | mask[]", OP(eye(3, like(a))), "eye(3).to(a)"},
    {"[] | int[]", OP(cat({arange(3, like(a)), arange(7, 0, -3, like(a)), arange(2, 2, 1, like(a))})),
     "cat([arange(3), arange(7, 0, -3)]).to(a)"},
    {"[]", OP(arange(0.5, 1.3, 0.1, like(a))), "arange(0.5, 1.3, 0.1, dtype=a.dtype)"},
    {"[]", OP(cat({linspace(-1, 2, 7, like(a)), linspace(3, 4, 1, like(a)), linspace(0, 1, 0, like(a))})),
     "cat([linspace(-1, 2, 7, dtype=a.dtype), tensor([3]).to(a)])"},

    // Random numbers differ from PyTorch's, but not between dtypes or devices.
    {few, OP(rand(a.shape(), {float64, a.device()})), nullptr},
    {"[] | [0] | [131,259]", OP(rand_like(a)), nullptr},
    {"[] | [0] | [131,259]", OP(randn(a.shape(), like(a))), nullptr},
    {"[2,3]", OP(randn_like(a)), nullptr},
    {"int[] | int[0] | int[131,259]", OP(randint(-5, 1000, a.shape(), like(a))), nullptr},
    {"int[0] | int[1] | int[1031]", OP(randperm(a.numel(), like(a))), nullptr},
    {"fixed[4,9] int[4] | fixed[0,9] int[0]", OP(sample_logits(a, b, {.temperature = 0})), "a.argmax(1)"},
    {"fixed[4,9] int[4]", OP(sample_logits(a, b, {.temperature = 2, .top_k = 6, .top_p = 0.9})), nullptr},
    {"unit[9] | unit[4,9]", OP(multinomial(a, 5)), nullptr},
    {"unit[9] | unit[4,9]", OP(multinomial(a, 20, true)), nullptr},
    {"[3,5] | [] | [0,3] | [131,259]", OP(dropout(a, 0.25)), nullptr},
    {"[2,3]", OP(dropout(a, 0.5, false) + dropout(a, 0) + dropout(a, 1)), alike},
};
// clang-format on

}  // namespace

std::span<const OpRow> op_rows() { return rows; }

}  // namespace flashgrad::test
