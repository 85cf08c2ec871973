#include "fuse.h"

#include "../kernels/expr/fused.h"
#include "arithmetic.h"
#include "creation.h"
#include "indexing.h"
#include "lowering.h"
#include "reduction.h"
#include "support.h"
#include "views.h"

namespace flashgrad::detail {
namespace {

constexpr int max_inputs = 8;

/// Collects the outputs of one kernel over `inputs`, all broadcast to `shape`.
class FusedCall {
 public:
  FusedCall(const char* op, const Program& program, const Tensors& inputs, const Shape& shape)
      : args_{op, &program}, shape_(shape), device_(inputs[0].device()) {
    for (const Tensor& input : inputs) args_.inputs.push_back(broadcast_view(input, shape));
  }

  Tensor output(Value value, DType dtype) {
    if (args_.inputs.size() + args_.outputs.size() == FusedArgs::max_views) run();
    Tensor out = allocate(shape_, dtype, device_);
    args_.outputs.push_back(view_of(out));
    args_.results.push_back(value);
    return out;
  }

  void run(std::vector<IndexCheck> checks = {}) {
    args_.checks = std::move(checks);
    if (shape_.numel() > 0 && !args_.outputs.empty()) backend(device_).fused(args_);
    args_.outputs.clear();
    args_.results.clear();
  }

 private:
  FusedArgs args_;
  Shape shape_;
  Device device_;
};

/// The node's inputs, and its saved tensors, are the op's `count` inputs and then the captured tensors.
Tensors fused_backward(const char* op, Program program, Value result, int count, const Backward& pass) {
  Tensors inputs;
  for (int i = 0; i < count; ++i) inputs.push_back(pass.saved(i));
  for (int i = 0; i < std::ssize(program.tensors); ++i) program.tensors[i] = view_of(pass.saved(count + i));
  inputs.push_back(pass.grad());
  const Shape& shape = pass.grad().shape();
  FusedCall call(op, program, inputs, shape);

  const Value incoming = program.input(count, false);
  const auto gradient_by = [&](Value variable, DType dtype) {
    const Value gradient = differentiate(program, result, variable, incoming);
    return call.output(gradient == no_value ? program.literal(0.0) : gradient, dtype);
  };

  Tensors gradients(count + program.tensors.size());
  for (int i = 0; i < count; ++i) {
    if (!pass.needs(i)) continue;
    gradients[i] =
        gradient_by(program.input(i, false), inputs[i].shape() == shape ? inputs[i].dtype() : program.real());
  }
  struct Scattered {
    int input;
    Tensor terms, offsets;
  };
  std::vector<Scattered> reads;
  for (const Read& read : program.reads()) {
    if (!pass.needs(count + read.tensor)) continue;
    reads.push_back({count + read.tensor, gradient_by(read.value, program.real()),
                     call.output(program.contiguous_offset(read), int64)});
  }
  call.run();

  for (int i = 0; i < count; ++i) {
    if (gradients[i].defined()) gradients[i] = to(sum_to(gradients[i], inputs[i].shape()), inputs[i].dtype());
  }
  for (const auto& [input, terms, offsets] : reads) {
    const Tensor& table = pass.saved(input);
    // `sum` is more accurate than scattering millions of additions into one element.
    const Tensor flat = table.numel() == 1 ? sum(terms)
                                           : scatter_add(zeros({table.numel()}, like(terms)), 0, reshape(offsets, {-1}),
                                                         reshape(terms, {-1}));
    const Tensor gradient = to(reshape(flat, table.shape()), table.dtype());
    gradients[input] = gradients[input].defined() ? gradients[input] + gradient : gradient;
  }
  return gradients;
}

}  // namespace

Tensor run_fused(const char* op, const Expr& result, const std::vector<Expr>& placeholders, const Tensors& inputs) {
  const int count = static_cast<int>(inputs.size());
  const OpScope scope(op);
  check(count <= max_inputs, "{}: takes at most {} tensors, not {}", op, max_inputs, count);
  Shape shape;
  DType dtype = boolean;
  for (const Tensor& input : inputs) {
    check(input.defined(), "{}: an input is undefined", op);
    check_same_device(op, {inputs[0], input});
    shape = broadcast_shapes(op, shape, input.shape());
    dtype = promote(dtype, input.dtype());
  }
  if (!is_floating(dtype)) dtype = float32;

  Program program(wide(dtype));
  Lowering lowering(op, program, inputs[0].device());
  for (int i = 0; i < count; ++i) lowering.bind(placeholders[i], program.input(i, !is_floating(inputs[i].dtype())));
  const Value value = lowering.lower(result);
  if (program[value].integer()) dtype = program.as_truth(value) == value ? boolean : int64;

  FusedCall call(op, program, inputs, shape);
  Tensor out = call.output(value, dtype);
  call.run(index_checks(program, value, std::vector(count, interval::anything())));

  Tensors sources = inputs;
  sources.insert(sources.end(), lowering.captured().begin(), lowering.captured().end());
  if (!is_floating(dtype)) return out;
  return record(out, {.name = op, .inputs = sources, .saved = sources, .backward = [=](const Backward& pass) {
                        return fused_backward(op, program, value, count, pass);
                      }});
}

}  // namespace flashgrad::detail
