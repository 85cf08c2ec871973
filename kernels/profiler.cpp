#include "profiler.h"

#include <chrono>
#include <deque>
#include <map>

#include "backend/costs.h"
#include "fusion/queue.h"
#include "runtime/capture.h"
#include "runtime/op_scope.h"
#include "runtime/stopwatch.h"

namespace flashgrad {
namespace {
thread_local Profiler::Log* active_log = nullptr;

void add(ProfileEntry& total, const ProfileEntry& entry) {
  total.calls += entry.calls;
  total.seconds += entry.seconds;
  total.flops += entry.flops;
  total.bytes += entry.bytes;
}
}  // namespace

struct Profiler::Log {
  Log* outer = active_log;
  std::map<std::tuple<std::string, Device, std::string>, ProfileEntry> totals;  ///< by kernel, device and op
  // A GPU's timers are read late, so that the host stays ahead of it.
  std::deque<std::pair<ProfileEntry*, std::unique_ptr<detail::Stopwatch>>> unread;

  void read_until(size_t left) {
    for (; unread.size() > left; unread.pop_front()) unread.front().first->seconds += unread.front().second->seconds();
  }

  std::vector<ProfileEntry> entries(bool by_op) {
    detail::fusion::flush();
    read_until(0);
    std::vector<ProfileEntry> all;
    for (const auto& [key, entry] : totals) {
      const std::string& op = std::get<2>(key);
      const std::string name = by_op && !op.empty() ? op + ": " + entry.name : entry.name;
      if (all.empty() || all.back().name != name || all.back().device != entry.device)
        all.push_back({name, entry.device});
      add(all.back(), entry);
    }
    std::stable_sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a.seconds > b.seconds; });
    return all;
  }
};

namespace detail {
namespace {

class HostStopwatch final : public Stopwatch {
 public:
  void stop() override { stop_ = Clock::now(); }
  double seconds() override { return std::chrono::duration<double>(stop_ - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  Clock::time_point stop_;
};

class TimedBackend final : public Backend {
 public:
  Device device = Device::cpu;
  Backend* inner = nullptr;

#define FG_ROW(kernel, Args)                                                 \
  void kernel(const Args& args) override {                                   \
    time(cost_of(#kernel, args), [&] { return inner->kernel(args), true; }); \
  }
  FG_KERNELS(FG_ROW)
#undef FG_ROW
#define FG_ROW(kernel, Args)                                                  \
  bool kernel(const Args& args) override {                                    \
    return time(cost_of(#kernel, args), [&] { return inner->kernel(args); }); \
  }
  FG_SHORTCUTS(FG_ROW)
#undef FG_ROW
  AttentionKernel attention_kernel(const AttentionArgs& args) override { return inner->attention_kernel(args); }
  int64_t linear_attention_kept_bytes(const LinearAttentionArgs& args) override {
    return inner->linear_attention_kept_bytes(args);
  }
  bool can_fuse() override { return inner->can_fuse(); }

 private:
  bool time(const Cost& cost, const std::function<bool()>& run) const {
    if (active_log == nullptr) return run();
    std::unique_ptr<Stopwatch> watch = device == Device::cpu ? host_stopwatch() : cuda::stopwatch(cost.name.c_str());
    const bool has_run = run();
    watch->stop();
    if (!has_run) return false;
    ProfileEntry& entry =
        active_log->totals.try_emplace({cost.name, device, OpScope::describe()}, ProfileEntry{cost.name, device})
            .first->second;
    entry.calls += 1;
    entry.flops += cost.flops;
    entry.bytes += cost.bytes;
    active_log->unread.emplace_back(&entry, std::move(watch));
    active_log->read_until(4096);
    return true;
  }
};

std::string rate(double amount, double seconds) {
  return amount > 0 && seconds > 0 ? message("{:.1f}", amount / seconds / 1e9) : "-";
}

}  // namespace

std::unique_ptr<Stopwatch> host_stopwatch() { return std::make_unique<HostStopwatch>(); }

bool profiling() { return active_log != nullptr; }

Backend& profiled(Device device, Backend& backend) {
  if (active_log == nullptr || active_capture() != nullptr) return backend;
  thread_local TimedBackend wrappers[2];
  TimedBackend& wrapper = wrappers[static_cast<int>(device)];
  wrapper.device = device;
  wrapper.inner = &backend;
  return wrapper;
}

}  // namespace detail

Profiler::Profiler() : log_(std::make_unique<Log>()) {
  detail::fusion::flush();
  active_log = log_.get();
}

Profiler::~Profiler() {
  Log** link = &active_log;
  while (*link != nullptr && *link != log_.get()) link = &(*link)->outer;
  if (*link != nullptr) *link = log_->outer;
}

std::vector<ProfileEntry> Profiler::entries() const { return log_->entries(false); }
std::vector<ProfileEntry> Profiler::entries_by_op() const { return log_->entries(true); }

std::string Profiler::table(int64_t steps) const {
  detail::check(steps > 0, "Profiler::table: steps must be positive, but is {}", steps);
  std::vector<ProfileEntry> rows = entries_by_op();
  ProfileEntry total{"total"};
  size_t width = total.name.size();
  for (const ProfileEntry& row : rows) {
    add(total, row);
    width = std::max(width, row.name.size());
  }

  std::string text = detail::message("{:<{}}  device   calls        ms  share    GFLOP/s     GB/s\n", "op", width);
  const auto add_row = [&](const ProfileEntry& row, const char* device) {
    const auto count = static_cast<double>(steps);
    text += detail::message("{:<{}}  {:<6} {:>7g} {:>9.3f} {:>5.1f}% {:>10} {:>8}\n", row.name, width, device,
                            static_cast<double>(row.calls) / count, row.seconds * 1e3 / count,
                            total.seconds > 0 ? 100 * row.seconds / total.seconds : 0.0,
                            detail::rate(row.flops, row.seconds), detail::rate(row.bytes, row.seconds));
  };
  for (const ProfileEntry& row : rows) add_row(row, name(row.device));
  add_row(total, "");
  return text;
}

}  // namespace flashgrad
