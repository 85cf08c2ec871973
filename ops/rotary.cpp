#include <cmath>
#include <map>

#include "../kernels/runtime/capture.h"
#include "arithmetic.h"
#include "creation.h"
#include "joining.h"
#include "normalization.h"
#include "rotary_table.h"
#include "support.h"
#include "unary.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

std::vector<double> frequencies_of(const RotaryOptions& options, int64_t size) {
  std::vector<double> frequencies = options.frequencies;
  for (int64_t i = std::ssize(frequencies); i < size / 2; ++i) {
    frequencies.push_back(std::pow(options.base, -2 * static_cast<double>(i) / static_cast<double>(size)));
  }
  return frequencies;
}

/// RoPE's tables, computed once in float64 on the host and cached.
struct RopeTables {
  Tensor frequencies;
  Tensor cos_sin;  ///< cosines and sines [positions, 2, size / 2]
};

RopeTables rope_tables(const Tensor& x, int64_t positions, const RotaryOptions& options) {
  const int64_t size = x.size(3);
  const DType dtype = wide(x.dtype());
  static std::mutex mutex;
  using Key = std::tuple<int64_t, double, std::vector<double>, DType, Device>;
  static auto& tables = *new std::map<Key, RopeTables>;  // outlives the allocators
  const std::lock_guard lock(mutex);
  RopeTables& table = tables[{size, options.base, options.frequencies, dtype, x.device()}];
  if (table.cos_sin.defined() && table.cos_sin.size(0) >= positions) return table;

  check_not_capturing("rotary at a new length");
  const std::vector<double> frequencies = frequencies_of(options, size);
  const int64_t rows = table.cos_sin.defined() ? std::max(positions, 2 * table.cos_sin.size(0)) : positions;
  const Tensor exact = allocate({rows, 2, size / 2}, float64, Device::cpu);
  auto* values = view_of(exact).as<double>();
  for (int64_t i = 0; i < size / 2; ++i) {
    for (int64_t position = 0; position < rows; ++position) {
      values[position * size + i] = std::cos(static_cast<double>(position) * frequencies[i]);
      values[position * size + size / 2 + i] = std::sin(static_cast<double>(position) * frequencies[i]);
    }
  }
  table = {tensor(frequencies, {-1}, {float64, x.device()}), copy_of(exact, dtype, x.device())};
  table.frequencies.impl().storage->is_cache = table.cos_sin.impl().storage->is_cache = true;
  return table;
}

/// The cosines and sines for each time step or, if each row has its own positions, for each step of each row.
Tensor cos_sin_for(const Tensor& x, const RotaryOptions& options) {
  const NoGrad no_grad;
  if (!options.positions.defined()) {
    return narrow(rope_tables(x, options.offset + x.size(1), options).cos_sin, 0, options.offset, x.size(1));
  }
  const Tensor positions = to(reshape(options.positions, {options.positions.numel(), 1}), float64) + options.offset;
  const Tensor angles = positions * rope_tables(x, 1, options).frequencies;
  return to(stack({cos(angles), sin(angles)}, 1), wide(x.dtype()));
}

/// Rotates x or, given `dout`, returns x's gradient.
Tensor run_rotary(const Tensor& x, const Tensor& dout, const Tensor& cos_sin, const RotaryOptions& options) {
  Tensor out = allocate_like(x);
  if (out.numel() == 0) return out;
  const Tensor input = with_dense_rows(x);
  const Tensor grad = with_dense_rows(dout);
  backend(x.device())
      .rotary({view_of(out), view_of(input), view_of(grad), view_of(cos_sin), options.heads.value_or(x.size(2)),
               options.normalize, options.eps});
  return out;
}

}  // namespace

Tensor detail::rotary_table(const Tensor& x, int64_t positions, const RotaryOptions& options) {
  return rope_tables(x, positions, options).cos_sin;
}

void detail::check_rotary(const Tensor& x, const RotaryOptions& options) {
  check_floating("rotary", x);
  check(x.dim() == 4 && x.size(3) % 2 == 0, "rotary: needs [batch, time, heads, size] with an even size, not {}",
        x.shape());
  check(options.offset >= 0 && options.base > 0,
        "rotary: the offset cannot be negative and the base must be positive: {} and {}", options.offset, options.base);
  const int64_t heads = options.heads.value_or(0);
  check(heads >= 0 && heads <= x.size(2), "rotary: cannot rotate {} of the heads of {}", heads, x.shape());
  check(options.frequencies.empty() || std::ssize(options.frequencies) == x.size(3) / 2,
        "rotary: heads of size {} need {} frequencies, not {}", x.size(3), x.size(3) / 2, options.frequencies.size());
}

Tensor rotary(const Tensor& x, const RotaryOptions& options) {
  FG_OP;
  check_rotary(x, options);
  const Tensor& positions = options.positions;
  check_same_device("rotary", {x, positions});
  const bool by_row = positions.defined() && positions.shape() == x.shape().sub(0, 2);
  if (positions.defined() && !by_row) {
    check(positions.shape() == Shape{x.size(1)}, "rotary: the positions of {} must be [time] or [batch, time], not {}",
          x.shape(), positions.shape());
  }

  // If each row has its own positions, the kernel sees the batch as one long sequence.
  const Tensor input = by_row ? unsqueeze(flatten(x, 0, 1), 0) : x;
  const Tensor cos_sin = x.numel() > 0 ? cos_sin_for(x, options) : Tensor();
  // Without normalisation the gradient does not depend on x, and anything of its shape will do.
  const auto backward = [options, cos_sin](const Backward& pass) {
    return Tensors{run_rotary(options.normalize ? pass.saved(0) : pass.grad(), pass.grad(), cos_sin, options)};
  };
  const Tensor out = record(run_rotary(input, {}, cos_sin, options),
                            {"rotary", {input}, {options.normalize ? input : Tensor()}, backward});
  return by_row ? reshape(out, x.shape()) : out;
}

}  // namespace flashgrad
