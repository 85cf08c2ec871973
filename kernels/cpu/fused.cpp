// A user's elementwise expression, in runs short enough for every intermediate value to stay in the first-level cache.
#include "../expr/fused.h"

#include "../check.h"
#include "backend.h"
#include "evaluator.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

constexpr int64_t run_length = 512;

/// Where element `column` of a row lies, counting rows through all dimensions but the last.
int64_t offset_of(const View& view, int64_t row, int64_t column) {
  int64_t offset = column * view.strides.back();
  for (int dim = view.shape.size() - 2; dim >= 0; --dim) {
    offset += row % view.shape[dim] * view.strides[dim];
    row /= view.shape[dim];
  }
  return offset;
}

void check_indices(const FusedArgs& args, Evaluator& evaluator, int64_t count) {
  for (const IndexCheck& read : args.checks) {
    const Shape& shape = args.program->tensors[read.tensor].shape;
    const auto* index = evaluator.get<int64_t>(read.index);
    for (int64_t i = 0; i < count; ++i) {
      check(index[i] >= 0 && index[i] < shape[read.dim],
            "{}: index {} is out of range for dimension {} of a captured tensor of shape {}", args.op, index[i],
            read.dim, shape);
    }
  }
}

}  // namespace

void CpuBackend::fused(const FusedArgs& args) {
  const Program& program = *args.program;
  const std::vector<View> views = args.coalesced_views();
  const size_t outputs = args.outputs.size();
  const int64_t columns = views[0].shape.back();
  const int64_t runs_per_row = ceil_div(columns, run_length);

  parallel_for(
      views[0].numel() / columns * runs_per_row, std::min(columns, run_length), [&](int64_t begin, int64_t end) {
        Evaluator evaluator(program, std::vector(args.inputs.size(), Spread::full), run_length);
        const Buffer scratch(Device::cpu, args.inputs.size() * run_length * sizeof(double));

        for (int64_t run = begin; run < end; ++run) {
          const int64_t row = run / runs_per_row;
          const int64_t column = run % runs_per_row * run_length;
          const int64_t count = std::min(run_length, columns - column);
          evaluator.set_tile(1, count);
          for (int slot = 0; slot < std::ssize(args.inputs); ++slot) {
            const View& in = views[outputs + slot];
            void* spare = scratch.data<double>() + slot * run_length;
            with_wide_type(is_floating(in.dtype) ? program.real() : int64, [&]<class T>(T) {
              evaluator.set_input(
                  slot, read_row(in, offset_of(in, row, column), in.strides.back(), count, static_cast<T*>(spare)));
            });
          }
          check_indices(args, evaluator, count);
          for (size_t i = 0; i < outputs; ++i) {
            const View& out = views[i];
            with_wide_type(program[args.results[i]].integer ? int64 : program.real(), [&]<class T>(T) {
              write_row(out, offset_of(out, row, column), out.strides.back(), count, evaluator.get<T>(args.results[i]));
            });
          }
        }
      });
}

}  // namespace flashgrad::detail::cpu
