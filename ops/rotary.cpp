#include <cmath>
#include <map>

#include "../kernels/runtime/capture.h"
#include "normalization.h"
#include "support.h"
#include "views.h"

namespace flashgrad {

using namespace detail;

namespace {

/// Cosines and sines [positions, 2, size / 2], worked out in float64 on the host, and kept so that no step repeats
/// that.
Tensor turn_table(const Tensor& x, int64_t positions, double base) {
  const int64_t size = x.size(3);
  const DType dtype = wide(x.dtype());
  static std::mutex mutex;
  static auto& tables = *new std::map<std::tuple<int64_t, double, DType, Device>, Tensor>;  // outlives the allocators
  const std::lock_guard lock(mutex);
  Tensor& table = tables[{size, base, dtype, x.device()}];
  if (table.defined() && table.size(0) >= positions) return table;

  check_not_capturing("rotary at a new length");
  const int64_t rows = table.defined() ? std::max(positions, 2 * table.size(0)) : positions;
  const Tensor exact = allocate({rows, 2, size / 2}, float64, Device::cpu);
  auto* values = view_of(exact).as<double>();
  for (int64_t i = 0; i < size / 2; ++i) {
    const double frequency = std::pow(base, -2 * static_cast<double>(i) / static_cast<double>(size));
    for (int64_t position = 0; position < rows; ++position) {
      values[position * size + i] = std::cos(static_cast<double>(position) * frequency);
      values[position * size + size / 2 + i] = std::sin(static_cast<double>(position) * frequency);
    }
  }
  table = copy_of(exact, dtype, x.device());
  table.impl().storage->is_cache = true;
  return table;
}

/// Turns x, or with `dout`, returns x's gradient.
Tensor run_rotary(const Tensor& x, const Tensor& dout, const RotaryOptions& options) {
  Tensor out = allocate_like(x);
  if (out.numel() == 0) return out;
  const Tensor turns = narrow(turn_table(x, options.offset + x.size(1), options.base), 0, options.offset, x.size(1));
  const Tensor input = with_dense_rows(x);
  const Tensor grad = with_dense_rows(dout);
  backend(x.device())
      .rotary({view_of(out), view_of(input), view_of(grad), view_of(turns), options.heads.value_or(x.size(2)),
               options.normalize, options.eps});
  return out;
}

}  // namespace

Tensor rotary(const Tensor& x, const RotaryOptions& options) {
  FG_OP;
  check_floating("rotary", x);
  check(x.dim() == 4 && x.size(3) % 2 == 0, "rotary: needs [batch, time, heads, size] with an even size, not {}",
        x.shape());
  check(options.offset >= 0 && options.base > 0,
        "rotary: the offset cannot be negative and the base must be positive: {} and {}", options.offset, options.base);
  const int64_t heads = options.heads.value_or(0);
  check(heads >= 0 && heads <= x.size(2), "rotary: cannot turn {} of the heads of {}", heads, x.shape());
  // Without normalisation the gradient does not depend on x, and anything of its shape will do.
  const auto backward = [options](const Backward& pass) {
    return Tensors{run_rotary(options.normalize ? pass.saved(0) : pass.grad(), pass.grad(), options)};
  };
  return record(run_rotary(x, {}, options), {"rotary", {x}, {options.normalize ? x : Tensor()}, backward});
}

}  // namespace flashgrad
