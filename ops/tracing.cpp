#include "tracing.h"

#include <cmath>
#include <numeric>

#include "../kernels/expr/fused.h"
#include "creation.h"
#include "lowering.h"
#include "support.h"
#include "views.h"

namespace flashgrad::detail {
namespace {

std::vector<Interval> input_bounds(const Shape& sizes) {
  std::vector<Interval> bounds;
  for (const int64_t size : sizes) bounds.push_back({0, static_cast<double>(size - 1)});
  bounds[query_input] = {static_cast<double>(sizes[key_input] - sizes[query_input]), bounds[key_input].high};
  bounds.push_back(interval::anything());
  return bounds;
}

/// Kernels clamp every index. An index that interval arithmetic cannot prove in range is checked here first, in a pass
/// over only the dimensions that it depends on. That keeps all checks out of the kernels' inner loops.
void check_indices(Program& program, Value masked_score, const Shape& sizes, Device device) {
  FusedArgs pass{.op = "attention", .program = &program};
  pass.checks = index_checks(program, masked_score, input_bounds(sizes), on_score);
  if (pass.checks.empty()) return;

  unsigned depends = 0;
  for (const IndexCheck& read : pass.checks) {
    depends |= program[read.index].depends;
    check((depends & on_score) == 0,
          "attention: an index that depends on the score must be clamped to its dimension, here {} of shape {}",
          read.dim, program.tensors[read.tensor].shape);
  }
  Shape shape = sizes;
  Tensors positions = position_tensors(sizes, device);
  for (int dim = 0; dim < shape.size(); ++dim) {
    if ((depends >> dim & 1U) == 0) shape[dim] = 1;
    positions[dim] = narrow(positions[dim], dim, 0, shape[dim]);
  }
  for (const Tensor& position : positions) pass.inputs.push_back(broadcast_view(position, shape));
  backend(device).fused(pass);
}

void differentiate_score(BoundVariant& variant, Value raw_score, const Tensors& captured) {
  Program& program = variant.program;
  variant.slope = differentiate(program, variant.score, raw_score);
  if (variant.slope == no_value) variant.slope = program.literal(0.0);
  for (const Read& read : program.reads()) {
    if (!needs_grad({captured[read.tensor]})) continue;
    const Value slope = differentiate(program, variant.score, read.value);
    if (slope != no_value) variant.read_gradients.push_back({slope, program.contiguous_offset(read), read.tensor});
  }
}

std::vector<bool> narrow_integers(const Program& program, const Shape& sizes) {
  std::vector<Value> all(program.size());
  std::iota(all.begin(), all.end(), 0);
  Bounds bounds(program, all, false);
  bounds.compute(input_bounds(sizes));
  for (const Value value : all) {
    if (program[value].formula != Formula::pow || !program[value].integer()) continue;
    const Interval power = bounds[program[value].operands[1]];
    check(power.low >= 0 || power.high > 0,
          "attention: integers cannot be raised to negative integers; make the base a float, as in pow(2.0, -p.head)");
  }
  std::vector<bool> narrow(all.size());
  // The margin is for the positions that pad a tile.
  for (const Value value : all) narrow[value] = program[value].integer() && bounds[value].within(-0x1p30, 0x1p30);
  return narrow;
}

/// A key that is equal for results that come from the same expression, the same numbers and the same unchanged tensors.
std::string identity_of(const Program& program, const std::vector<Value>& results, const Tensors& captured) {
  std::string identity = program.key(results);
  for (const Value value : program.needed_for(results)) {
    const Instruction& each = program[value];
    identity +=
        message(" {}", each.integer() ? each.number.as<int64_t>() : bit_cast<int64_t>(each.number.as<double>()));
    if (each.kind != Instruction::Kind::read) continue;
    const TensorImpl& read = captured[each.slot].impl();
    identity += message(" {} {} {}", read.storage->created_at, read.storage->version.load(), read.offset);
  }
  return identity;
}

/// Layers with the same mask over the same unchanged tensors share one tile map, cached in the first tensor's storage.
void share_mask_map(BoundVariant& variant, const Tensors& captured, std::string key) {
  const Program& program = variant.program;
  key += identity_of(program, {variant.mask}, captured);
  Storage* holder = nullptr;
  for (const Value value : program.needed_for({variant.mask})) {
    if (holder == nullptr && program[value].kind == Instruction::Kind::read)
      holder = captured[program[value].slot].impl().storage.get();
  }
  if (holder == nullptr) return;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (holder->mask_map == nullptr || holder->mask_map->key != key) {
    variant.mask_map->key = std::move(key);
    holder->mask_map = variant.mask_map;
  }
  variant.mask_map = holder->mask_map;
}

/// A variant as a program, which is still to be checked.
struct LoweredVariant {
  LoweredVariant(const TracedVariant& traced, const Shape& sizes, DType compute_dtype, Device device)
      : variant{Program(compute_dtype)} {
    Program& program = variant.program;
    Lowering lowering("attention", program, device);
    for (int input = 0; input <= score_input; ++input) {
      lowering.bind(traced.inputs[input], program.input(input, input != score_input));
    }
    if (traced.mask) {
      variant.mask = program.as_truth(lowering.lower(*traced.mask));
      check((program[variant.mask].depends & on_score) == 0, "attention: a mask cannot depend on the score");
    }
    if (traced.score) {
      variant.score = program.as_real(lowering.lower(*traced.score));
      differentiate_score(variant, lowering.lower(traced.inputs[score_input]), lowering.captured());
    }
    variant.narrow = narrow_integers(program, sizes);
    masked_score = lowering.lower(traced.masked_score());
    captured = lowering.captured();
  }

  std::string identity() const { return identity_of(variant.program, {variant.score, variant.mask}, captured); }

  BoundVariant variant;
  Value masked_score = no_value;
  Tensors captured;
};

}  // namespace

double score_scale(const char* op, const AttentionOptions& options, int64_t size) {
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(size)));
  check(std::isfinite(scale), "{}: the scale must be finite, not {}", op, scale);
  return scale;
}

TracedVariant::TracedVariant(const AttentionOptions& options, const Shape& sizes) : causal(options.causal) {
  const Variant variant = Variant{options.score, options.mask} & options.variant;
  for (int input = 0; input <= score_input; ++input) inputs.push_back(placeholder());
  const Position position = {inputs[batch_input],
                             inputs[head_input],
                             inputs[query_input],
                             inputs[key_input],
                             inputs[query_input] - (sizes[key_input] - sizes[query_input]),
                             {sizes, &read_number_of_keys}};
  if (variant.score) score = variant.score(inputs[score_input], position);
  if (variant.mask) mask = variant.mask(position);
}

Expr TracedVariant::masked_score() const {
  const Expr forbidden = -math::infinity<double>();
  Expr result = score.value_or(inputs[score_input]);
  if (mask) result = where(*mask, result, forbidden);
  return causal ? where(inputs[key_input] <= inputs[query_input], result, forbidden) : result;
}

Tensors position_tensors(const Shape& sizes, Device device) {
  Tensors positions;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    const int64_t first = dim == query_input ? sizes[key_input] - sizes[query_input] : 0;
    Shape shape = Shape::filled(sizes.size(), 1);
    shape[dim] = sizes[dim];
    positions.push_back(reshape(arange(first, first + sizes[dim], 1, {.device = device}), shape));
  }
  return positions;
}

VariantAndTensors bind_variant(const TracedVariant& traced, const Shape& sizes, DType compute_dtype, Device device) {
  auto [variant, masked_score, captured] = LoweredVariant(traced, sizes, compute_dtype, device);
  if (std::count(sizes.begin(), sizes.end(), 0) == 0) check_indices(variant.program, masked_score, sizes, device);
  if (traced.mask && device == Device::cuda) share_mask_map(variant, captured, message("{} {}", sizes, traced.causal));
  return {std::move(variant), std::move(captured)};
}

std::optional<VariantAndTensors> bind_variant_for_any_position(const AttentionOptions& options, const Shape& sizes,
                                                               DType compute_dtype, Device device) {
  const Shape every_position = {sizes[0], sizes[1], sizes[key_input], sizes[key_input]};
  try {
    const TracedVariant traced(options, sizes);
    if (traced.read_number_of_keys) return {};
    LoweredVariant lowered(traced, every_position, compute_dtype, device);
    // That number may also have come in by `row`, or through a copy of the sizes.
    const TracedVariant with_one_key(options, {sizes[0], sizes[1], 1, 1});
    if (lowered.identity() != LoweredVariant(with_one_key, every_position, compute_dtype, device).identity()) return {};
    if (!index_checks(lowered.variant.program, lowered.masked_score, input_bounds(every_position), on_score).empty())
      return {};
    return VariantAndTensors{std::move(lowered.variant), std::move(lowered.captured)};
  } catch (const Error&) {
    return {};  // The variant rejects these lengths, but may accept the true one.
  }
}

}  // namespace flashgrad::detail
