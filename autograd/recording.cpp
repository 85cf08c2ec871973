#include "recording.h"

#include <map>

namespace flashgrad::detail {
namespace {

constexpr size_t slot_alignment = 16;

class Tracer final : public Capture {
 public:
  /// With null `device_slots`, the step runs eagerly and is only observed.
  Tracer(HostTrace& trace, const Buffer* device_slots) : trace_(trace), device_slots_(device_slots) {
    static std::atomic<uint64_t> tracers = 0;
    id = ++tracers;
    only_watches = device_slots == nullptr;
  }

  Tensor run(const StepFunction& step, const Tensors& arguments) {
    const ScopedValue<Capture*> active(active_capture(), this);
    // A graph must hold all of its step's kernels, so the fusion queue is flushed here, even inside an outer Fusion.
    Tensor result;
    try {
      result = step(arguments);
    } catch (...) {
      fusion::flush_quietly();
      throw;
    }
    fusion::flush();
    trace_.needed_host = host_calls > 0;
    return result.defined() ? alias(result) : result;
  }

  void keep(std::shared_ptr<void> memory) override { trace_.touched.insert(std::static_pointer_cast<Storage>(memory)); }
  void valid_while(std::function<bool()> holds) override { trace_.conditions.push_back(std::move(holds)); }
  void on_replay(std::function<void()> effect) override {
    if (!only_watches) trace_.effects.push_back(std::move(effect));
  }

  const void* live_slot(const void* first, size_t bytes, std::function<void(void*)> refill) override {
    std::vector<char>& live = trace_.live;
    const size_t at = live.size();
    live.resize(at + ceil_div(bytes, slot_alignment) * slot_alignment);
    std::memcpy(&live[at], first, bytes);
    if (only_watches) return nullptr;
    check(live.size() <= runtime(Device::cuda).bytes_of(device_slots_->data()),
          "CapturedStep: the step must do the same on each call, but has far more random draws than at first");
    on_replay([&live, at, refill = std::move(refill)] { refill(&live[at]); });
    return device_slots_->data<char>() + at;
  }

 private:
  HostTrace& trace_;
  const Buffer* device_slots_;
};

using Bytes = std::vector<char>;
using Snapshot = std::map<std::shared_ptr<Storage>, Bytes>;

Bytes download(const void* memory, size_t count) {
  Bytes bytes(count);
  if (count > 0) runtime(Device::cuda).download(bytes.data(), memory, count);
  return bytes;
}

Bytes bytes_of(const Tensor& x) {
  if (!x.defined()) return {};
  const Tensor values = copy_of(x, x.dtype(), Device::cuda);
  return download(view_of(values).data, view_of(values).bytes());
}

Snapshot snapshot(const HostTrace& trace) {
  Snapshot taken;
  for (const auto& storage : trace.touched) {
    void* memory = fusion::settle(*storage->memory);
    if (storage->device == Device::cuda) taken[storage] = download(memory, runtime(Device::cuda).bytes_of(memory));
  }
  return taken;
}

void restore(const Snapshot& taken) {
  for (const auto& [storage, bytes] : taken) {
    runtime(Device::cuda).upload(fusion::settle(*storage->memory), bytes.data(), bytes.size());
  }
}

}  // namespace

bool HostTrace::conditions_hold() const {
  return std::all_of(conditions.begin(), conditions.end(), [](const auto& holds) { return holds(); });
}

Tensor run_watched(const StepFunction& step, const Tensors& arguments, HostTrace& trace) {
  fusion::flush();
  return Tracer(trace, nullptr).run(step, arguments);
}

// The live slots are allocated first. In the graph's own pool, they might share memory with an earlier kernel's output.
Recording::Recording(const StepFunction& step, Tensors arguments, const HostTrace& warm_up)
    : arguments_(std::move(arguments)), live_(Device::cuda, 2 * warm_up.live.size() + 4096) {
  fusion::flush_every_thread();
  try {
    graph_ = cuda::record_graph([&] { result_ = Tracer(trace_, &live_).run(step, arguments_); });
  } catch (...) {
    // No kernel ran, so invalidate the cached 16-bit copies that the step marked as refreshed.
    for (const auto& storage : trace_.touched) ++storage->version;
    throw;
  }
  launch(trace_.live);
  versions_at_last_call_ = sum_of_versions();
}

void Recording::replay(const Tensors& arguments) {
  load(arguments);
  for (const auto& effect : trace_.effects) effect();
  launch(trace_.live);
}

// The eager run advances the host's state, and the replay uses the same live values. The eager run's results are kept.
Tensor Recording::run_and_compare(const StepFunction& step, const Tensors& arguments) {
  const bool changed_from_outside = sum_of_versions() != versions_at_last_call_;
  load(arguments);
  const Snapshot before = snapshot(trace_);
  HostTrace eager;
  Tensor result = run_watched(step, arguments, eager);
  const Bytes result_bytes = bytes_of(result);
  const Snapshot after = snapshot(trace_);

  const char* difference = eager.live.size() != trace_.live.size() ? "its random draws or optimizer steps" : nullptr;
  if (difference == nullptr) {
    restore(before);
    launch(eager.live);
    for (const auto& [storage, replayed] : snapshot(trace_)) {
      const bool used = eager.touched.contains(storage) || before.at(storage) != after.at(storage);
      if (used && replayed != after.at(storage)) difference = "a tensor that it changes";
    }
    if (bytes_of(result_) != result_bytes) difference = "its result";
    restore(after);
  }
  versions_at_last_call_ = sum_of_versions();

  // A normal replay first refreshes cached copies after an outside change, such as loaded weights. The comparison skips
  // that, so it tolerates one mismatch right after such a change.
  const bool excused = changed_from_outside && !differed_at_last_call_;
  differed_at_last_call_ = difference != nullptr;
  if (difference != nullptr && !excused) {
    fail(
        "CapturedStep: a replay differs from the step itself in {}. C++ values and tensor handles that the step reads "
        "are frozen when it is recorded; pass what changes as an argument, or change a tensor in place",
        difference);
  }
  return result;
}

void Recording::load(const Tensors& arguments) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].defined()) continue;
    copy_values(arguments_[i], arguments[i]);
    mark_changed(arguments_[i]);
  }
}

void Recording::launch(const std::vector<char>& live) {
  fusion::flush_every_thread();
  if (!live.empty()) runtime(Device::cuda).upload(live_.data(), live.data(), live.size());
  graph_->launch();
}

uint64_t Recording::sum_of_versions() const {
  uint64_t sum = 0;
  for (const auto& storage : trace_.touched) sum += storage->version;
  return sum;
}

}  // namespace flashgrad::detail
