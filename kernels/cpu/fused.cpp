// Runs a fused kernel's steps over each patch of its views. The CPU interprets them, so that it needs no compiler.
#include "../backend/backend.h"
#include "../check.h"
#include "fused_steps.h"
#include "instruction.h"
#include "parallel.h"
#include "patches.h"

namespace flashgrad::detail::cpu {
namespace {

/// Whether the tensor is too large to be in a cache. Its patches are then prefetched, and are small, so that the
/// requests for all views go out evenly.
bool is_far(const View& view) { return view.bytes() > 1 << 20 && view.strides.back() == 1 && view.dtype != boolean; }
constexpr int64_t far_patch_size = 512;
constexpr size_t cache_line = 64;

using Action = FusedStep::Action;

int64_t pitch_of(const View& view) { return view.strides[view.shape.size() - 2]; }

/// Each thread has its own. The steps' arguments are prepared once for each shape of patch, because copying a freshly
/// written struct between two loops would stall on all the stores before it.
class Runner {
 public:
  Runner(const FusedArgs& args, const FusedSteps& plan, const std::vector<View>& views, int64_t longest)
      : args_(args),
        steps_(plan.steps),
        views_(views),
        buffer_bytes_(ceil_div<int64_t>(longest * plan.widest_element, 64) * 64),
        buffers_(Device::cpu, plan.buffers * buffer_bytes_),
        calls_(steps_.size()) {
    in_views_.reserve(4 * steps_.size());
    varying_.reserve(steps_.size());
    const Patch all = {.rows = 1, .columns = longest};
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!steps_[i].is_constant) continue;
      prepare(i, all);
      call(i, all);
    }
  }

  void run(const Patch& patch, const Patch& next) {
    if (patch.rows != rows_ || patch.columns != columns_) prepare_all(patch);
    for (size_t v = 0; v < views_.size(); ++v) {
      starts_[v] = next_starts_[v] != nullptr ? next_starts_[v] : start_of(views_[v], patch);
      if (next.count() > 0) next_starts_[v] = start_of(views_[v], next);
    }
    for (const auto& [data, view] : in_views_) *data = starts_[view];

    // Memory would be idle while a patch is computed, so each step first prefetches a share of the next patch.
    const bool looks_ahead = next.count() == patch.count();
    for (size_t done = 0; done < varying_.size(); ++done) {
      for (size_t s = 0; looks_ahead && s < streams_.size(); ++s) {
        const auto& [view, bytes, share] = streams_[s];
        const size_t end = std::min((done + 1) * share, bytes);
        for (size_t at = done * share; at < end; at += cache_line) __builtin_prefetch(next_starts_[view] + at, 0, 2);
      }
      call(varying_[done], patch);
    }
  }

 private:
  struct Call {
    std::array<Lines, 4> operands;  ///< the step's own values, and then its operands'
    int64_t rows = 0, columns = 0;
    bool is_dense = true;
  };

  /// A view to prefetch, with a patch's bytes in it and each step's share of those.
  struct Stream {
    size_t view, bytes, share;
  };

  static char* start_of(const View& view, const Patch& patch) {
    return view.as<char>() + patch.offset_in(view) * element_size(view.dtype);
  }

  void prepare_all(const Patch& patch) {
    rows_ = patch.rows;
    columns_ = patch.columns;
    in_views_.clear();
    varying_.clear();
    streams_.clear();
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (steps_[i].is_constant) continue;
      prepare(i, patch);
      if (steps_[i].action != Action::load || !steps_[i].lies_in_view) varying_.push_back(i);
    }
    for (size_t v = 0; v < views_.size(); ++v) {
      if (!is_far(views_[v]) || !patch.is_run_in(views_[v]) || varying_.empty()) continue;
      const size_t bytes = patch.count() * element_size(views_[v].dtype);
      streams_.push_back({v, bytes, ceil_div(bytes, cache_line * varying_.size()) * cache_line});
    }
  }

  void prepare(size_t index, const Patch& patch) {
    const FusedStep& step = steps_[index];
    const bool is_along_rows = step.action == Action::reduce || step.action == Action::spread;
    Call& call = calls_[index];
    call.rows = step.per_row && !is_along_rows ? 1 : patch.rows;
    call.columns = step.per_row && !is_along_rows ? patch.rows : patch.columns;
    call.is_dense = true;
    for (int i = 0; i < 4; ++i) {
      const FusedStep& owner = owner_of(step, i);
      Lines& lines = call.operands[i];
      lines = {buffers_.data<char>() + std::max(owner.buffer, 0) * buffer_bytes_, call.columns};
      if (!owner.lies_in_view) continue;
      in_views_.emplace_back(&lines.data, owner.view);
      if (!owner.per_row) lines.pitch = pitch_of(views_[owner.view]);
      call.is_dense = call.is_dense && lines.pitch == call.columns;
    }
    if (call.is_dense && !is_along_rows) call.columns *= std::exchange(call.rows, 1);
  }

  /// The step that holds operand `i` of `step`. An unused operand points at the step's own values.
  const FusedStep& owner_of(const FusedStep& step, int i) const {
    return i == 0 || step.operands[i - 1] < 0 ? step : steps_[step.operands[i - 1]];
  }

  void call(size_t index, const Patch& patch) const {
    const FusedStep& step = steps_[index];
    const Call& call = calls_[index];
    if (step.loop != nullptr) return step.loop(call.rows, call.columns, call.operands);
    with_wide_type(step.dtype, [&]<class T>(T) {
      if (call.is_dense) return run_dense(step, patch, static_cast<T*>(call.operands[0].data), call.operands[1].data);
      for (int64_t row = 0; row < patch.rows; ++row) {
        const auto line = [&](int i) {
          return static_cast<char*>(call.operands[i].data) +
                 row * call.operands[i].pitch * element_size(owner_of(step, i).dtype);
        };
        run_dense(step, {patch.outer, patch.row + row, 1, patch.column, patch.columns}, reinterpret_cast<T*>(line(0)),
                  line(1));
      }
    });
  }

  /// Runs a step that has no specialised loop, on contiguous values.
  template <class T>
  void run_dense(const FusedStep& step, const Patch& patch, T* out, const void* operand) const {
    const auto* values = static_cast<const T*>(operand);
    const int64_t count = step.per_row ? patch.rows : patch.count();
    if (step.action == Action::load) {
      load(step, patch, out);
    } else if (step.action == Action::store) {
      store(step, patch, values);
    } else if (step.action == Action::compute) {
      run_instruction(*args_.program, (*args_.program)[step.value], count, out, {operand});
    } else if constexpr (same_type<T, int64_t>) {
      check_indices(args_.checks[step.view], {values, values + count});
    } else {
      draw_mask(views_[step.view], patch, out);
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
  int64_t buffer_bytes_;
  Buffer buffers_;

  int64_t rows_ = 0, columns_ = 0;  ///< the shape of patch that the calls are prepared for
  std::vector<Call> calls_;
  std::vector<size_t> varying_;                   ///< the steps that have work to do for each patch
  std::vector<std::pair<void**, int>> in_views_;  ///< the calls' operands that lie in a view
  std::vector<Stream> streams_;
  std::array<char*, FusedArgs::max_views> starts_{}, next_starts_{};
};

}  // namespace

bool CpuBackend::can_fuse() { return true; }

void CpuBackend::fused(const FusedArgs& args) {
  std::vector<View> views = args.coalesced_views();
  if (views[0].numel() == 0) return;
  const bool whole_rows = args.by_rows && views[0].shape.back() <= longest_fused_row;
  const Patches patches(views, whole_rows ? Patches::Rows::whole : Patches::Rows::together,
                        std::ranges::any_of(views, is_far) ? far_patch_size : patch_size);
  const FusedSteps plan(args, views);
  parallel_for(patches.count(), patches.largest(), [&](int64_t begin, int64_t end) {
    Runner runner(args, plan, views, patches.largest());
    for (int64_t i = begin; i < end; ++i) runner.run(patches[i], i + 1 < end ? patches[i + 1] : Patch{});
  });
}

void CpuBackend::source_kernel(const SourceKernelArgs& args) { fail("{}: a CudaKernel needs a GPU", args.name); }

}  // namespace flashgrad::detail::cpu
