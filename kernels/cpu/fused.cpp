// A user's elementwise expression, in runs short enough for every intermediate value to stay in cache.
#include "../expr/fused.h"

#include "../backend/backend.h"
#include "../check.h"
#include "evaluator.h"
#include "parallel.h"
#include "patches.h"

namespace flashgrad::detail::cpu {
namespace {

constexpr size_t cache_line = 64;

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

  void run(const Patch& run, const Patch& next) {
    evaluator_.set_tile(1, run.count());
    for (int slot = 0; slot < std::ssize(inputs_); ++slot) {
      const View& in = inputs_[slot];
      void* spare = scratch_.data<double>() + slot * patch_size;
      with_wide_type(is_floating(in.dtype) ? args_.program->real() : int64,
                     [&]<class T>(T) { evaluator_.set_input(slot, run.read(in, static_cast<T*>(spare))); });
    }
    for_each_output(
        [&]<class T>(T, const View& out, Value result) { evaluator_.set_target(result, run.target<T>(out, nullptr)); });
    compute(next);
    check_indices(run.count());
    for_each_output([&]<class T>(T, const View& out, Value result) { run.write(out, evaluator_.get<T>(result)); });
  }

 private:
  /// Memory would stand idle while a run is computed, so each step first asks for a share of the next run.
  void compute(const Patch& next) {
    std::array<std::span<const char>, FusedArgs::max_views> wanted;
    size_t streams = 0;
    for (const View& view : views_) {
      if (view.strides.back() != 1 || !next.is_run_in(view)) continue;
      const size_t size = element_size(view.dtype);
      wanted[streams++] = {view.as<char>() + next.offset_in(view) * size, next.count() * size};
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
      with_wide_type(args_.program->dtype(result), [&](auto type) { visit(type, outputs_[i], result); });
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
  Evaluator evaluator_{*args_.program, std::vector(inputs_.size(), Spread::full), patch_size};
  Buffer scratch_{Device::cpu, inputs_.size() * patch_size * sizeof(double)};
};

}  // namespace

void CpuBackend::fused(const FusedArgs& args) {
  std::vector<View> views = args.coalesced_views();
  if (views[0].numel() == 0) return;
  const Patches patches(views);
  parallel_for(patches.count(), patches.largest(), [&](int64_t begin, int64_t end) {
    Runner runner(args, views);
    for (int64_t i = begin; i < end; ++i) runner.run(patches[i], i + 1 < end ? patches[i + 1] : Patch{});
  });
}

void CpuBackend::source_kernel(const SourceKernelArgs& args) { fail("{}: a CudaKernel needs a GPU", args.name); }

}  // namespace flashgrad::detail::cpu
