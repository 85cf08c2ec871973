// Every public op, at sizes that people use and in layouts that slow a careless loop. A view is timed with the copy
// that reads it.
#include "op_cases.h"

#include <cmath>

namespace flashgrad::bench {
namespace {

#define OP(...)                                                                                                \
#__VA_ARGS__,                                                                                                \
      []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b, [[maybe_unused]] const Tensor& c, \
         [[maybe_unused]] const Tensor& d) -> Tensor { return __VA_ARGS__; }

constexpr const char* one = "[1024,1024]";
constexpr const char* fixed = "fixed[1024,1024]";
constexpr const char* positive = "positive[1024,1024]";
constexpr const char* mask = "mask[1024,1024]";
constexpr const char* layouts = "[1024,1024] | turned[1024,1024] | [32,128]";
constexpr const char* lines = "[1024,1024] | turned[1024,1024] | [262144,4]";
constexpr const char* resized = "[2,8,4,4] | [32,64,8,8] | [16,32,64,64]";
constexpr const char* images = "[64,16,28,28]";
constexpr const char* pair = "[1024,1024] [1024,1024]";
constexpr const char* pairs =
    "[1024,1024] [1024,1024] | [1024,1024] turned[1024,1024] | [1024,1024] [1024] | [1024,1024] [1024,1] | [262144,4] "
    "[4] | [262144,4] [262144,1] | [64,16,28,28] [16,1,1]";
constexpr const char* fixed_pair = "fixed[1024,1024] fixed[1024,1024]";
constexpr const char* masks = "mask[1024,1024] mask[1024,1024]";
constexpr const char* targeted = "[1024,1024] fixed[1024,1024]";
constexpr const char* indexed = "[1024,1024] below1024[1024,1024]";
constexpr const char* scattered = "[1024,1024] below1024[1024,1024] [1024,1024] | [32,128] below128[32,64] [32,64]";
constexpr const char* edges =
    "[4096,8] below4096[32768,1] [32768,8] | [4096,64] below4096[32768,1] [32768,64] | [32,16] below32[64,1] [64,16]";
constexpr const char* attended = "[2,4,256,64] [2,4,256,64] [2,4,256,64] | [12,4,64,32] [12,4,64,32] [12,4,64,32]";

Expr swiglu(const Expr& gate, const Expr& up) { return silu(gate) * up; }

// The input, the output's gradient, and perhaps lengths less 1.
constexpr const char* one_way =
    "[8,20,32] fixed[8,20,32] | [1,100,64] fixed[1,100,128] | [32,40,64] fixed[32,40,128] | "
    "[32,40,64] fixed[32,40,128] below40[32] | [64,32,256] fixed[64,32,512]";
constexpr const char* two_ways =
    "[8,20,32] fixed[8,20,64] below20[8] | [32,40,64] fixed[32,40,256] | [32,40,64] fixed[32,40,256] below40[32] | "
    "[32,32,256] fixed[32,32,1024] below32[32]";

/// A layer's parameters are not among a case's inputs, so this runs backward too.
template <class Layer>
Tensor recurrent_pass(int directions, const Tensor& x, const Tensor& incoming, const Tensor& last_steps) {
  static std::map<std::array<int64_t, 3>, Layer> layers;
  const int64_t size = x.size(2), hidden = incoming.size(2) / directions;
  const nn::RecurrentOptions options = {.bidirectional = directions == 2};
  Layer& layer = layers.try_emplace({size, hidden, directions}, size, hidden, options).first->second;
  layer.to(x.device());
  Tensors leaves = layer.parameters();
  leaves.push_back(x);
  const Tensor output = layer(x, {.lengths = last_steps.defined() ? last_steps + 1 : last_steps}).output;
  return grad({output}, leaves, {.grad_outputs = {incoming}}).back();
}
// The same work, beside PyTorch's fused layer and beside a loop over its cell.
constexpr auto lstm = recurrent_pass<nn::LSTM>, lstm_beside_cells = lstm;
constexpr auto gru = recurrent_pass<nn::GRU>, gru_beside_cells = gru;

// clang-format off
const OpCase cases[] = {
    {pairs, OP(add(a, b))},
    {pairs, OP(mul(a, b))},
    {pair, OP(sub(a, b))},
    {pairs, OP(div(a, b))},
    {one, OP(neg(a))},
    {pair, OP(maximum(a, b))},
    {pair, OP(minimum(a, b))},
    {fixed_pair, OP(floor_divide(a, b))},
    {pair, OP(remainder(a, b))},
    {"positive[1024,1024] [1024,1024]", OP(pow(a, b))},
    {one, OP(pow(a, 3))},
    {positive, OP(pow(a, -1.5))},
    {one, OP(2 - a * 3 + 1)},
    {one, OP(-a / 4 % 3)},
    {one, OP(clamp(a, -1, 1))},
    {"[1024,1024] [1024,1024] [1024]", OP(lerp(a, b, c))},
    {"mask[1024,1024] [1024,1024] [1024,1024]", OP(where(a, b, c))},
    {"[1024,1024] mask[1024,1024] | [64,128,128] mask[128,128]", OP(masked_fill(a, b, 0))},
    {masks, OP((a & ~b) | b)},
    {fixed_pair, OP(eq(a, b))},
    {fixed_pair, OP(ne(a, b))},
    {fixed_pair, OP(lt(a, b))},
    {fixed_pair, OP(le(a, b))},
    {fixed_pair, OP(gt(a, b))},
    {fixed_pair, OP(ge(a, b))},
    {fixed,
     OP((a == 0 || a != 1) && !(a <= 2 && a >= 3 && a < 4 && a > 5)),
     "((a == 0) | (a != 1)) & ~((a <= 2) & (a >= 3) & (a < 4) & (a > 5))"},
    {masks, OP(logical_and(a, b))},
    {masks, OP(logical_or(a, b))},
    {mask, OP(logical_not(a))},
    {fixed, OP(isnan(a))},
    {fixed, OP(isfinite(a))},
    {one, OP(abs(a))},
    {one, OP(sign(a))},
    {one, OP(square(a))},
    {one, OP(reciprocal(a))},
    {positive, OP(sqrt(a))},
    {positive, OP(rsqrt(a))},
    {layouts, OP(exp(a))},
    {one, OP(expm1(a))},
    {positive, OP(log(a))},
    {positive, OP(log1p(a))},
    {one, OP(sin(a))},
    {one, OP(cos(a))},
    {one, OP(tanh(a))},
    {one, OP(erf(a))},
    {one, OP(floor(a))},
    {one, OP(ceil(a))},
    {one, OP(round(a))},
    {layouts, OP(relu(a))},
    {one, OP(relu_squared(a)), "relu(a).square()"},
    {one, OP(leaky_relu(a, 0.2))},
    {one, OP(elu(a, 1.5))},
    {one, OP(sigmoid(a))},
    {one, OP(logsigmoid(a))},
    {one, OP(silu(a))},
    {one, OP(softplus(a))},
    {one, OP(gelu(a)), "gelu(a, approximate='tanh')"},
    {one, OP(gelu_exact(a)), "gelu(a)"},
    {pair, OP(fuse(swiglu)(a, b)), "silu(a) * b"},
    {layouts, OP(sum(a))},
    {lines, OP(sum(a, 0))},
    {lines, OP(sum(a, 1))},
    {images, OP(sum(a, {0, 2, 3}))},
    {lines, OP(mean(a, 1))},
    {lines, OP(var(a, 0))},
    {one, OP(stddev(a, 1)), "std(a, 1)"},
    {one, OP(norm(a))},
    {lines, OP(amax(a, 1))},
    {lines, OP(amin(a, 0))},
    {one, OP(max(a))},
    {lines, OP(max(a, 1).values)},
    {lines, OP(min(a, 0).values)},
    {fixed, OP(argmax(a))},
    {fixed, OP(argmin(a, 1))},
    {mask, OP(any(a, 1))},
    {mask, OP(all(a, 0))},
    {lines, OP(cumsum(a, 0))},
    {lines, OP(cumsum(a, 1))},
    {"positive[256,4096] | [32,128]", OP(cumprod(a, 0))},
    {"positive[4096,256] | unit[16384,64] | [262144,4] | [128,32]", OP(cumprod(a, 1))},
    {lines, OP(logsumexp(a, 1))},
    {lines, OP(softmax(a, 1))},
    {lines, OP(softmax(a, 0))},
    {one, OP(log_softmax(a, 1))},
    {one, OP(log_softmax(a, 0))},
    {"[512,512] [512,512] | turned[512,512] [512,512] | [64,64,32] [64,32,64] | [1024,1024] [1024] | [16384,8] [8,8]",
     OP(matmul(a, b))},
    {"[16,128,64] [16,64,128] | [4,8,16] [4,16,8]", OP(einsum("bij,bjk->bik", a, b))},
    {"[8,128,4,32] [8,128,4,32] | [2,8,2,8] [2,8,2,8]", OP(einsum("bqhd,bkhd->bhqk", a, b))},
    {"[32,64,784] [64,64] | [4,8,32] [8,8]", OP(einsum("bcp,oc->bop", a, b))},
    {"[8,128,256] [4,64,256]", OP(einsum("btc,hdc->bhtd", a, b))},
    {"[4096,8,32] [8,32] | [32,4,8] [4,8]", OP(einsum("nhd,hd->nh", a, b))},
    {"[16384,64] [16384,64] | [32,16] [32,16]", OP(einsum("bd,bd->b", a, b))},
    {"[1024] [1024] | [32] [32]", OP(einsum("i,j->ij", a, b))},
    {"[256,64,64] | [4,8,8]", OP(einsum("bii->b", a))},
    {"[256,64] [32,64,64] [256,64] | [8,8] [4,8,8] [8,8]", OP(einsum("bi,oij,bj->bo", a, b, c))},
    {"[16,128,128] [16,128,64] [16,64,128]", OP(baddbmm(a, b, c))},
    {"[512,256] [1024,256] [1024] | [1,1024] [1024,1024] [1024] | [16,1024] [1024,1024] [1024]", OP(linear(a, b, c))},
    {"[512,256] [1024,256] [256,1024]", OP(feed_forward(a, b, c)), "linear(gelu(linear(a, b), approximate='tanh'), c)"},
    {one, OP(to(a, bfloat16)), "a.bfloat16()"},
    {fixed, OP(to(a, int64)), "a.long()"},
    {one, OP(clone(a))},
    {"[1024,1024] | [262144,4]", OP(contiguous(transpose(a))), "a.mT.contiguous()"},
    {images, OP(contiguous(permute(a, {0, 2, 3, 1}))), "a.permute(0, 2, 3, 1).contiguous()"},
    {"[16,256,4,64]", OP(reshape(transpose(a, 1, 2), {64, 256, 64}))},
    {one, OP(flatten(squeeze(unsqueeze(transpose(unflatten(a, 0, {32, 32}), 0, 1), 0))))},
    {"[1024,1] | [1,1024]", OP(contiguous(expand(a, {1024, 1024}))), "a.expand(1024, 1024).contiguous()"},
    {one, OP(contiguous(slice(a, 1, 0, to_end, 2))), "a[:, ::2].contiguous()"},
    {one, OP(contiguous(narrow(a, 1, 256, 512))), "a[:, 256:768].contiguous()"},
    {"[262144,4]", OP(contiguous(select(a, 1, 1))), "a[:, 1].contiguous()"},
    {one, OP(contiguous(unfold(a, 1, 4, 2))), "a.unfold(1, 4, 2).contiguous()"},
    {"[1024,512] [1024,512] | [131072,4] [131072,4]", OP(cat({a, b}, 1))},
    {"[1024,512] [1024,512]", OP(stack({a, b}, 0))},
    {"[1024,512] [1024,512]", OP(stack({a, b}, 2))},
    {one, OP(cat(split(a, 256, 1), 0))},
    {one, OP(cat(chunk(a, 4, 0), 1))},
    {"[64,128,128]", OP(stack(unbind(a, 1)))},
    {images, OP(pad(a, {1, 1, 1, 1}))},
    {"[512,512]", OP(repeat(a, {2, 2})), "a.repeat(2, 2)"},
    {"[1024,512]", OP(repeat_interleave(a, 2, 1))},
    {indexed, OP(gather(a, 1, b))},
    {indexed, OP(gather(a, 0, b))},
    {"[1024,1024] below1024[1024,1024] [1024,1024]", OP(scatter_add(a, 1, b, c))},
    {"[1024,1024] below1024[1024,1024] [1024,1024]", OP(scatter_add(a, 0, b, c))},
    {"[1024,1024] | [32,128]", OP(clone(a[{range(), range(1, -1), none}])), "a[:, 1:-1, None].clone()"},
    {"[1024,1024] below1024[1024] | [4096,8] below4096[32768] | [32,128] below32[4,8]", OP(a[b])},
    {"[1024,1024] below1024[65536] below1024[65536] | [32,128] below32[32] below128[32]", OP(a[{b, c}]), "a[b, c]"},
    {"[1024,1024] mask[1024,1024] | [1024,1024] mask[1024] | [32,128] mask[32,128]", OP(a[b])},
    {"fixed[1024,1024] below1024[512] fixed[512,1024] | fixed[32,128] below32[8] fixed[8,128]", OP(a[b] = c, a),
     "a.index_put_((b,), c)"},
    {"fixed[1024,1024] mask[1024,1024] | fixed[32,128] mask[32,128]", OP(a[b] = 0, a), "a.__setitem__(b, 0) or a"},
    {"[1024,1024] below1024[1024]", OP(index_select(a, 0, b))},
    {"[1024,1024] below1024[1024]", OP(index_select(a, 1, b))},
    {"[4096,8,8] below4096[32768] | [4096,8] below4096[32768] | [32,16] below32[64]", OP(index_select(a, 0, b))},
    {scattered, OP(scatter(a, 1, b, c))},
    {"[1024,1024] below1024[1024,16] | [32,128] below128[32,1]", OP(scatter(a, 1, b, 1))},
    {"[4096,8,8] below4096[32768] [32768,8,8] | [4096,8] below4096[32768] [32768,8] | [4096] below4096[32768] [32768] | "
     "[32,16] below32[64] [64,16]", OP(index_add(a, 0, b, c))},
    {scattered, OP(scatter_reduce(a, 1, b, c, "amin"))},
    {scattered, OP(scatter_reduce(a, 1, b, c, "prod"))},
    {edges, OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "amax", {.include_self = false})),
     "scatter_reduce(a, 0, b.expand_as(c), c, 'amax', include_self=False)"},
    {edges, OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "mean")), "scatter_reduce(a, 0, b.expand_as(c), c, 'mean')"},
    {edges, OP(scatter_reduce(a, 0, expand(b, c.shape()), c, "sum")), "scatter_reduce(a, 0, b.expand_as(c), c, 'sum')"},
    {"mask[1024,1024] | mask[1048576] | mask[262144,4] | mask[32,128]", OP(nonzero(a))},
    {"fixed[1024,1024]", OP(nonzero(a > 3))},
    {"below4096[32,128] [4096,256] | below4096[65536] [4096,8]", OP(embedding(a, b))},
    {"below256[4096]", OP(one_hot(a, 256))},
    {one, OP(flip(a, {0}))},
    {one, OP(flip(a, {1}))},
    {one, OP(tril(a))},
    {"[64,128,128]", OP(triu(a, 1))},
    {"[256,1024] | [65536,4]", OP(sort(a, 1).values)},
    {"[1024,256]", OP(sort(a, 0).values)},
    {"fixed[262144]", OP(argsort(a))},
    {one, OP(topk(a, 8).values)},
    {"[32,32000]", OP(topk(a, 50).values)},
    {"[64,16,28,28] [16,16,3,3] [16] | [64,1,28,28] [16,1,3,3] [16] | [8,128,14,14] [128,128,3,3] [128] | "
     "[1,32,64,64] [32,32,3,3] [32]",
     OP(conv2d(a, b, c, {.padding = 1})), "conv2d(a, b, c, 1, 1)"},
    {"[16,64,512] [64,64,3] [64]", OP(conv1d(a, b, c, {.padding = 1})), "conv1d(a, b, c, 1, 1)"},
    {"[8,256,512] [256,1,4]", OP(conv1d(a, b, {}, {.groups = 256, .causal = true})), "conv1d(pad(a, (3, 0)), b, groups=256)"},
    {"[32,32,28,28] [64,32,1,1]", OP(conv2d(a, b, {}, {.stride = 2})), "conv2d(a, b, None, 2)"},
    {"[32,32,28,28] [32,1,3,3]", OP(conv2d(a, b, {}, {.padding = 1, .groups = 32})), "conv2d(a, b, None, 1, 1, 1, 32)"},
    {"[2,8,4,4] [8,8,4,4] [8] | [32,64,8,8] [64,32,4,4] [32] | [16,64,32,32] [64,32,4,4] [32]",
     OP(conv_transpose2d(a, b, c, {.stride = 2, .padding = 1})), "conv_transpose2d(a, b, c, 2, 1)"},
    {"[32,64,8,8] [64,32,2,2] [32]", OP(conv_transpose2d(a, b, c, {.stride = 2})), "conv_transpose2d(a, b, c, 2)"},
    {resized, OP(interpolate(a, {.scale_factor = 2})), "interpolate(a, scale_factor=2)"},
    {resized, OP(interpolate(a, {.scale_factor = 2, .mode = Interpolation::bilinear})), "interpolate(a, None, 2, 'bilinear')"},
    {"[8,3,256,256]", OP(interpolate(a, {.size = 100, .mode = Interpolation::bilinear})), "interpolate(a, 100, None, 'bilinear')"},
    {resized, OP(adaptive_avg_pool2d(a, 1))},
    {resized, OP(adaptive_avg_pool2d(a, 3))},
    {images, OP(max_pool2d(a, 2))},
    {images, OP(max_pool2d(a, 3, {.stride = 2, .padding = 1})), "max_pool2d(a, 3, 2, 1)"},
    {images, OP(avg_pool2d(a, 2))},
    {images, OP(avg_pool2d(a, 28))},
    {"[1024,1024] [1024] [1024] | [65536,16] [16] [16]", OP(layer_norm(a, b, c)), "layer_norm(a, b.shape, b, c)"},
    {"[1024,1024] [1024]", OP(rms_norm(a, b)), "rms_norm(a, b.shape, b, 1e-6)"},
    {pair, OP(add_norm(a, b).normalized), "layer_norm(a + b, [1024])"},
    {"[64,16,28,28] [16] [16] | [1024,1024] [1024] [1024]",
     OP(batch_norm(a, {.weight = b, .bias = c})), "batch_norm(a, None, None, b, c, True)"},
    {"[64,16,28,28] [16] [16]", OP(group_norm(a, 4, b, c))},
    {"[1024,1024] | [32,128]", OP(vector_norm(a)), "linalg.vector_norm(a)"},
    {"[1024,1024] | [32,128] | [262144,4]", OP(vector_norm(a, 2, 1)), "linalg.vector_norm(a, 2, 1)"},
    {"[1024,1024] | [32,128]", OP(vector_norm(a, 1, 1)), "linalg.vector_norm(a, 1, 1)"},
    {"[1024,1024] | [32,128]", OP(vector_norm(a, 3, 1)), "linalg.vector_norm(a, 3, 1)"},
    {"[1024,1024] | [32,128]", OP(vector_norm(a, INFINITY, 1)), "linalg.vector_norm(a, inf, 1)"},
    {"[1024,1024] | [32,128] | [64,16,28,28]", OP(normalize(a))},
    {"[8,256,8,64]", OP(rotary(a))},
    {attended, OP(attention(a, b, c, {.causal = true})), "scaled_dot_product_attention(a, b, c, is_causal=True)"},
    {"[2,4,256,64] [2,4,256,64] [2,4,256,64]",
     OP(attention_with_lse(a, b, c).output), "scaled_dot_product_attention(a, b, c)"},
    {"fixed[4,1,16,64] fixed[2,4,4,512,64]", OP(cached_attention(a, 8, b, full({1}, 500))), "cached_attention(a, 8, b, 500)"},
    {"fixed[2,4,256,64] fixed[2,4,256,64]", OP(attention_weights(a, b)), "softmax(a @ b.mT / 8, -1)"},
    {one_way, OP(lstm(1, a, b, c)), "layer_pass('LSTM', 1, a, b, c)"},
    {two_ways, OP(lstm(2, a, b, c)), "layer_pass('LSTM', 2, a, b, c)"},
    {one_way, OP(lstm_beside_cells(1, a, b, c)), "cells_pass('LSTM', 1, a, b, c)"},
    {two_ways, OP(lstm_beside_cells(2, a, b, c)), "cells_pass('LSTM', 2, a, b, c)"},
    {one_way, OP(gru(1, a, b, c)), "layer_pass('GRU', 1, a, b, c)"},
    {two_ways, OP(gru(2, a, b, c)), "layer_pass('GRU', 2, a, b, c)"},
    {one_way, OP(gru_beside_cells(1, a, b, c)), "cells_pass('GRU', 1, a, b, c)"},
    {two_ways, OP(gru_beside_cells(2, a, b, c)), "cells_pass('GRU', 2, a, b, c)"},
    {"[1024,1024] below1024[1024] | [65536,10] below10[65536]", OP(cross_entropy(a, b))},
    {"[1024,128] [4096,128] below4096[1024]", OP(linear_cross_entropy(a, b, c)), "cross_entropy(linear(a, b), c)"},
    {"[1024,1024] unit[1024,1024] | [32,128] unit[32,128] | [65536,10] unit[65536,10]",
     OP(cross_entropy(a, b, {.label_smoothing = 0.1})), "cross_entropy(a, b, label_smoothing=0.1)"},
    {"[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128] | [65536,10] fixed[65536,10]", OP(cross_entropy(a, b))},
    {"[1024,128] [4096,128] fixed[1024,4096] | [32,64] [128,64] fixed[32,128]",
     OP(linear_cross_entropy(a, b, c)), "cross_entropy(linear(a, b), c)"},
    {"[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128]", OP(huber_loss(a, b))},
    {"[1024,1024] unit[1024,1024] | [32,128] unit[32,128]",
     OP(kl_div(a, b, {.reduction = Reduction::batchmean})), "kl_div(a, b, reduction='batchmean')"},
    {"[1024,1024] fixed[1024,1024] | [32,128] fixed[32,128]",
     OP(kl_div(a, b, {.log_target = true})), "kl_div(a, b, log_target=True)"},
    {targeted, OP(mse_loss(a, b))},
    {targeted, OP(l1_loss(a, b))},
    {"unit[1024,1024] mask[1024,1024]",
     OP(binary_cross_entropy(a, to(b, float32))), "binary_cross_entropy(a, b.float())"},
    {targeted, OP(binary_cross_entropy_with_logits(a, b))},
    {fixed_pair, OP(copy_(a, b)), "a.copy_(b)"},
    {fixed_pair, OP(add_(a, b, 2)), "a.add_(b, alpha=2)"},
    {fixed_pair, OP(sub_(a, b)), "a.sub_(b)"},
    {fixed, OP(mul_(a, -1.0)), "a.mul_(-1.0)"},
    {fixed, OP(div_(a, -1.0)), "a.div_(-1.0)"},
    {fixed_pair, OP(lerp_(a, b, 0.25)), "a.lerp_(b, 0.25)"},
    {fixed, OP(zero_(fill_(a, 1))), "a.fill_(1).zero_()"},
    {fixed, OP(zeros_like(ones_like(full_like(a, 3))))},
    {fixed,
     OP(cat({zeros(a.shape()), ones(a.shape()), full(a.shape(), 2.0), empty({0, 1024})})),
     "cat([zeros(a.shape), ones(a.shape), full(a.shape, 2.0), empty([0, 1024])])"},
    {fixed, OP(eye(1024))},
    {fixed, OP(arange(1048576))},
    {fixed, OP(linspace(0, 1, 1048576))},
    {fixed, OP(tensor(a.span<const float>(), a.shape())), "tensor(a.numpy())"},
    {fixed, OP(rand(a.shape())), "rand(a.shape)"},
    {fixed, OP(randn(a.shape())), "randn(a.shape)"},
    {"fixed[1024,1024] | fixed[32,128]", OP(rand_like(a))},
    {"fixed[1024,1024] | fixed[32,128]", OP(randn_like(a))},
    {fixed, OP(randint(0, 1000, a.shape())), "randint(0, 1000, a.shape)"},
    {fixed, OP(randperm(262144))},
    {"fixed[64,4096] below1000[64]", OP(sample_logits(a, b)), "multinomial(softmax(a, 1), 1)[:, 0]"},
    {"unit[64,4096]", OP(multinomial(a, 1))},
    {"unit[64,4096]", OP(multinomial(a, 256, true))},
    {one, OP(dropout(a, 0.25))},
};
// clang-format on

}  // namespace

std::span<const OpCase> op_cases() { return cases; }

}  // namespace flashgrad::bench
