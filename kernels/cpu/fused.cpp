// Runs a fused kernel's steps over each patch of its views.
#include "../backend/backend.h"
#include "../check.h"
#include "fused_steps.h"
#include "instruction.h"
#include "parallel.h"
#include "patches.h"

namespace flashgrad::detail::cpu {
namespace {

using Action = FusedStep::Action;

int64_t pitch_of(const View& view) { return view.strides[view.shape.size() - 2]; }

bool is_long_loop(const FusedStep& step) { return step.loop != nullptr && !step.per_row && !step.is_constant; }

/// Part number `part` of `parts`.
void prefetch(std::span<const char> bytes, size_t part, size_t parts) {
  constexpr size_t cache_line = 64;
  const size_t share = ceil_div<uint32_t>(bytes.size() / cache_line, parts) * cache_line;
  const size_t end = std::min((part + 1) * share, bytes.size());
  for (size_t at = part * share; at < end; at += cache_line) __builtin_prefetch(&bytes[at], 0, 2);
}

/// One thread's.
class Runner {
 public:
  Runner(const FusedArgs& args, const FusedSteps& plan, const std::vector<View>& views, int64_t longest)
      : args_(args),
        steps_(plan.steps),
        views_(views),
        buffer_bytes_(ceil_div<int64_t>(longest * plan.widest_element, 64) * 64),
        buffers_(Device::cpu, plan.buffers * buffer_bytes_),
        values_(steps_.size()) {
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (steps_[i].is_constant) run_step(i, {.rows = 1, .columns = longest});
    }
  }

  /// Memory would stand idle while a patch is computed, so each formula first asks for a share of the next patch.
  void run(const Patch& patch, const Patch& next) {
    std::array<std::span<const char>, FusedArgs::max_views> wanted;
    size_t streams = 0;
    for (const View& view : views_) {
      if (next.count() == 0 || view.strides.back() != 1 || view.dtype == boolean || !next.is_run_in(view)) continue;
      wanted[streams++] = {static_cast<char*>(in_place(view, next).data),
                           size_t(next.count() * element_size(view.dtype))};
    }
    size_t done = 0;
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (is_long_loop(steps_[i])) {
        for (const auto bytes : std::span(wanted.data(), streams)) prefetch(bytes, done, long_loops_);
        ++done;
      }
      if (!steps_[i].is_constant) run_step(i, patch);
    }
  }

 private:
  /// Where an output or an input lies, if steps can use it there.
  Lines in_place(const View& view, const Patch& patch) const {
    return {view.as<char>() + patch.offset_in(view) * element_size(view.dtype), pitch_of(view)};
  }

  void run_step(size_t index, const Patch& patch) {
    const FusedStep& step = steps_[index];
    const int64_t rows = step.per_row ? 1 : patch.rows, columns = step.per_row ? patch.rows : patch.columns;
    Lines& out = values_[index];
    out = step.lies_in_view ? in_place(views_[step.view], patch)
                            : Lines{buffers_.data<char>() + step.buffer * buffer_bytes_, columns};
    if (step.lies_in_view && step.action == Action::load) return;

    std::array<Lines, 4> operands = {out, out, out, out};
    bool is_dense = out.pitch == columns;
    for (int i = 0; i < 3 && step.operands[i] >= 0; ++i) {
      const FusedStep& source = steps_[step.operands[i]];
      const int64_t dense_pitch = step.action == Action::reduce ? patch.columns : columns;
      Lines& operand = operands[i + 1] = values_[step.operands[i]];
      if (source.is_constant || source.per_row) operand.pitch = dense_pitch;
      is_dense = is_dense && operand.pitch == dense_pitch;
    }
    if (step.loop != nullptr)
      return is_dense ? step.loop(1, rows * columns, operands) : step.loop(rows, columns, operands);
    with_wide_type(step.dtype, [&]<class T>(T) {
      if (is_dense) return run_dense<T>(step, patch, operands);
      for (int64_t row = 0; row < patch.rows; ++row)
        run_dense<T>(step, {patch.outer, patch.row + row, 1, patch.column, patch.columns}, row_of(step, operands, row));
    });
  }

  std::array<Lines, 4> row_of(const FusedStep& step, std::array<Lines, 4> operands, int64_t row) const {
    for (int i = 0; i < 4; ++i) {
      const FusedStep& owner = i == 0 || step.operands[i - 1] < 0 ? step : steps_[step.operands[i - 1]];
      operands[i].data = static_cast<char*>(operands[i].data) +
                         row * (owner.per_row ? 1 : operands[i].pitch) * element_size(owner.dtype);
    }
    return operands;
  }

  /// Any step but a formula, on values that lie in one run.
  template <class T>
  void run_dense(const FusedStep& step, const Patch& patch, const std::array<Lines, 4>& operands) const {
    T* out = static_cast<T*>(operands[0].data);
    const auto* first = static_cast<const T*>(operands[1].data);
    const int64_t count = step.per_row ? patch.rows : patch.count();
    switch (step.action) {
      case Action::load:
        return load(step, patch, out);
      case Action::mask:
        if constexpr (!same_type<T, int64_t>) draw_mask(views_[step.view], patch, out);
        return;
      case Action::compute:
        return run_instruction(*args_.program, (*args_.program)[step.value], count, out, {first});
      case Action::reduce:
        return reduce_rows(Combine((*args_.program)[step.value].slot), {out, step.dtype},
                           {operands[1].data, steps_[step.operands[0]].dtype, {patch.rows, patch.columns}});
      case Action::spread:
        return spread_rows(patch.rows, patch.columns, out, first);
      case Action::store:
        return store(step, patch, first);
      case Action::check:
        if constexpr (same_type<T, int64_t>) check_indices(args_.checks[step.view], {first, first + count});
    }
  }

  template <class T>
  void load(const FusedStep& step, const Patch& patch, T* out) const {
    const View& view = views_[step.view];
    const T* values =
        step.per_row ? read_row(view, patch.offset_in(view), pitch_of(view), patch.rows, out) : patch.read(view, out);
    if (values != out) std::copy_n(values, step.per_row ? patch.rows : patch.count(), out);
  }

  template <class T>
  void store(const FusedStep& step, const Patch& patch, const T* values) const {
    const View& view = views_[step.view];
    if (!step.per_row) return patch.write(view, values);
    if (patch.column == 0) write_row(view, patch.offset_in(view), pitch_of(view), patch.rows, values);
  }

  template <class T>
  static void draw_mask(const View& positions, const Patch& patch, T* out) {
    const Dropout& dropout = *positions.as<Dropout>();
    const int64_t first = patch.offset_in(positions), step = positions.strides.back();
    if (patch.is_run_in(positions)) return mask_row(dropout, first, step, patch.count(), out);
    for (int64_t row = 0; row < patch.rows; ++row) {
      mask_row(dropout, first + row * pitch_of(positions), step, patch.columns, out + row * patch.columns);
    }
  }

  void check_indices(const IndexCheck& read, std::span<const int64_t> indices) const {
    const Shape& shape = args_.program->tensors[read.tensor].shape;
    for (const int64_t index : indices) {
      check(index >= 0 && index < shape[read.dim],
            "{}: index {} is out of range for dimension {} of a captured tensor of shape {}", args_.op, index, read.dim,
            shape);
    }
  }

  const FusedArgs& args_;
  const std::vector<FusedStep>& steps_;
  const std::vector<View>& views_;
  const size_t long_loops_ = std::ranges::count_if(steps_, is_long_loop);
  int64_t buffer_bytes_;
  Buffer buffers_;
  std::vector<Lines> values_;  ///< of each step, in the present patch
};

}  // namespace

bool CpuBackend::can_fuse() { return true; }

void CpuBackend::fused(const FusedArgs& args) {
  std::vector<View> views = args.coalesced_views();
  if (views[0].numel() == 0) return;
  const bool whole_rows = args.by_rows && views[0].shape.back() <= longest_fused_row;
  const Patches patches(views, whole_rows ? Patches::Rows::whole : Patches::Rows::together);
  const FusedSteps plan(args, views);
  parallel_for(patches.count(), patches.largest(), [&](int64_t begin, int64_t end) {
    Runner runner(args, plan, views, patches.largest());
    for (int64_t i = begin; i < end; ++i) runner.run(patches[i], i + 1 < end ? patches[i + 1] : Patch{});
  });
}

void CpuBackend::source_kernel(const SourceKernelArgs& args) { fail("{}: a CudaKernel needs a GPU", args.name); }

}  // namespace flashgrad::detail::cpu
