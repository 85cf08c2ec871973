#include "profiler.h"

#include <chrono>
#include <deque>
#include <map>

#include "capture.h"
#include "check.h"
#include "stopwatch.h"

namespace flashgrad {
namespace {
thread_local Profiler::Log* active_log = nullptr;
}

struct Profiler::Log {
  Log* outer = active_log;
  std::map<std::pair<std::string, Device>, ProfileEntry> totals;
  // A GPU's watches are read late, so that the host stays ahead of it.
  std::deque<std::pair<ProfileEntry*, std::unique_ptr<detail::Stopwatch>>> unread;

  void read_until(size_t left) {
    for (; unread.size() > left; unread.pop_front()) unread.front().first->seconds += unread.front().second->seconds();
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

// Broadcast elements count once.
double bytes_of(const View& view) {
  double bytes = view ? element_size(view.dtype) : 0;
  for (int i = 0; i < view.shape.size(); ++i) {
    if (view.strides[i] != 0 || view.shape[i] == 0) bytes *= static_cast<double>(view.shape[i]);
  }
  return bytes;
}

template <class... More>
double bytes_of(const View& first, const More&... more) {
  return (bytes_of(first) + ... + bytes_of(more));
}

// Of the forward pass's two products. What a variant's mask skips is not known here, and counts as done.
double attention_flops(const AttentionArgs& args) {
  const auto queries = static_cast<double>(args.q.shape[2]);
  const auto keys = static_cast<double>(args.k.shape[2]);
  const double rows = std::min(queries, keys);
  const double scores = args.causal ? rows * keys - rows * (rows - 1) / 2 : queries * keys;
  return 2 * scores * static_cast<double>(args.q.shape[0] * args.q.shape[1] * (args.q.shape[3] + args.v.shape[3]));
}

class TimedBackend final : public Backend {
 public:
  Device device = Device::cpu;
  Backend* inner = nullptr;

  void map(const MapArgs& a) override {
    time(formula_name(a.formula), a.out, bytes_of(a.out, a.inputs[0], a.inputs[1], a.inputs[2]), &Backend::map, a);
  }
  void reduce(const ReduceArgs& a) override { time("reduce", a.in, bytes_of(a.out, a.in), &Backend::reduce, a); }
  void scan(const ScanArgs& a) override { time("scan", a.in, bytes_of(a.out, a.in), &Backend::scan, a); }
  void sort(const SortArgs& a) override { time("sort", a.in, bytes_of(a.positions, a.in), &Backend::sort, a); }
  void generate(const GenerateArgs& a) override { time("generate", a.out, bytes_of(a.out), &Backend::generate, a); }

  void matmul(const MatmulArgs& a) override {
    const Shape& size = a.out.shape;
    const int64_t inner_size = a.a.shape[2];
    const std::string batch = size[0] == 1 ? "" : message("{} x ", size[0]);
    time_as(message("matmul {} {}[{} x {}] [{} x {}]", a.a.dtype, batch, size[1], inner_size, inner_size, size[2]),
            bytes_of(a.out, a.a, a.b, a.bias, a.activated, a.slope_at),
            2 * static_cast<double>(size.numel() * inner_size), [&] { inner->matmul(a); });
  }

  void gather(const IndexArgs& a) override { time_indexed("gather", &Backend::gather, a); }
  void scatter_add(const IndexArgs& a) override { time_indexed("scatter_add", &Backend::scatter_add, a); }
  void gather_rows(const RowsArgs& a) override { time_indexed("gather_rows", &Backend::gather_rows, a); }
  void scatter_add_rows(const RowsArgs& a) override { time_indexed("scatter_add_rows", &Backend::scatter_add_rows, a); }

  void dropout(const View& out, const View& in, const Dropout& dropout) override {
    time("dropout", in, bytes_of(out, in), &Backend::dropout, out, in, dropout);
  }
  void norm(const NormArgs& a) override { time("norm", a.x, bytes_of(a.out, a.x, a.branch, a.sum), &Backend::norm, a); }
  void norm_backward(const NormBackwardArgs& a) override {
    time("norm_backward", a.x, bytes_of(a.dx, a.dbranch, a.dout, a.dsum, a.x), &Backend::norm_backward, a);
  }
  void cross_entropy(const CrossEntropyArgs& a) override {
    time("cross_entropy", a.logits, bytes_of(a.gradient, a.logits), &Backend::cross_entropy, a);
  }
  void rescale(const View& values, const View& factor) override {
    time("rescale", values, bytes_of(factor), &Backend::rescale, values, factor);
  }
  void rotary(const RotaryArgs& a) override { time("rotary", a.x, bytes_of(a.out, a.x, a.dout), &Backend::rotary, a); }

  void sum_of_squares(const View& out, const std::vector<View>& tensors) override {
    double bytes = 0;
    for (const View& tensor : tensors) bytes += bytes_of(tensor);
    time_as("sum_of_squares", bytes, 0, [&] { inner->sum_of_squares(out, tensors); });
  }
  void adamw(const AdamWArgs& a) override {
    double bytes = 0;
    for (const AdamWSlot& s : a.slots) {
      bytes += 2 * bytes_of(s.value, s.mean, s.square) + bytes_of(s.grad, s.low_precision);
    }
    time_as("adamw", bytes, 0, [&] { inner->adamw(a); });
  }

  AttentionKernel attention_kernel(const AttentionArgs& a) override { return inner->attention_kernel(a); }
  void attention(const AttentionArgs& a) override {
    time_as(message("attention {} {}", a.q.dtype, a.q.shape), bytes_of(a.out, a.q, a.k, a.v), attention_flops(a),
            [&] { inner->attention(a); });
  }
  // Five products, to the forward's two.
  void attention_backward(const AttentionBackwardArgs& a) override {
    const AttentionArgs& f = a.forward;
    time_as(message("attention_backward {} {}", f.q.dtype, f.q.shape), 2 * bytes_of(f.out, f.q, f.k, f.v),
            2.5 * attention_flops(f), [&] { inner->attention_backward(a); });
  }
  void fused(const FusedArgs& a) override {
    time_as("fused", 0, 0, [&] { inner->fused(a); });
  }

 private:
  void time_as(const std::string& name, double bytes, double flops, const std::function<void()>& run) const {
    if (active_log == nullptr) return run();
    std::unique_ptr<Stopwatch> watch = device == Device::cpu ? host_stopwatch() : cuda::stopwatch(name.c_str());
    run();
    watch->stop();
    ProfileEntry& entry = active_log->totals.try_emplace({name, device}, ProfileEntry{name, device}).first->second;
    entry.calls += 1;
    entry.flops += flops;
    entry.bytes += bytes;
    active_log->unread.emplace_back(&entry, std::move(watch));
    active_log->read_until(4096);
  }

  template <class Method, class... Arguments>
  void time(const char* name, const View& typed, double bytes, Method method, const Arguments&... arguments) const {
    time_as(message("{} {}", name, typed.dtype), bytes, 0, [&] { (inner->*method)(arguments...); });
  }

  template <class Method, class Args>
  void time_indexed(const char* name, Method method, const Args& a) const {
    time(name, a.items, bytes_of(a.items, a.items, a.index), method, a);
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

Profiler::Profiler() : log_(std::make_unique<Log>()) { active_log = log_.get(); }

Profiler::~Profiler() {
  Log** link = &active_log;
  while (*link != nullptr && *link != log_.get()) link = &(*link)->outer;
  if (*link != nullptr) *link = log_->outer;
}

std::vector<ProfileEntry> Profiler::entries() const {
  log_->read_until(0);
  std::vector<ProfileEntry> entries;
  entries.reserve(log_->totals.size());
  for (const auto& [key, entry] : log_->totals) entries.push_back(entry);
  std::stable_sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.seconds > b.seconds; });
  return entries;
}

std::string Profiler::table(int64_t steps) const {
  detail::check(steps > 0, "Profiler::table: steps must be positive, but is {}", steps);
  std::vector<ProfileEntry> rows = entries();
  ProfileEntry total{"total"};
  size_t width = total.name.size();
  for (const ProfileEntry& row : rows) {
    total = {total.name,
             cpu,
             total.calls + row.calls,
             total.seconds + row.seconds,
             total.flops + row.flops,
             total.bytes + row.bytes};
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
