// A row or a few for every public op: how to call it, the inputs that test it, and the inputs that time it. After a
// change to what is tested, run tests/fixtures/ops.py.
#include <cmath>

#include "recurrent.h"
#include "table.h"

namespace flashgrad::test {
namespace {

// Inputs for the tests. Those with more than 32,768 elements take several threads, and end in part of a SIMD vector.
constexpr const char* few = "[2,3] | [] | [0,3] | int[4]";
constexpr const char* floats = "[2,3] | [] | [0,3] | extreme[12] | nonfinite[7] | [131,259]";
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

// Inputs for the benchmark: sizes that people use, and layouts that slow a careless loop. A view is timed together with
// the copy that reads it.
constexpr const char* matrix = "[1024,1024]";
constexpr const char* fixed_matrix = "fixed[1024,1024]";
constexpr const char* positive_matrix = "positive[1024,1024]";
constexpr const char* mask_matrix = "mask[1024,1024]";
constexpr const char* layouts = "[1024,1024] | transposed[1024,1024] | [32,128]";
constexpr const char* long_and_short_rows = "[1024,1024] | transposed[1024,1024] | [262144,4]";
constexpr const char* feature_maps = "[2,8,4,4] | [32,64,8,8] | [16,32,64,64]";
constexpr const char* image_batch = "[64,16,28,28]";
constexpr const char* matrices = "[1024,1024] [1024,1024]";
constexpr const char* broadcasts =
    "[1024,1024] [1024,1024] | [1024,1024] transposed[1024,1024] | [1024,1024] [1024] | [1024,1024] [1024,1] | "
    "[262144,4] [4] | [262144,4] [262144,1] | [64,16,28,28] [16,1,1]";
constexpr const char* fixed_matrices = "fixed[1024,1024] fixed[1024,1024]";
constexpr const char* mask_matrices = "mask[1024,1024] mask[1024,1024]";
constexpr const char* matrix_and_target = "[1024,1024] fixed[1024,1024]";
constexpr const char* matrix_and_indices = "[1024,1024] below1024[1024,1024]";
constexpr const char* large_scatters =
    "[1024,1024] below1024[1024,1024] [1024,1024] | [32,128] below128[32,64] [32,64]";
constexpr const char* graph_edges =
    "[4096,8] below4096[32768,1] [32768,8] | [4096,64] below4096[32768,1] [32768,64] | [32,16] below32[64,1] [64,16]";
constexpr const char* large_attention =
    "[2,4,256,64] [2,4,256,64] [2,4,256,64] | [12,4,64,32] [12,4,64,32] [12,4,64,32]";
// A recurrent layer's input, its output's gradient and, optionally, each sequence's last step.
constexpr const char* unidirectional =
    "[8,20,32] fixed[8,20,32] | [1,100,64] fixed[1,100,128] | [32,40,64] fixed[32,40,128] | [32,40,64] "
    "fixed[32,40,128] below40[32] | [64,32,256] fixed[64,32,512]";
constexpr const char* bidirectional =
    "[8,20,32] fixed[8,20,64] below20[8] | [32,40,64] fixed[32,40,256] | [32,40,64] fixed[32,40,256] below40[32] | "
    "[32,32,256] fixed[32,32,1024] below32[32]";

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
    {OP(add(a, b)), .tested = pairs, .timed = broadcasts},
    {OP(sub(a, b)), .tested = pairs, .timed = matrices},
    {OP(mul(a, b)), .tested = pairs, .timed = broadcasts},
    {OP(div(a, b)), .tested = pairs, .timed = broadcasts},
    {OP(neg(a)), .tested = numbers, .timed = matrix},
    {OP(maximum(a, b)), .tested = pairs, .timed = matrices},
    {OP(minimum(a, b)), .tested = pairs, .timed = matrices},
    {OP(maximum(b, a)), .tested = compared},
    {OP(minimum(b, a)), .tested = compared},
    {OP(max(a, b) - 2 * min(a, b)), .tested = pair},
    {OP(floor_divide(a, b)), .tested = "fixed[2,3] fixed[3] | fixed[] fixed[] | int[12] int[12] | fixed[3] int[3]",
     .timed = fixed_matrices},
    {OP(remainder(a, b)), .tested = "[2,3] [3] | [] [] | [0,3] [3] | int[12] int[12] | [3] int[3]", .timed = matrices},
    {OP(pow(a, b)), .tested = "positive[2,3] [3] | positive[] [] | [0,3] [3] | int[6] below4[6] | ties[12] below4[12]",
     .timed = "positive[1024,1024] [1024,1024]"},
    {OP(pow(abs(a), abs(b) + 1)), .tested = "ties[9] ties[9]"},
    {OP(pow(a, 3)), .tested = numbers, .timed = matrix},
    {OP(pow(a, 0)), .tested = "[2,3] | ties[6]"},
    {OP(pow(a, -1.5)), .tested = positives, .timed = positive_matrix},
    {OP(pow(2.5, a)), .tested = few},
    {OP(2 - a * 3 + 1), .tested = few, .timed = matrix},
    {OP(0.5 / a - 1.5 * -a), .tested = few},
    {OP(a / 4), .tested = few},
    {OP(a % 3), .tested = few},
    {OP(-a / 4 % 3), .timed = matrix},
    {OP(clamp(a, -1, 1)), .tested = numbers, .timed = matrix},
    {OP(clamp(a, 0.5)), .tested = few},
    {OP(clamp(a, {}, 0.5)), .pytorch = "clamp(a, None, 0.5)", .tested = few},
    {OP(clamp(a, 1, -1)), .tested = few},
    {OP(lerp(a, b, c)), .tested = "[2,3] [3] [2,1] | [] [] [] | [0,3] [3] []",
     .timed = "[1024,1024] [1024,1024] [1024]"},
    {OP(lerp(a, b, 0.25)), .tested = pair},
    {OP(where(a, b, c)),
     .tested = "mask[2,3] [2,3] [3] | mask[3] [] [2,1] | mask[] [] [] | mask[0,3] [3] [] | mask[4] int[4] [4]",
     .timed = "mask[1024,1024] [1024,1024] [1024,1024]"},
    {OP(where(a, 2, b)), .tested = "mask[7] [7] | mask[7] nonfinite[7] | mask[7] int[7]"},
    {OP(masked_fill(a, b, -INFINITY)), .pytorch = "masked_fill(a, b, -inf)",
     .tested = "[2,4] mask[4] | [] mask[] | [0,3] mask[3] | [131,259] mask[259]"},
    {OP(masked_fill(a, b, 7)), .tested = "int[6] mask[6]",
     .timed = "[1024,1024] mask[1024,1024] | [64,128,128] mask[128,128]"},

    // Comparisons
    {OP(stack({eq(a, b), ne(a, b), lt(a, b), le(a, b), gt(a, b), ge(a, b)})), .tested = compared},
    {OP(eq(a, b)), .timed = fixed_matrices},
    {OP(ne(a, b)), .timed = fixed_matrices},
    {OP(lt(a, b)), .timed = fixed_matrices},
    {OP(le(a, b)), .timed = fixed_matrices},
    {OP(gt(a, b)), .timed = fixed_matrices},
    {OP(ge(a, b)), .timed = fixed_matrices},
    {OP(stack({a == 0.5, a != 0, a < 0.5, a <= 0, 0 > a, a >= 1})), .tested = "ties[4]"},
    {OP((a == 0 || a != 1) && !(a <= 2 && a >= 3 && a < 4 && a > 5)),
     .pytorch = "((a == 0) | (a != 1)) & ~((a <= 2) & (a >= 3) & (a < 4) & (a > 5))", .timed = fixed_matrix},
    {OP(stack({logical_and(a, b), logical_or(a, b)})), .tested = truths},
    {OP(logical_and(a, b)), .timed = mask_matrices},
    {OP(logical_or(a, b)), .timed = mask_matrices},
    {OP((a && !b) || (b && !a)), .pytorch = "a ^ b", .tested = "mask[8] mask[8]"},
    {OP((a & ~b) | (b & ~a)), .tested = "mask[8] mask[8]"},
    {OP((a & ~b) | b), .timed = mask_matrices},
    {OP(logical_not(a)), .tested = "mask[4] | ties[6]", .timed = mask_matrix},
    {OP(isnan(a)), .tested = "nonfinite[7] | int[2] | []", .timed = fixed_matrix},
    {OP(isfinite(a)), .tested = "nonfinite[7] | int[2] | []", .timed = fixed_matrix},

    // Unary maths and activations
    {OP(abs(a)), .tested = numbers, .timed = matrix},
    {OP(sign(a)), .tested = numbers, .timed = matrix},
    {OP(square(a)), .tested = numbers, .timed = matrix},
    {OP(reciprocal(a)), .tested = numbers, .timed = matrix},
    {OP(sqrt(a)), .tested = positives, .timed = positive_matrix},
    {OP(rsqrt(a)), .tested = positives, .timed = positive_matrix},
    {OP(exp(a)), .tested = numbers, .timed = layouts},
    {OP(expm1(a)), .tested = numbers, .timed = matrix},
    {OP(log(a)), .tested = positives, .timed = positive_matrix},
    {OP(log1p(a)), .tested = positives, .timed = positive_matrix},
    {OP(sin(a)), .tested = numbers, .timed = matrix},
    {OP(cos(a)), .tested = numbers, .timed = matrix},
    {OP(tanh(a)), .tested = numbers, .timed = matrix},
    {OP(erf(a)), .tested = numbers, .timed = matrix},
    {OP(floor(a)), .tested = numbers, .timed = matrix},
    {OP(ceil(a)), .tested = numbers, .timed = matrix},
    {OP(round(a)), .tested = numbers, .timed = matrix},
    {OP(relu(a)), .tested = numbers, .timed = layouts},
    {OP(relu_squared(a)), .pytorch = "relu(a).square()", .tested = numbers, .timed = matrix},
    {OP(leaky_relu(a, 0.2)), .tested = floats, .timed = matrix},
    {OP(elu(a, 1.5)), .tested = floats, .timed = matrix},
    {OP(sigmoid(a)), .tested = numbers, .timed = matrix},
    {OP(logsigmoid(a)), .tested = floats, .timed = matrix},
    {OP(silu(a)), .tested = floats, .timed = matrix},
    {OP(softplus(a)), .tested = floats, .timed = matrix},
    {OP(gelu(a)), .pytorch = "gelu(a, approximate='tanh')", .tested = floats, .timed = matrix},
    {OP(gelu_exact(a)), .pytorch = "gelu(a)", .tested = "[2,3] | [] | [0,3] | [131,259]", .timed = matrix},
    {OP(fuse(swiglu)(a, b)), .pytorch = "silu(a) * b", .tested = "[2,3] [3] | [] [] | [0,3] [3] | [131,259] [259]",
     .timed = matrices, .fused = true},

    // Reductions
    {OP(sum(a)), .tested = "[2,3] | [] | [0,3] | int[4] | mask[5] | nonfinite[2] | [131,259]", .timed = layouts},
    {OP(sum(a, 1)), .tested = summed, .timed = long_and_short_rows},
    {OP(sum(a, {0, -1}, true)), .tested = summed},
    {OP(sum(a, -1)), .tested = "[] | [3]"},
    {OP(sum(a, 0)), .timed = long_and_short_rows},
    {OP(sum(a, {0, 2, 3})), .timed = image_batch},
    {OP(mean(a)), .tested = "[2,3] | [] | [0,3] | [131,259]"},
    {OP(mean(a, {1, 2})), .tested = summed},
    {OP(mean(a, 0, true)), .tested = summed},
    {OP(mean(a, 1)), .timed = long_and_short_rows},
    {OP(var(a)), .tested = "[2,3] | [0] | [131,259]"},
    {OP(var(a, 1, {.correction = 0, .keepdim = true})), .pytorch = "var(a, 1, correction=0, keepdim=True)",
     .tested = summed},
    {OP(stddev(a, {0, 2})), .pytorch = "std(a, [0, 2])", .tested = "[2,3,2] | [2,0,2] | ties[2,9,1] | [7,131,37]"},
    {OP(stddev(a, 1)), .pytorch = "std(a, 1)", .timed = matrix},
    {OP(var(a, {.correction = 0}) + stddev(a, {.keepdim = true})),
     .pytorch = "var(a, correction=0) + std(a, keepdim=True)", .tested = "[2,3]"},
    {OP(var(a, 0)), .timed = long_and_short_rows},
    {OP(norm(a)), .tested = "[2,3] | [] | [0,3] | [131,259]", .timed = matrix},
    {OP(norm(a, 1, true)), .pytorch = "linalg.vector_norm(a, 2, 1, True)", .tested = "[2,3] | ties[9,1]"},
    {OP(amax(a, 1)), .tested = chosen, .timed = long_and_short_rows},
    {OP(amin(a, {1, 2}, true)), .tested = chosen},
    {OP(amin(a, 0)), .timed = long_and_short_rows},
    {OP(max(a)), .tested = whole, .timed = matrix},
    {OP(min(a)), .tested = whole},
    {OP(max(a, 1).values), .tested = chosen, .timed = long_and_short_rows},
    {OP(max(a, 1, true).indices), .tested = chosen},
    {OP(min(a, -2, true).values), .tested = chosen},
    {OP(min(a, -2).indices), .tested = chosen},
    {OP(min(a, 0).values), .timed = long_and_short_rows},
    {OP(max(a, 0).values), .tested = "[] | [3]"},
    {OP(argmax(a)), .tested = whole, .timed = fixed_matrix},
    {OP(argmin(a, -1, true)), .tested = whole},
    {OP(argmin(a, 1)), .timed = fixed_matrix},
    {OP(stack({any(a, 1), all(a, 1)})), .tested = "mask[6,2] | mask[2,0] | ties[6,1]"},
    {OP(stack({any(a), all(a)})), .tested = "mask[5] | mask[] | mask[0]"},
    {OP(any(a, 1)), .timed = mask_matrix},
    {OP(all(a, 0)), .timed = mask_matrix},
    {OP(cumsum(a, 1)), .tested = summed, .timed = long_and_short_rows},
    {OP(cumsum(a, -1)), .tested = "[] | int[2,3] | mask[5] | [3,11003]"},
    {OP(cumsum(a, 0)), .timed = long_and_short_rows},
    {OP(cumprod(a, 1)), .tested = "[2,3,2] | [2,1,1] | [0,3,2] | [2,0,2] | ties[3,5,2] | [131,3,259]",
     .timed = "positive[4096,256] | unit[16384,64] | [262144,4] | [128,32]"},
    {OP(cumprod(a, -1)), .tested = "[] | [2,5] | ties[4,6] | int[2,3] | mask[5] | nonfinite[2,7] | [11003,3]"},
    {OP(cumprod(a, 0)), .timed = "positive[256,4096] | [32,128]"},
    {OP(logsumexp(a, -1)), .tested = scores, .timed = long_and_short_rows},
    {OP(logsumexp(a, {0, 2}, true)), .tested = summed},
    {OP(softmax(a)), .pytorch = "softmax(a, -1)", .tested = scores},
    {OP(softmax(a, 1)), .tested = summed, .timed = long_and_short_rows},
    {OP(softmax(a, 0)), .timed = long_and_short_rows},
    {OP(log_softmax(a)), .pytorch = "log_softmax(a, -1)", .tested = scores, .timed = matrix},
    {OP(log_softmax(a, 0)), .tested = summed, .timed = matrix},

    // Matmuls
    {OP(matmul(a, b)),
     .tested = "[2,3] [3,4] | [3] [3] | [3] [3,2] | [2,3] [3] | [1,3] [3,1] | [2,1] [1,3] | [2,2,3] [3,2] | "
               "[2,3] [2,3,2] | [2,2,3] [3] | [3] [2,3,2] | [2,1,2,3] [3,3,2] | [0,3] [3,2] | [2,0] [0,3] | "
               "[0,2,3] [3,2] | [0] [0] | [131,67] [67,37] | [5,33,19] [5,19,41] | [1,1031] [1031,67] | "
               "[7,67] [67,259] | [131,67] [67] | [19,531] [531,3] | [531,4] [4,7]",
     .timed = "[512,512] [512,512] | transposed[512,512] [512,512] | [64,64,32] [64,32,64] | [1024,1024] [1024] | "
              "[16384,8] [8,8]"},
    {OP(matmul(transpose(a), transpose(b))), .pytorch = "a.mT @ b.mT", .tested = "[3,2] [4,3] | [2,3,2] [2,4,3]"},
    {OP(matmul(expand(a, {2, 3}), expand(b, {3, 4}))), .pytorch = "a.expand(2, 3) @ b.expand(3, 4)",
     .tested = "[1,3] [3,1]"},
    // tests/ops/einsum_test.cpp has many more equations.
    {OP(einsum("bij,bjk->bik", {a, b})),
     .tested = "[2,3,2] [2,2,4] | [1,3,2] [2,2,1] | [0,3,2] [0,2,4] | [2,3,0] [2,0,4]",
     .timed = "[16,128,64] [16,64,128] | [4,8,16] [4,16,8]"},
    {OP(einsum("bcp,oc->bop", a, b)), .tested = "[2,2,17] [3,2]", .timed = "[32,64,784] [64,64] | [4,8,32] [8,8]"},
    {OP(einsum("...d,...d", a, b)), .tested = "[2,3] [2,3] | [2,2,3] [3]"},
    {OP(einsum("i,j->ji", a, b)), .tested = "[3] [2] | int[3] int[2] | [3] mask[2]"},
    {OP(einsum("iji->i", a)), .tested = "[3,2,3] | int[3,2,3] | [0,2,0]"},
    {OP(einsum("bi,oij,bj->bo", a, b, c)), .tested = "[2,3] [2,3,2] [2,2]",
     .timed = "[256,64] [32,64,64] [256,64] | [8,8] [4,8,8] [8,8]"},
    {OP(einsum("bqhd,bkhd->bhqk", a, b)), .timed = "[8,128,4,32] [8,128,4,32] | [2,8,2,8] [2,8,2,8]"},
    {OP(einsum("btc,hdc->bhtd", a, b)), .timed = "[8,128,256] [4,64,256]"},
    {OP(einsum("nhd,hd->nh", a, b)), .timed = "[4096,8,32] [8,32] | [32,4,8] [4,8]"},
    {OP(einsum("bd,bd->b", a, b)), .timed = "[16384,64] [16384,64] | [32,16] [32,16]"},
    {OP(einsum("i,j->ij", a, b)), .timed = "[1024] [1024] | [32] [32]"},
    {OP(einsum("bii->b", a)), .timed = "[256,64,64] | [4,8,8]"},
    {OP(baddbmm(a, b, c, 0.5, -2)), .pytorch = "baddbmm(a, b, c, beta=0.5, alpha=-2)",
     .tested = "[2,2,4] [2,2,3] [2,3,4] | [4] [2,2,3] [2,3,4] | [2,2,4] [2,2,0] [2,0,4]"},
    {OP(baddbmm(a, b, c, 0)), .pytorch = "baddbmm(a, b, c, beta=0)", .tested = "nonfinite[1,2,4] [1,2,3] [1,3,4]"},
    {OP(baddbmm(a, b, c)), .timed = "[16,128,128] [16,128,64] [16,64,128]"},
    {OP(linear(a, b, c)),
     .tested = "[2,3] [4,3] [4] | [3] [4,3] [4] | [2,2,3] [1,3] [1] | [0,3] [4,3] [4] | [2,0] [4,0] [4] | "
               "[131,67] [37,67] [37] | [1,1031] [67,1031] [67] | [7,67] [259,67] [259] | "
               "[1031,19] [787,19] [787]",
     .timed = "[512,256] [1024,256] [1024] | [1,1024] [1024,1024] [1024] | [16,1024] [1024,1024] [1024]"},
    {OP(linear(a, b)), .tested = "[2,2,3] [4,3]"},
    {OP(linear(a, b, c, Activation::gelu)), .pytorch = "gelu(linear(a, b, c), approximate='tanh')",
     .tested = "[2,3] [4,3] [4] | [0,3] [4,3] [4] | [2,0] [4,0] [4] | [131,7] [259,7] [259]"},
    {OP(linear(a, b, {}, Activation::relu_squared)), .pytorch = "relu(linear(a, b)).square()",
     .tested = "[2,3] [4,3] | [131,7] [259,7]"},
    {OP(linear(a, b, c, Activation::swiglu)), .pytorch = "swiglu(linear(a, b, c))",
     .tested = "[2,3] [4,3] [4] | [0,3] [4,3] [4] | fixed[3,8] fixed[6,8] fixed[6] | [131,7] [258,7] [258]"},
    {OP(feed_forward(a, b, c, {.activation = Activation::swiglu, .down_bias = d})),
     .pytorch = "linear(swiglu(linear(a, b)), c, d)", .tested = "[2,3] [4,3] [5,2] [5]"},
    {OP(feed_forward(a, b, c, {.up_bias = d})), .pytorch = "linear(gelu(linear(a, b, d), approximate='tanh'), c)",
     .tested = "[2,2,3] [4,3] [2,4] [4] | [3] [4,3] [2,4] [4] | [0,3] [4,3] [2,4] [4] | [2,3] [4,3] [0,4] [4]",
     .fused = true},
    {OP(feed_forward(a, b, c, {.activation = Activation::relu_squared, .down_bias = d})),
     .pytorch = "linear(relu(linear(a, b)).square(), c, d)", .tested = "[2,3] [4,3] [2,4] [2]", .fused = true},
    {OP(feed_forward(a, b, c)), .pytorch = "linear(gelu(linear(a, b), approximate='tanh'), c)",
     .timed = "[512,256] [1024,256] [256,1024]"},

    // Views and conversions
    {OP(to(a, float32)), .pytorch = "a.float()", .tested = "fixed[2,3] | int[3] | mask[4]"},
    {OP(to(a, int64)), .pytorch = "a.long()", .tested = "fixed[9] | mask[4]", .timed = fixed_matrix},
    {OP(to(a, boolean)), .pytorch = "a.bool()", .tested = "ties[6] | nonfinite[7] | below3[6]"},
    {OP(to(a, float64)), .pytorch = "a.double()", .tested = few},
    {OP(to(a, bfloat16)), .pytorch = "a.bfloat16()", .timed = matrix},
    {OP(to(to(a, cpu) * 2, a.device())), .pytorch = "a * 2", .tested = few},
    {OP(contiguous(transpose(a))), .pytorch = "a.mT.contiguous()", .tested = block,
     .timed = "[1024,1024] | [262144,4]"},
    {OP(clone(a)), .tested = few, .timed = matrix},
    {OP(reshape(a, {-1, 2, 6})), .tested = block},
    {OP(reshape(reshape(a, {1}), {})), .tested = "[] | [1,1]"},
    {OP(reshape(transpose(a, 1, 2), {64, 256, 64})), .timed = "[16,256,4,64]"},
    {OP(flatten(a)), .tested = few},
    {OP(flatten(a, 0, 1)), .tested = block},
    {OP(unflatten(a, -1, {2, -1})), .tested = block},
    {OP(unsqueeze(a, -1)), .tested = few},
    {OP(squeeze(a)), .tested = "[1,3,1] | [] | [0,1]"},
    {OP(squeeze(a, {0, 1})), .tested = block},
    {OP(flatten(squeeze(unsqueeze(transpose(unflatten(a, 0, {32, 32}), 0, 1), 0)))), .timed = matrix},
    {OP(permute(a, {2, 0, -2})), .tested = block},
    {OP(contiguous(permute(a, {0, 2, 3, 1}))), .pytorch = "a.permute(0, 2, 3, 1).contiguous()", .timed = image_batch},
    {OP(transpose(a, 0, -1)), .tested = "[2,3,4] | [] | [7,131,37]"},
    {OP(expand(a, {2, -1, 2})), .pytorch = "a.expand(2, -1, 2)", .tested = "[3,1] | [0,1] | [1,3,2]"},
    {OP(expand(a, {0, 3})), .pytorch = "a.expand(0, 3)", .tested = "[] | [1]"},
    {OP(contiguous(expand(a, {1024, 1024}))), .pytorch = "a.expand(1024, 1024).contiguous()",
     .timed = "[1024,1] | [1,1024]"},
    {OP(slice(a, -1, 1, to_end, 2)), .pytorch = "a[..., 1::2]", .tested = block},
    {OP(slice(a, 1, -7, -1)), .pytorch = "a[:, -7:-1]", .tested = block},
    {OP(slice(a, 1, 2, 1)), .pytorch = "a[:, 2:1]", .tested = block},
    {OP(contiguous(slice(a, 1, 0, to_end, 2))), .pytorch = "a[:, ::2].contiguous()", .timed = matrix},
    {OP(narrow(a, 2, -3, 2)), .tested = block},
    {OP(contiguous(narrow(a, 1, 256, 512))), .pytorch = "a[:, 256:768].contiguous()", .timed = matrix},
    {OP(select(a, 1, -1)), .tested = block},
    {OP(select(a, 0, 1)), .tested = "[3]"},
    {OP(contiguous(select(a, 1, 1))), .pytorch = "a[:, 1].contiguous()", .timed = "[262144,4]"},
    {OP(unfold(a, 0, 3, 2)), .pytorch = "a.unfold(0, 3, 2)", .tested = "[7,2] | [3,0]"},
    {OP(unfold(a, -1, 2, 3)), .pytorch = "a.unfold(-1, 2, 3)", .tested = "[2,8]"},
    {OP(contiguous(unfold(a, 1, 4, 2))), .pytorch = "a.unfold(1, 4, 2).contiguous()", .timed = matrix},

    // Joining and splitting
    {OP(cat({a, b, a}, 1)), .tested = "[2,3] [2,1] | [2,0] [2,2] | [0,3] [0,1] | [2,3] int[2,1] | [131,259] [131,3]"},
    {OP(cat({a, b}, 1)), .timed = "[1024,512] [1024,512] | [131072,4] [131072,4]"},
    {OP(stack({a, b}, -1)), .tested = "[2,3] [2,3] | [] [] | [0,3] [0,3] | int[2] [2]",
     .timed = "[1024,512] [1024,512]"},
    {OP(stack({a, b}, 0)), .timed = "[1024,512] [1024,512]"},
    {OP(split(a, 2, 1)[1]), .tested = block},
    {OP(split(a, {1, 0, 3}, -1)[2]), .tested = block},
    {OP(cat(split(a, 256, 1), 0)), .timed = matrix},
    {OP(chunk(a, 4)[2]), .tested = "[5,2] | [6] | [0,2]"},
    {OP(cat(chunk(a, 4, 0), 1)), .timed = matrix},
    {OP(unbind(a, 1)[2]), .tested = block},
    {OP(stack(unbind(a, 1))), .timed = "[64,128,128]"},
    {OP(pad(a, {1, 2, 0, 1}, 3)), .pytorch = "pad(a, [1, 2, 0, 1], value=3)", .tested = block},
    {OP(pad(a, {-1, 2, 1, -2})), .tested = block},
    {OP(pad(a, {1, 1, 1, 1})), .timed = image_batch},
    {OP(repeat(a, {2, 1, 2})), .pytorch = "a.repeat(2, 1, 2)", .tested = few},
    {OP(repeat(a, {2, 2})), .pytorch = "a.repeat(2, 2)", .timed = "[512,512]"},
    {OP(repeat_interleave(a, 2, 1)), .tested = block, .timed = "[1024,512]"},

    // Indexing. tests/ops/subscript_test.cpp has many more subscripts.
    {OP(a[{range(), range(1, -1), none, -1}]), .pytorch = "a[:, 1:-1, None, -1]", .tested = block},
    {OP(clone(a[{range(), range(1, -1), none}])), .pytorch = "a[:, 1:-1, None].clone()",
     .timed = "[1024,1024] | [32,128]"},
    {OP(a[b]),
     .tested = "[3,2] below3[2,2] | [10] int[4] | [3,2] below3[0] | int[3] below3[2] | [131,259] below131[259]",
     .timed = "[1024,1024] below1024[1024] | [4096,8] below4096[32768] | [32,128] below32[4,8] | "
              "[1024,1024] mask[1024,1024] | [1024,1024] mask[1024] | [32,128] mask[32,128]"},
    {OP(a[{b, range(), c}]), .pytorch = "a[b, :, c]", .tested = "[2,3,4] below2[3] below4[2,1]"},
    {OP(a[{b, c}]), .pytorch = "a[b, c]",
     .timed = "[1024,1024] below1024[65536] below1024[65536] | [32,128] below32[32] below128[32]"},
    {OP(clone(a)[b]), .pytorch = "a[b]", .tested = "[4,2] mask[4] | [2,3] mask[2,3] | [131,259] mask[131,259]"},
    {OP(assigned(a, b, c)), .pytorch = "a.index_put((b,), c)",
     .tested = "fixed[4,2] below4[5] fixed[5,2] | int[4,2] below4[3] int[2] | fixed[131,259] below131[67] fixed[259]"},
    {OP(a[b] = c, a), .pytorch = "a.index_put_((b,), c)",
     .timed = "fixed[1024,1024] below1024[512] fixed[512,1024] | fixed[32,128] below32[8] fixed[8,128]"},
    {OP(a[b] = 0, a), .pytorch = "a.__setitem__(b, 0) or a",
     .timed = "fixed[1024,1024] mask[1024,1024] | fixed[32,128] mask[32,128]"},
    {OP(gather(a, -1, b)),
     .tested = "[2,4] below4[2,5] | [3,4] below4[2,1] | [2,4] below4[2,0] | int[2,4] below4[2,3] | [] below1[] | "
               "[131,259] below256[131,259]", .timed = matrix_and_indices},
    {OP(gather(a, 0, b)), .tested = "[3,2,2] below3[4,2,1]", .timed = matrix_and_indices},
    {OP(scatter_add(a, 0, b, c)),
     .tested = "[3,2] below3[5,2] [5,2] | [3,2] below3[0,2] [0,2] | [] below1[] [] | int[3] below3[5] int[5] | "
               "[131,259] below131[131,259] [131,259]", .timed = "[1024,1024] below1024[1024,1024] [1024,1024]"},
    {OP(scatter_add(a, 1, b, c)), .tested = "[2,3] below3[1,4] fixed[2,5]",
     .timed = "[1024,1024] below1024[1024,1024] [1024,1024]"},
    {OP(index_select(a, 1, b)),
     .tested = "[2,3,2] below3[4] | [2,3] below3[0] | [2,3] below3[] | int[2,3] below3[2] | [131,259] below256[259]",
     .timed = "[1024,1024] below1024[1024]"},
    {OP(index_select(a, 0, b)), .tested = "[3,2] below3[5] | [3] below3[2] | [] below1[]",
     .timed = "[1024,1024] below1024[1024] | [4096,8,8] below4096[32768] | [4096,8] below4096[32768] | "
              "[32,16] below32[64]"},
    {OP(scatter(a, 1, argsort(b), c)), .pytorch = "scatter(a, 1, b.argsort(stable=True), c)",
     .tested = "[2,4] fixed[2,3] [2,3] | [2,4] fixed[1,3] fixed[2,5] | [0,3] fixed[0,3] [0,3] | "
               "int[2,3] fixed[2,2] int[2,2] | mask[2,3] fixed[2,2] mask[2,2] | "
               "[131,259] fixed[131,200] [131,200]"},
    // Where indices repeat, PyTorch gives a gradient to the elements that were overwritten too.
    {OP(scatter(a, 0, b, c)), .tested = scattered, .equals_pytorch = false},
    {OP(scatter(a, 0, b, c)), .tested = "[3,2] below3[5,2] fixed[5,2] | [131,37] below131[259,37] fixed[259,37]"},
    {OP(scatter(a, 0, expand(b, c.shape()), c)), .tested = scattered_rows, .equals_pytorch = false},
    {OP(scatter(a, -1, b, 3)),
     .tested = "[2,4] below4[2,3] | [] below1[] | int[2,4] below4[1,3] | [131,259] below256[131,9]",
     .timed = "[1024,1024] below1024[1024,16] | [32,128] below128[32,1]"},
    {OP(scatter(a, 1, b, c)), .timed = large_scatters},
    {OP(scatter_reduce(a, 0, b, c, "sum", {.include_self = false})),
     .pytorch = "scatter_reduce(a, 0, b, c, 'sum', include_self=False)", .tested = scattered},
    {OP(scatter_reduce(a, 0, b, c, "prod")), .tested = scattered},
    {OP(scatter_reduce(a, 0, b, c, "prod")), .tested = "ties[6,2] below6[9,2] ties[9,2]"},
    {OP(scatter_reduce(a, 0, b, c, "mean")), .tested = scattered},
    {OP(scatter_reduce(a, 0, b, c, "amin")), .tested = scattered},
    {OP(scatter_reduce(a, 1, b, c, "amax")),
     .tested = "ties[2,3] below3[2,9] ties[2,9] | nonfinite[2,5] below5[2,4] nonfinite[2,4] | "
               "mask[2,5] below5[2,4] mask[2,4]"},
    {OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "prod", {.include_self = false})),
     .pytorch = "scatter_reduce(a, 0, b.expand_as(c), c, 'prod', include_self=False)", .tested = scattered_rows},
    {OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "mean", {.include_self = false})),
     .pytorch = "scatter_reduce(a, 0, b.expand_as(c), c, 'mean', include_self=False)", .tested = scattered_rows},
    // The 5 keeps `a` from ties, in which PyTorch counts it although it is left out.
    {OP(scatter_reduce(a + 5, 0, expand(b, c.shape()), c, "amax", {.include_self = false})),
     .pytorch = "scatter_reduce(a + 5, 0, b.expand_as(c), c, 'amax', include_self=False)", .tested = scattered_rows},
    {OP(scatter_reduce(a, 1, b, c, "amin")), .timed = large_scatters},
    {OP(scatter_reduce(a, 1, b, c, "prod")), .timed = large_scatters},
    {OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "amax", {.include_self = false})),
     .pytorch = "scatter_reduce(a, 0, b.expand_as(c), c, 'amax', include_self=False)", .timed = graph_edges},
    {OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "mean")),
     .pytorch = "scatter_reduce(a, 0, b.expand_as(c), c, 'mean')", .timed = graph_edges},
    {OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "sum")),
     .pytorch = "scatter_reduce(a, 0, b.expand_as(c), c, 'sum')", .timed = graph_edges},
    {OP(index_add(a, 0, b, c)),
     .tested = "[3,2,2] below3[5] [5,2,2] | [3] below3[0] [0] | [] below1[] [] | int[3,2] below3[4] int[4,2] | "
               "[131,3,7] below131[1031] [1031,3,7]",
     .timed = "[4096,8,8] below4096[32768] [32768,8,8] | [4096,8] below4096[32768] [32768,8] | "
              "[4096] below4096[32768] [32768] | [32,16] below32[64] [64,16]"},
    {OP(index_add(a, 1, b, c, -2)), .pytorch = "index_add(a, 1, b, c, alpha=-2)",
     .tested = "[2,3] below3[4] [2,4] | int[2,3] below3[4] int[2,4] | [7,37,21] below37[259] [7,259,21]"},
    {OP(nonzero(a)), .tested = "ties[2,3,4] | mask[9] | mask[] | [] | [0,3] | nonfinite[7] | mask[131,259]",
     .timed = "mask[1024,1024] | mask[1048576] | mask[262144,4] | mask[32,128]"},
    {OP(nonzero(a > 3)), .timed = fixed_matrix},
    {OP(embedding(a, b)),
     .tested = "below4[2,3] [4,2] | below4[] [4,2] | below4[0] [4,2] | below4[3] [4,0] | below65[131] [65,259]",
     .timed = "below4096[32,128] [4096,256] | below4096[65536] [4096,8]"},
    {OP(one_hot(a, 4)), .tested = "below4[2,3] | below4[] | below4[0]"},
    {OP(one_hot(a, 256)), .timed = "below256[4096]"},
    {OP(flip(a, {0, 2})), .tested = block},
    {OP(flip(a, {0})), .timed = matrix},
    {OP(flip(a, {1})), .timed = matrix},
    {OP(tril(a)), .tested = block, .timed = matrix},
    {OP(tril(a, -1)), .tested = "[4,3] | nonfinite[3,3] | mask[3,3]"},
    {OP(triu(a, 1)), .tested = block, .timed = "[64,128,128]"},
    {OP(sort(a, 1).values), .pytorch = "sort(a, dim=1, stable=True).values", .tested = chosen},
    // PyTorch's sort is timed without stable=True, which can slow it.
    {OP(sort(a, 1).values), .timed = "[256,1024] | [65536,4]"},
    {OP(sort(a, 1, true).indices), .pytorch = "sort(a, dim=1, descending=True, stable=True).indices", .tested = chosen},
    {OP(sort(a, 0).values), .timed = "[1024,256]"},
    {OP(argsort(a)), .pytorch = "argsort(a, stable=True)", .tested = whole},
    {OP(argsort(a)), .timed = "fixed[262144]"},
    {OP(topk(a, 2).values), .tested = "[2,5] | [0,5] | [2] | fixed[131,259]"},
    {OP(topk(a, 3, 0, false).indices), .tested = "[5,2] | [3,0]"},
    {OP(topk(a, 8).values), .timed = matrix},
    {OP(topk(a, 50).values), .timed = "[32,32000]"},

    // Images
    {OP(conv2d(a, b, c)),
     .tested = "[2,2,4,3] [3,2,2,2] [3] | [2,3,3] [1,2,3,3] [1] | [0,2,3,3] [2,2,1,1] [2] | [3,5,23,19] [7,5,3,3] [7]"},
    {OP(conv2d(a, b, {}, {.stride = {2, 1}, .padding = {1, 2}, .dilation = 2, .groups = 2})),
     .pytorch = "conv2d(a, b, None, (2, 1), (1, 2), 2, 2)", .tested = "[1,4,5,4] [2,2,2,3]"},
    {OP(conv2d(a, b, {}, {.stride = 2, .padding = 1})), .pytorch = "conv2d(a, b, None, 2, 1)",
     .tested = "[11,17,41,43] [18,17,3,3] | [1,17,9,8] fixed[18,17,3,3] | fixed[5,1,12,12] [18,1,3,3]"},
    {OP(conv2d(a, b, c, {.padding = 1, .groups = 16})), .pytorch = "conv2d(a, b, c, 1, 1, 1, 16)",
     .tested = "[3,16,9,8] [16,1,3,3] [16]"},
    {OP(conv1d(a, b, c)), .tested = "[2,3,7] [2,3,3] [2] | [3,5] [2,3,2] [2] | [3,16,259] [9,16,5] [9]"},
    {OP(conv1d(a, b, {}, {.stride = 2, .padding = 1, .dilation = 2, .groups = 2})),
     .pytorch = "conv1d(a, b, None, 2, 1, 2, 2)", .tested = "[2,4,9] [2,2,3]"},
    {OP(conv1d(a, b, c, {.groups = 4, .causal = true})),
     .pytorch = "conv1d(pad(a, (b.size(2) - 1, 0)), b, c, groups=4)",
     .tested = "[2,4,5] [4,1,3] [4] | [2,4,1] [4,1,4] [4]"},
    {OP(conv1d(a, b, c, {.padding = 1})), .pytorch = "conv1d(a, b, c, 1, 1)", .timed = "[16,64,512] [64,64,3] [64]"},
    {OP(conv1d(a, b, {}, {.groups = 256, .causal = true})), .pytorch = "conv1d(pad(a, (3, 0)), b, groups=256)",
     .timed = "[8,256,512] [256,1,4]"},
    {OP(conv2d(a, b, c, {.padding = 1})), .pytorch = "conv2d(a, b, c, 1, 1)",
     .tested = "[2,2,8,8] [3,2,3,3] [3] | [2,4,4,16] [2,4,3,3] [2]",
     .timed = "[64,16,28,28] [16,16,3,3] [16] | [64,1,28,28] [16,1,3,3] [16] | [8,128,14,14] [128,128,3,3] [128] | "
              "[1,32,64,64] [32,32,3,3] [32]"},
    {OP(conv2d(a, b)), .tested = "[2,2,8,8] [3,2,1,1] | [2,2,3,2] [3,2,1,1]"},
    {OP(conv2d(a, b, {}, {.stride = 2})), .pytorch = "conv2d(a, b, None, 2)", .timed = "[32,32,28,28] [64,32,1,1]"},
    {OP(conv2d(a, b, {}, {.padding = 1, .groups = 32})), .pytorch = "conv2d(a, b, None, 1, 1, 1, 32)",
     .timed = "[32,32,28,28] [32,1,3,3]"},
    {OP(conv_transpose2d(a, b, c)),
     .tested = "[2,2,3,2] [2,3,2,2] [3] | [2,2,3] [2,1,3,2] [1] | [0,2,3,3] [2,2,1,1] [2] | "
               "[1,2,8,8] [2,2,1,1] [2] | [3,5,23,19] [5,7,3,3] [7]"},
    {OP(conv_transpose2d(a, b, c, {.stride = 2, .padding = 1})), .pytorch = "conv_transpose2d(a, b, c, 2, 1)",
     .tested = "[1,2,8,8] [2,1,4,4] [1] | [5,17,16,24] [17,18,4,4] [18] | [1,3,2,2] fixed[3,2,2,3] [2] | "
               "fixed[2,1,2,3] [1,2,3,3] [2]",
     .timed = "[2,8,4,4] [8,8,4,4] [8] | [32,64,8,8] [64,32,4,4] [32] | [16,64,32,32] [64,32,4,4] [32]"},
    {OP(conv_transpose2d(a, b, {}, {.stride = {3, 1}, .padding = {0, 1}, .output_padding = {2, 1}, .groups = 2, .dilation = 2})),
     .pytorch = "conv_transpose2d(a, b, None, (3, 1), (0, 1), (2, 1), 2, 2)", .tested = "[2,4,3,2] [4,1,2,3]"},
    {OP(conv_transpose2d(a, b, c, {.stride = 2})), .pytorch = "conv_transpose2d(a, b, c, 2)",
     .timed = "[32,64,8,8] [64,32,2,2] [32]"},
    {OP(max_pool2d(a, 2)), .tested = images, .timed = image_batch},
    {OP(max_pool2d(a, {3, 2}, {.stride = {{2, 1}}, .padding = 1})), .pytorch = "max_pool2d(a, (3, 2), (2, 1), 1)",
     .tested = images},
    {OP(avg_pool2d(a, 2)), .tested = images, .timed = image_batch},
    {OP(max_pool2d(a, {3, 5}, {.stride = 3, .padding = 1})), .pytorch = "max_pool2d(a, (3, 5), 3, 1)",
     .tested = "[2,2,5,7] | ties[1,1,4,6]"},
    {OP(avg_pool2d(a, {3, 5}, {.stride = 3, .padding = 1})), .pytorch = "avg_pool2d(a, (3, 5), 3, 1)",
     .tested = "[2,2,5,7]"},
    {OP(avg_pool2d(a, 3, {.stride = 2, .padding = 1})), .pytorch = "avg_pool2d(a, 3, 2, 1)", .tested = images},
    {OP(avg_pool2d(a, 28)), .timed = image_batch},
    {OP(max_pool2d(a, 3) + avg_pool2d(a, 3)), .tested = "[2,2,3,3] | [2,3,3]"},
    {OP(max_pool2d(a, 3, {.stride = 2, .padding = 1})), .pytorch = "max_pool2d(a, 3, 2, 1)", .timed = image_batch},
    {OP(adaptive_avg_pool2d(a, 1)), .tested = images, .timed = feature_maps},
    {OP(adaptive_avg_pool2d(a, {3, 7})), .tested = images},
    {OP(adaptive_avg_pool2d(a, 3)), .timed = feature_maps},
    {OP(interpolate(a, {.scale_factor = 2})), .pytorch = "interpolate(a, scale_factor=2)", .tested = batched_images,
     .timed = feature_maps},
    {OP(interpolate(a, {.scale_factor = {1.1, 2.2}})), .pytorch = "interpolate(a, None, (1.1, 2.2))",
     .tested = "[1,2,7,4] | [1,1,13,9]"},
    {OP(interpolate(a, {.size = {7, 3}})), .pytorch = "interpolate(a, (7, 3))", .tested = batched_images},
    {OP(interpolate(a, {.size = {3, 9}, .mode = Interpolation::bilinear})),
     .pytorch = "interpolate(a, (3, 9), mode='bilinear')", .tested = batched_images},
    {OP(interpolate(a, {.scale_factor = {1.7, 1.4}, .mode = Interpolation::bilinear})),
     .pytorch = "interpolate(a, None, (1.7, 1.4), 'bilinear')", .tested = batched_images},
    {OP(interpolate(a, {.size = {1, 6}, .mode = Interpolation::bilinear, .align_corners = true})),
     .pytorch = "interpolate(a, (1, 6), None, 'bilinear', True)", .tested = batched_images},
    {OP(interpolate(a, {.scale_factor = 2, .mode = Interpolation::bilinear})),
     .pytorch = "interpolate(a, None, 2, 'bilinear')", .timed = feature_maps},
    {OP(interpolate(a, {.size = 100, .mode = Interpolation::bilinear})),
     .pytorch = "interpolate(a, 100, None, 'bilinear')", .timed = "[8,3,256,256]"},

    // Normalisation
    {OP(layer_norm(a, b, c)), .pytorch = "layer_norm(a, a.shape[-1:], b, c)",
     .tested = "[2,4] [4] [4] | [3] [3] [3] | [0,4] [4] [4] | [2,1] [1] [1] | [2,2,3] fixed[3] [3] | "
               "[131,259] [259] [259]", .timed = "[1024,1024] [1024] [1024] | [65536,16] [16] [16]"},
    {OP(layer_norm(a, {}, {}, 0.1)), .pytorch = "layer_norm(a, a.shape[-1:], eps=0.1)", .tested = "[2,4] | [2,0]"},
    {OP(rms_norm(a, b)), .pytorch = "rms_norm(a, a.shape[-1:], b, 1e-6)",
     .tested = "[2,4] [4] | [3] [3] | [0,4] [4] | fixed[2,4] [4] | [131,259] [259]", .timed = "[1024,1024] [1024]"},
    {OP(both(add_norm(a, b, {.weight = c, .bias = d}))), .pytorch = "stack([a + b, layer_norm(a + b, c.shape, c, d)])",
     .tested = "[2,4] [2,4] [4] [4] | [0,4] [0,4] [4] [4] | fixed[3] [3] [3] [3] | [131,259] [131,259] [259] [259]"},
    {OP(add_norm(a, b, {.rms = true}).normalized), .pytorch = "rms_norm(a + b, [4], None, 1e-5)",
     .tested = "[2,4] [2,4]"},
    {OP(add_norm(a, b).sum), .pytorch = "a + b", .tested = "[2,4] [2,4]"},
    {OP(both(add_norm(a, b, {.dropout = 0.25}))), .tested = "[3,5] [3,5] | [131,259] [131,259]",
     .equals_pytorch = false},
    {OP(add_norm(a, b).normalized), .pytorch = "layer_norm(a + b, [1024])", .timed = matrices},
    {OP(batch_norm(a, {.weight = b, .bias = c})), .pytorch = "batch_norm(a, None, None, b, c, True)",
     .tested = channels, .timed = "[64,16,28,28] [16] [16] | [1024,1024] [1024] [1024]"},
    {OP(batch_norm(a, {.eps = 0.1})), .pytorch = "batch_norm(a, None, None, training=True, eps=0.1)",
     .tested = "[3,2,9] | [4,2]"},
    {OP(batch_norm(a, {.weight = b, .running_mean = c, .running_var = abs(d), .training = false})),
     .pytorch = "batch_norm(a, c, abs(d), b)", .tested = "[2,2,9] [2] fixed[2] fixed[2] | [1,2] [2] fixed[2] fixed[2]"},
    {OP((batch_norm(a, {.running_mean = b, .running_var = c, .momentum = 0.25}), stack({b, c}))),
     .pytorch = "(batch_norm(a, b, c, training=True, momentum=0.25), stack([b, c]))[-1]",
     .tested = "fixed[3,2,9] fixed[2] fixed[2] | fixed[3,2] fixed[2] fixed[2]"},
    {OP(group_norm(a, 2, b, c)), .tested = channels},
    {OP(group_norm(a, 3)), .tested = "[2,3,9] | [0,3,9]"},
    {OP(group_norm(a, 4, b, c)), .timed = "[64,16,28,28] [16] [16]"},
    {OP(vector_norm(a)), .pytorch = "linalg.vector_norm(a)", .tested = "[2,3] | [] | [0,3] | ties[9] | [131,259]",
     .timed = "[1024,1024] | [32,128]"},
    {OP(stack({vector_norm(a, 1, 1), vector_norm(a, 2, 1), vector_norm(a, 3, 1), vector_norm(a, 0, 1)})),
     .pytorch = "norms(a, [1, 2, 3, 0], 1)", .tested = "[2,3] | [0,3] | ties[9,2] | [131,259]"},
    {OP(stack({vector_norm(a, 0.5, -1), vector_norm(a, -0.5, -1), vector_norm(a, -2, -1)})),
     .pytorch = "norms(a, [0.5, -0.5, -2], -1)", .tested = "[2,3] | [] | ties[9,2]"},
    {OP(stack({vector_norm(a, INFINITY, {0, 2}, true), vector_norm(a, -INFINITY, {0, 2}, true)})),
     .pytorch = "norms(a, [inf, -inf], [0, 2], True)", .tested = "[2,2,2] | ties[2,5,2]"},
    {OP(vector_norm(a, 2, 1)), .pytorch = "linalg.vector_norm(a, 2, 1)",
     .timed = "[1024,1024] | [32,128] | [262144,4]"},
    {OP(vector_norm(a, 1, 1)), .pytorch = "linalg.vector_norm(a, 1, 1)", .timed = "[1024,1024] | [32,128]"},
    {OP(vector_norm(a, 3, 1)), .pytorch = "linalg.vector_norm(a, 3, 1)", .timed = "[1024,1024] | [32,128]"},
    {OP(vector_norm(a, INFINITY, 1)), .pytorch = "linalg.vector_norm(a, inf, 1)", .timed = "[1024,1024] | [32,128]"},
    {OP(normalize(a)), .tested = "[2,3] | [2,3,2] | [0,3] | [2,0] | [131,259]",
     .timed = "[1024,1024] | [32,128] | [64,16,28,28]"},
    {OP(normalize(a, {.p = 1, .dim = -1, .eps = 0.75})), .pytorch = "normalize(a, 1, -1, 0.75)",
     .tested = "[4,2] | ties[9,2]"},
    {OP(rotary(a)), .tested = "[2,3,2,4] | [0,3,2,4] | [1,0,2,4] | [3,67,5,38]", .timed = "[8,256,8,64]",
     .fused = true},
    {OP(rotary(a, {.offset = 5, .base = 100, .normalize = true, .heads = 2})),
     .pytorch = "cat([rotary(rms_norm(a[:, :, :2], a.shape[-1:], eps=1e-6), 5, 100), a[:, :, 2:]], 2)",
     .tested = "[1,3,3,4] | [3,67,5,38]", .fused = true},
    {OP(rotary(a, {.offset = 2, .positions = b, .frequencies = {0.7, 0.01}})),
     .pytorch = "turn(a, b + 2, [0.7, 0.01])",
     .tested = "[2,3,2,4] below9[3] | [2,3,2,4] below9[2,3] | [0,3,2,4] below9[0,3]", .fused = true},

    // Attention. tests/attention and tests/variants go through its kernels, sizes and variants.
    {OP(attention(a, b, c)), .pytorch = "attention(a, b, c)", .tested = attended, .fused = true},
    {OP(attention(a, b, c, {.causal = true, .scale = 0.3})), .pytorch = "attention(a, b, c, True, 0.3)",
     .tested = attended, .fused = true},
    {OP(attention(a, 2, {.causal = true})),
     .pytorch = "attention(*a.transpose(1, 2).split([2, 1, 1], 1), True).transpose(1, 2)",
     .tested = "[1,3,4,2] | [2,67,4,24]", .fused = true},
    {OP(attention(a, b, c, {.dropout = 0.25})), .tested = "[1,1,3,2] [1,1,5,2] [1,1,5,2]", .equals_pytorch = false,
     .fused = true},
    {OP(attention(a, b, c, {.causal = true})), .pytorch = "scaled_dot_product_attention(a, b, c, is_causal=True)",
     .timed = large_attention},
    {OP(attention_with_lse(a, b, c).lse), .pytorch = "logsumexp(wide(a @ b.mT) / 2, -1)",
     .tested = "[1,2,2,4] [1,2,3,4] [1,2,3,4]", .fused = true},
    {OP(attention_with_lse(a, b, c).output), .pytorch = "scaled_dot_product_attention(a, b, c)",
     .timed = "[2,4,256,64] [2,4,256,64] [2,4,256,64]"},
    {OP(cached_attention(a, 2, clone(b), full({1}, 3, {int64, a.device()}), {}, RotaryOptions{})),
     .pytorch = "cached_attention(a, 2, b, 3)", .tested = "fixed[2,1,4,4] fixed[2,2,1,5,4]"},
    {OP(cached_attention(a, 8, b, full({1}, 500))), .pytorch = "cached_attention(a, 8, b, 500, rope=False)",
     .timed = "fixed[4,1,16,64] fixed[2,4,4,512,64]"},
    {OP(attention_weights(a, b)), .pytorch = "softmax(wide(a @ b.mT) / 2, -1)",
     .tested = "fixed[1,2,2,4] fixed[1,2,3,4]"},
    {OP(attention_weights(a, b)), .pytorch = "softmax(a @ b.mT / 8, -1)",
     .timed = "fixed[2,4,256,64] fixed[2,4,256,64]"},

    // Recurrent layers are modules, which tests/nn checks.
    {OP(lstm(1, a, b, c)), .pytorch = "layer_pass('LSTM', 1, a, b, c)", .timed = unidirectional},
    {OP(lstm(2, a, b, c)), .pytorch = "layer_pass('LSTM', 2, a, b, c)", .timed = bidirectional},
    {OP(lstm_beside_cells(1, a, b, c)), .pytorch = "cells_pass('LSTM', 1, a, b, c)", .timed = unidirectional},
    {OP(lstm_beside_cells(2, a, b, c)), .pytorch = "cells_pass('LSTM', 2, a, b, c)", .timed = bidirectional},
    {OP(gru(1, a, b, c)), .pytorch = "layer_pass('GRU', 1, a, b, c)", .timed = unidirectional},
    {OP(gru(2, a, b, c)), .pytorch = "layer_pass('GRU', 2, a, b, c)", .timed = bidirectional},
    {OP(gru_beside_cells(1, a, b, c)), .pytorch = "cells_pass('GRU', 1, a, b, c)", .timed = unidirectional},
    {OP(gru_beside_cells(2, a, b, c)), .pytorch = "cells_pass('GRU', 2, a, b, c)", .timed = bidirectional},

    // Losses
    {OP(cross_entropy(a, b)), .pytorch = "cross_entropy(wide(a), b)", .tested = classified,
     .timed = "[1024,1024] below1024[1024] | [65536,10] below10[65536]"},
    {OP(cross_entropy(a, b, {.label_smoothing = 0.1, .reduction = Reduction::sum})),
     .pytorch = "cross_entropy(wide(a), b, label_smoothing=0.1, reduction='sum')", .tested = classified},
    {OP(cross_entropy(a, b, {.ignore_index = 0, .label_smoothing = 0.2})),
     .pytorch = "cross_entropy(wide(a), b, ignore_index=0, label_smoothing=0.2)",
     .tested = "[9,3] below3[9] | [2,3] below1[2] | [0,3] below3[0]"},
    {OP(cross_entropy(a, b, {.ignore_index = 1, .reduction = Reduction::none})),
     .pytorch = "cross_entropy(wide(a).mT, b, ignore_index=1, reduction='none')",
     .tested = "[2,3,4] below4[2,3] | [0,3,4] below4[0,3]"},
    {OP(cross_entropy(a, b, {.label_smoothing = 0.1, .classes = 5})),
     .pytorch = "cross_entropy(wide(a)[:, :5], b, label_smoothing=0.1)", .tested = "[3,8] below5[3]"},
    {OP(linear_cross_entropy(a, b, c, {}, 2)), .pytorch = "cross_entropy(wide(linear(a, b)), c)",
     .tested = "[5,3] [4,3] below4[5] | [3] [4,3] below4[] | [131,24] [259,24] below256[131]", .fused = true},
    {OP(linear_cross_entropy(a, b, c, {.ignore_index = 1, .label_smoothing = 0.1, .reduction = Reduction::sum, .classes = 4})),
     .pytorch = "cross_entropy(wide(linear(a, b[:4])), c, ignore_index=1, label_smoothing=0.1, reduction='sum')",
     .tested = "[5,3] [6,3] below4[5] | [0,3] [6,3] below4[0]", .fused = true},
    {OP(linear_cross_entropy(a, b, c, {.ignore_index = 1, .reduction = Reduction::none}, 3)),
     .pytorch = "cross_entropy(wide(linear(a, b)).mT, c, ignore_index=1, reduction='none')",
     .tested = "[2,4,3] [5,3] below4[2,4]", .fused = true},
    {OP(cross_entropy(a, b)), .pytorch = "cross_entropy(wide(a), wide(b))",
     .tested = "[3,5] unit[3,5] | [5] unit[5] | [0,3] [0,3] | extreme[3,4] unit[3,4] | [131,259] unit[131,259]",
     .timed = "[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128] | [65536,10] fixed[65536,10]"},
    {OP(cross_entropy(a, b, {.label_smoothing = 0.1, .reduction = Reduction::none, .classes = 4})),
     .pytorch = "cross_entropy(wide(a)[..., :4].mT, wide(b)[..., :4].mT, label_smoothing=0.1, reduction='none')",
     .tested = "[2,2,5] unit[2,2,5] | [2,2,5] unit[2,2,4]"},
    {OP(cross_entropy(a, b, {.label_smoothing = 0.1})), .pytorch = "cross_entropy(a, b, label_smoothing=0.1)",
     .timed = "[1024,1024] unit[1024,1024] | [32,128] unit[32,128] | [65536,10] unit[65536,10]"},
    {OP(linear_cross_entropy(a, b, c, {}, 2)), .pytorch = "cross_entropy(wide(linear(a, b)), wide(c))",
     .tested = "[5,3] [4,3] unit[5,4] | [3] [4,3] unit[4] | fixed[5,3] fixed[4,3] unit[5,4]", .fused = true},
    {OP(linear_cross_entropy(a, b, c, {.label_smoothing = 0.1, .reduction = Reduction::none, .classes = 4}, 3)),
     .pytorch = "cross_entropy(wide(linear(a, b[:4])).mT, wide(c)[..., :4].mT, label_smoothing=0.1, reduction='none')",
     .tested = "[2,2,3] [5,3] unit[2,2,5] | [2,2,3] [5,3] unit[2,2,4] | [0,2,3] [5,3] unit[0,2,4]", .fused = true},
    {OP(linear_cross_entropy(a, b, c)), .pytorch = "cross_entropy(linear(a, b), c)",
     .timed = "[1024,128] [4096,128] below4096[1024] | [1024,128] [4096,128] fixed[1024,4096] | "
              "[32,64] [128,64] fixed[32,128]"},
    {OP(huber_loss(a, b)), .pytorch = "huber_loss(wide(a), wide(b))", .tested = targeted,
     .timed = "[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128]"},
    {OP(stack({huber_loss(a, b), huber_loss(a, b, {.reduction = Reduction::sum}) / 64})),
     .pytorch = "stack([huber_loss(wide(a), wide(b)), huber_loss(wide(a), wide(b), reduction='sum') / 64])",
     .tested = "[8,48] [8,48]"},
    {OP(huber_loss(a, b, {.reduction = Reduction::none, .delta = 0.5})),
     .pytorch = "huber_loss(wide(a), wide(b), reduction='none', delta=0.5)",
     .tested = "[2,3] [2,3] | ties[9] ties[9] | extreme[12] fixed[12]"},
    {OP(kl_div(a, b, {.reduction = Reduction::batchmean})),
     .pytorch = "kl_div(wide(a), wide(b), reduction='batchmean')",
     .tested = "[2,3] unit[2,3] | [] unit[] | [0,3] [0,3] | [131,259] unit[131,259]",
     .timed = "[1024,1024] unit[1024,1024] | [32,128] unit[32,128]"},
    {OP(kl_div(a, abs(detach(b)), {.reduction = Reduction::none})),
     .pytorch = "kl_div(wide(a), wide(abs(detach(b))), reduction='none')", .tested = "[9] ties[9]"},
    {OP(kl_div(a, b, {.log_target = true})), .pytorch = "kl_div(wide(a), wide(b), log_target=True)",
     .tested = "[2,3] [2,3]", .timed = "[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128]"},
    {OP(mse_loss(a, b)), .pytorch = "mse_loss(wide(a), wide(b))", .tested = targeted, .timed = matrix_and_target},
    {OP(l1_loss(a, b, Reduction::sum)), .pytorch = "l1_loss(wide(a), wide(b), reduction='sum')", .tested = targeted},
    {OP(l1_loss(a, b)), .timed = matrix_and_target},
    {OP(binary_cross_entropy(a, b)), .pytorch = "binary_cross_entropy(wide(a), wide(b))",
     .tested = "unit[2,3] unit[2,3] | unit[] unit[] | [0] [0]"},
    {OP(binary_cross_entropy(abs(a), detach(b), Reduction::none)),
     .pytorch = "binary_cross_entropy(wide(abs(a)), wide(detach(b)), reduction='none')", .tested = "ties[12] unit[12]"},
    {OP(binary_cross_entropy(a, to(b, float32))), .pytorch = "binary_cross_entropy(a, b.float())",
     .timed = "unit[1024,1024] mask[1024,1024]"},
    {OP(binary_cross_entropy_with_logits(a, b, Reduction::none)),
     .pytorch = "binary_cross_entropy_with_logits(wide(a), wide(b), reduction='none')",
     .tested = "[2,3] unit[2,3] | [] unit[] | [0] [0] | extreme[12] unit[12]"},
    {OP(binary_cross_entropy_with_logits(a, b)), .timed = matrix_and_target},

    // In place
    {OP(copy_(a, b)), .pytorch = "a.copy_(b)", .tested = updated, .timed = fixed_matrices},
    {OP(add_(a, b, 2)), .pytorch = "a.add_(b, alpha=2)", .tested = updated, .timed = fixed_matrices},
    {OP(sub_(a, b)), .pytorch = "a.sub_(b)", .tested = updated, .timed = fixed_matrices},
    {OP(mul_(a, b)), .pytorch = "a.mul_(b)", .tested = updated},
    {OP(mul_(a, -1.0)), .pytorch = "a.mul_(-1.0)", .timed = fixed_matrix},
    {OP(div_(a, b)), .pytorch = "a.div_(b)", .tested = updated},
    {OP(div_(a, -1.0)), .pytorch = "a.div_(-1.0)", .timed = fixed_matrix},
    {OP(lerp_(a, b, 0.25)), .pytorch = "a.lerp_(b, 0.25)", .tested = "fixed[2,3] fixed[3]", .timed = fixed_matrices},
    {OP((fill_(select(a, 0, 1), 1), zero_(select(a, 1, 2)), a)), .pytorch = "(a[1].fill_(1), a[:, 2].zero_(), a)[-1]",
     .tested = "fixed[2,3] | int[2,3] | mask[2,3]"},
    {OP(zero_(fill_(a, 1))), .pytorch = "a.fill_(1).zero_()", .timed = fixed_matrix},
    {OP(add_(a, transpose(a))), .pytorch = "a + a.T", .tested = "fixed[3,3] | fixed[191,191]"},
    {OP((copy_(slice(a, 0, 1), slice(a, 0, 0, -1)), a)), .pytorch = "cat([a[:1], a[:-1]])", .tested = "fixed[6]"},

    // Creation. The input gives the dtype and the device.
    {OP(stack({zeros_like(a), ones_like(a), full_like(a, 3)})), .tested = few},
    {OP(zeros_like(ones_like(full_like(a, 3)))), .timed = fixed_matrix},
    {OP(cat({zeros({2}, like(a)), ones({1}, like(a)), full({2}, 2.5, like(a)), empty({0}, like(a))})),
     .pytorch = "tensor([0, 0, 1, 2.5, 2.5]).to(a)", .tested = "[]"},
    {OP(cat({zeros(a.shape()), ones(a.shape()), full(a.shape(), 2.0), empty({0, 1024})})),
     .pytorch = "cat([zeros(a.shape), ones(a.shape), full(a.shape, 2.0), empty([0, 1024])])", .timed = fixed_matrix},
    {OP(tensor({1, 2, 3, 4, 5, 6}, {-1, 2}, like(a))), .pytorch = "tensor([[1, 2], [3, 4], [5, 6]]).to(a)",
     .tested = "[] | int[]"},
    {OP(tensor(a.span<const float>(), a.shape())), .pytorch = "tensor(a.numpy())", .timed = fixed_matrix},
    {OP(eye(3, like(a))), .pytorch = "eye(3).to(a)", .tested = "[] | int[] | mask[]"},
    {OP(eye(1024)), .timed = fixed_matrix},
    {OP(cat({arange(3, like(a)), arange(7, 0, -3, like(a)), arange(2, 2, 1, like(a))})),
     .pytorch = "cat([arange(3), arange(7, 0, -3)]).to(a)", .tested = "[] | int[]"},
    {OP(arange(0.5, 1.3, 0.1, like(a))), .pytorch = "arange(0.5, 1.3, 0.1, dtype=a.dtype)", .tested = "[]"},
    {OP(arange(1048576)), .timed = fixed_matrix},
    {OP(cat({linspace(-1, 2, 7, like(a)), linspace(3, 4, 1, like(a)), linspace(0, 1, 0, like(a))})),
     .pytorch = "cat([linspace(-1, 2, 7, dtype=a.dtype), tensor([3]).to(a)])", .tested = "[]"},
    {OP(linspace(0, 1, 1048576)), .timed = fixed_matrix},

    // Random numbers differ from PyTorch's, but not between dtypes or devices.
    {OP(rand(a.shape(), {float64, a.device()})), .tested = few, .equals_pytorch = false},
    {OP(rand(a.shape())), .pytorch = "rand(a.shape)", .timed = fixed_matrix},
    {OP(rand_like(a)), .tested = "[] | [0] | [131,259]", .timed = "fixed[1024,1024] | fixed[32,128]",
     .equals_pytorch = false},
    {OP(randn(a.shape(), like(a))), .pytorch = "randn(a.shape)", .tested = "[] | [0] | [131,259]",
     .timed = fixed_matrix, .equals_pytorch = false},
    {OP(randn_like(a)), .tested = "[2,3]", .timed = "fixed[1024,1024] | fixed[32,128]", .equals_pytorch = false},
    {OP(randint(-5, 1000, a.shape(), like(a))), .tested = "int[] | int[0] | int[131,259]", .equals_pytorch = false},
    {OP(randint(0, 1000, a.shape())), .pytorch = "randint(0, 1000, a.shape)", .timed = fixed_matrix},
    {OP(randperm(a.numel(), like(a))), .tested = "int[0] | int[1] | int[1031]", .equals_pytorch = false},
    {OP(randperm(262144)), .timed = fixed_matrix},
    {OP(sample_logits(a, b, {.temperature = 0})), .pytorch = "a.argmax(1)",
     .tested = "fixed[4,9] int[4] | fixed[0,9] int[0]"},
    {OP(sample_logits(a, b, {.temperature = 2, .top_k = 6, .top_p = 0.9})), .tested = "fixed[4,9] int[4]",
     .equals_pytorch = false},
    {OP(sample_logits(a, b)), .pytorch = "multinomial(softmax(a, 1), 1)[:, 0]",
     .timed = "fixed[64,4096] below1000[64]"},
    {OP(multinomial(a, 5)), .tested = "unit[9] | unit[4,9]", .equals_pytorch = false},
    {OP(multinomial(a, 20, true)), .tested = "unit[9] | unit[4,9]", .equals_pytorch = false},
    {OP(multinomial(a, 1)), .timed = "unit[64,4096]"},
    {OP(multinomial(a, 256, true)), .timed = "unit[64,4096]"},
    {OP(dropout(a, 0.25)), .tested = "[3,5] | [] | [0,3] | [131,259]", .timed = matrix, .equals_pytorch = false},
    {OP(dropout(a, 0.5, false) + dropout(a, 0) + dropout(a, 1)), .tested = "[2,3]"},
};
// clang-format on

}  // namespace

std::span<const OpRow> op_rows() { return rows; }

}  // namespace flashgrad::test
