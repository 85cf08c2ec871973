#include "pace.h"

#include <flashgrad/flashgrad.h>

#include "../data/items.h"

namespace flashgrad::gpt::detail {
namespace {

constexpr double seconds_between_saves = 180;
constexpr int64_t steps_in_gpu_burst = 10;
constexpr int64_t profiled_steps = 5;

double seconds_since(Clock::time_point then) { return std::chrono::duration<double>(Clock::now() - then).count(); }

std::vector<double> summed_over_ranks(const std::vector<double>& values) {
  return distributed::world_size() > 1 ? distributed::all_reduce(tensor(values)).to_vector<double>() : values;
}

}  // namespace

Pace::Pace(CheckpointInfo& run, const RunOptions& options, RunObserver& observer, Device device,
           Clock::time_point began, int64_t val_sequences)
    : settings_(run.settings),
      progress_(run.progress),
      options_(options),
      observer_(observer),
      device_(device),
      began_(began),
      fit_(60 * settings_.minutes, static_cast<double>(val_sequences) / static_cast<double>(3 * settings_.batch)) {}

double Pace::elapsed_s() const { return elapsed_before_s_ + seconds_since(began_); }

// The first two steps run one at a time, since they are slower.
int64_t Pace::burst_length() const {
  const int64_t step = progress_.step;
  int64_t length = device_ == cpu || step < first_step_ + 2 ? 1 : steps_in_gpu_burst;
  if (options_.profile && step == first_step_ + 1) length = profiled_steps;
  length = std::min(length, settings_.steps - step);
  for (const int64_t every : {settings_.eval_every, settings_.save_every}) {
    if (every > 0) length = std::min(length, every - step % every);
  }
  return options_.stop_after > step ? std::min(length, options_.stop_after - step) : length;
}

int64_t Pace::begin_burst() {
  if (progress_.step > first_step_ && progress_.val_loss)
    fit_.took_evaluation(seconds_since(burst_edge_), latest_sample_s_);
  if (has_save_due_) saved_at_ = Clock::now();
  // Profile the burst after the first step, since that step compiles and autotunes.
  if (options_.profile && progress_.step == std::min(first_step_ + 1, settings_.steps - 1)) profiler_.emplace();
  burst_edge_ = Clock::now();
  return burst_length();
}

std::vector<Metric> Pace::end_burst(const std::vector<QueuedStep>& burst) {
  const auto count = std::ssize(burst);
  if (profiler_) observer_.profiled(profiler_->table(count));
  profiler_.reset();
  Tensors queued;
  for (const QueuedStep& step : burst) {
    queued.push_back(step.loss);
    for (const auto& [name, loss] : step.auxiliary_losses) queued.push_back(loss);
  }
  const std::vector<double> own_losses = stack(queued).to_vector<double>();
  const double burst_s = seconds_since(burst_edge_);
  burst_edge_ = Clock::now();
  const double end_s = elapsed_s();
  fit_.took_steps(count, burst_s);
  const std::vector<double> losses = summed_over_ranks(own_losses);
  agree_on_what_follows(progress_.step + count);

  const double step_s = burst_s / static_cast<double>(count);
  std::vector<Metric> metrics;
  auto next_loss = losses.begin();
  for (int64_t i = 0; i < count; ++i) {
    Metric& metric = metrics.emplace_back(
        Metric{.step = progress_.step + i + 1,
               .train_loss = *next_loss++,
               .lr = burst[i].lr,
               .step_ms = 1e3 * step_s,
               .tokens_per_s = static_cast<double>(settings_.batch * settings_.model.context) / step_s,
               .elapsed_s = end_s - static_cast<double>(count - 1 - i) * step_s});
    for (const auto& [name, loss] : burst[i].auxiliary_losses) metric.aux_losses[name] = *next_loss++;
  }
  return metrics;
}

void Pace::agree_on_what_follows(int64_t step) {
  const int64_t last_step =
      settings_.minutes == 0
          ? settings_.steps
          : fit_.last_step(step, elapsed_s(), settings_.eval_every).value_or(std::max(settings_.steps, step + 1));
  enum Vote : unsigned char { stop, save, end };
  const std::vector<double> votes =
      summed_over_ranks({is_interrupted() ? 1.0 : 0.0, seconds_since(saved_at_) >= seconds_between_saves ? 1.0 : 0.0,
                         distributed::rank() == 0 ? static_cast<double>(last_step) : 0.0});
  is_interrupted_ = votes[stop] > 0;
  should_stop_ = is_interrupted_ || step == options_.stop_after;
  has_save_due_ = settings_.save_every > 0 ? step % settings_.save_every == 0 : votes[save] > 0;
  settings_.steps = static_cast<int64_t>(votes[end]);
}

// The result is kept, since an observer may report a stop only once.
bool Pace::is_interrupted() { return is_interrupted_ = is_interrupted_ || observer_.stop_requested(); }

void Pace::time_sample(const std::function<void(const std::function<bool()>&)>& sample) {
  const Clock::time_point start = Clock::now();
  const double whole_s = sample_allowance_s(seconds_since(began_));
  const bool closes = progress_.step == settings_.steps && ItemRule(settings_.items).has_answers();
  const double allowed_s = closes ? std::max(whole_s, closing_answers_s) : whole_s - sampled_s_;
  sample([&] { return seconds_since(start) > allowed_s || is_interrupted(); });
  latest_sample_s_ = seconds_since(start);
  sampled_s_ += latest_sample_s_;
}

std::optional<double> Pace::seconds_left() const {
  if (settings_.minutes > 0) return std::max(60 * settings_.minutes - elapsed_s(), 0.0);
  const int64_t every = settings_.eval_every;
  const int64_t evaluations = (settings_.steps + every - 1) / every - progress_.step / every;
  return fit_.seconds_left(settings_.steps - progress_.step, evaluations, seconds_since(began_));
}

}  // namespace flashgrad::gpt::detail
