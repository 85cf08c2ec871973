// A user's elementwise expression, in runs short enough for every intermediate value to stay in cache.
#include "../expr/fused.h"

#include "../backend.h"
#include "../check.h"
#include "evaluator.h"
#include "parallel.h"
#include "rows.h"

namespace flashgrad::detail::cpu {
namespace {

constexpr int64_t run_length = 1024;
constexpr size_t cache_line = 64;

/// Part of a row, where rows are counted through all dimensions but the last.
struct Run {
  int64_t row = 0;
  int64_t column = 0;
  int64_t count = 0;

  int64_t offset_in(const View& view) const {
    int64_t offset = column * view.strides.back();
    int64_t rest = row;
    for (int dim = view.shape.size() - 2; dim >= 0; --dim) {
      offset += rest % view.shape[dim] * view.strides[dim];
      rest /= view.shape[dim];
    }
    return offset;
  }
};

/// One thread's.
class Runner {
 public:
  Runner(const FusedArgs& args, const std::vector<View>& views)
      : args_(args),
        views_(views),
        outputs_(views.data(), args.outputs.size()),
        inputs_(views.data() + args.outputs.size(), args.inputs.size()),
        steps_(args.program->needed_for(args.results)) {
    std::erase_if(steps_, [&](Value value) {
      return evaluator_.spread(value) != Spread::full || (*args.program)[value].kind == Instruction::Kind::input;
    });
  }

  void run(const Run& run, const Run& next) {
    const int64_t count = run.count;
    evaluator_.set_tile(1, count);
    for (int slot = 0; slot < std::ssize(inputs_); ++slot) {
      const View& in = inputs_[slot];
      void* spare = scratch_.data<double>() + slot * run_length;
      with_wide_type(is_floating(in.dtype) ? args_.program->real() : int64, [&]<class T>(T) {
        evaluator_.set_input(slot, read_row(in, run.offset_in(in), in.strides.back(), count, static_cast<T*>(spare)));
      });
    }
    for_each_output([&]<class T>(T, const View& out, Value result) {
      evaluator_.set_target(result, row_target<T>(out, run.offset_in(out), out.strides.back(), nullptr));
    });
    compute(next);
    check_indices(count);
    for_each_output([&]<class T>(T, const View& out, Value result) {
      write_row(out, run.offset_in(out), out.strides.back(), count, evaluator_.get<T>(result));
    });
  }

 private:
  /// Memory would stand idle while a run is computed, so each step first asks for a share of the next run.
  void compute(const Run& next) {
    std::array<std::span<const char>, FusedArgs::max_views> wanted;
    size_t streams = 0;
    for (const View& view : views_) {
      if (view.strides.back() != 1) continue;
      const size_t size = element_size(view.dtype);
      wanted[streams++] = {view.as<char>() + next.offset_in(view) * size, next.count * size};
    }
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (const auto bytes : std::span(wanted.data(), streams)) {
        const size_t share = ceil_div(bytes.size() / cache_line, steps_.size()) * cache_line;
        const size_t end = std::min((step + 1) * share, bytes.size());
        for (size_t at = step * share; at < end; at += cache_line) __builtin_prefetch(&bytes[at], 0, 2);
      }
      evaluator_.get<void>(steps_[step]);
    }
  }

  template <class Visit>
  void for_each_output(Visit visit) const {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Value result = args_.results[i];
      with_wide_type((*args_.program)[result].integer ? int64 : args_.program->real(),
                     [&](auto type) { visit(type, outputs_[i], result); });
    }
  }

  void check_indices(int64_t count) {
    for (const IndexCheck& read : args_.checks) {
      const Shape& shape = args_.program->tensors[read.tensor].shape;
      const auto* index = evaluator_.get<int64_t>(read.index);
      for (int64_t i = 0; i < count; ++i) {
        check(index[i] >= 0 && index[i] < shape[read.dim],
              "{}: index {} is out of range for dimension {} of a captured tensor of shape {}", args_.op, index[i],
              read.dim, shape);
      }
    }
  }

  const FusedArgs& args_;
  std::span<const View> views_, outputs_, inputs_;
  std::vector<Value> steps_;
  Evaluator evaluator_{*args_.program, std::vector(inputs_.size(), Spread::full), run_length};
  Buffer scratch_{Device::cpu, inputs_.size() * run_length * sizeof(double)};
};

}  // namespace

void CpuBackend::fused(const FusedArgs& args) {
  const std::vector<View> views = args.coalesced_views();
  const int64_t columns = views[0].shape.back();
  const int64_t runs_per_row = ceil_div(columns, run_length);
  const int64_t runs = views[0].numel() / columns * runs_per_row;

  const auto run_at = [&](int64_t index) {
    const int64_t column = index % runs_per_row * run_length;
    return index == runs ? Run{} : Run{index / runs_per_row, column, std::min(run_length, columns - column)};
  };

  parallel_for(runs, std::min(columns, run_length), [&](int64_t begin, int64_t end) {
    Runner runner(args, views);
    for (int64_t index = begin; index < end; ++index) runner.run(run_at(index), run_at(index + 1));
  });
}

}  // namespace flashgrad::detail::cpu
