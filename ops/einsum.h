#pragma once

#include <string_view>

#include "operand.h"

namespace flashgrad {

/// Sums of products in Einstein's notation, as in "bij,bjk->bik". Without "->", the output has the dimensions of "..."
/// and then the letters that appear once, in ASCII order. Sizes of 1 broadcast, and a letter that is repeated within an
/// operand takes its diagonal. The result may be a view of a lone operand. A sum over a letter that operands share
/// needs a floating dtype, as `matmul` does. Dtypes are promoted, and three or more operands are contracted in a greedy
/// order.
Tensor einsum(std::string_view equation, const Tensors& operands);
template <std::convertible_to<Tensor>... More>
Tensor einsum(std::string_view equation, const Tensor& first, const More&... more) {
  return einsum(equation, Tensors{first, more...});
}

}  // namespace flashgrad
