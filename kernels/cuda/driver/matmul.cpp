// Autotunes each shape and layout of matmul at its first use. cuBLASLt's first suggestion is often not its fastest, and
// a fused epilogue may lose to a kernel of our own. So up to eight algorithms are timed, with and without the bias and
// GELU fused, and the winner is cached on disk.
//
// Timing can choose differently from one cache to another, so deterministic mode always takes the first suggestion.
#include <chrono>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>

#include "../../check.h"
#include "../../runtime/kernel_cache.h"
#include "../../runtime/stopwatch.h"
#include "context.h"
#include "cublas_matmul.h"

namespace flashgrad::detail::cuda::driver {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int candidates_per_fusion = 8;
constexpr int timed_runs = 3;
constexpr double least_flops_to_time = 1e8;  // below this, the launch costs more than the matmul
constexpr double kinds_in_a_model = 15;
constexpr size_t most_plans = 4096;

struct Plan {
  CublasMatmul call;
  cublasLtMatmulAlgo_t algorithm;

  void run(const MatmulArgs& args) const { call.run(args, algorithm); }
};

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// The process's time for tuning: FLASHGRAD_TUNING_SECONDS at the start, and 2% of its running time after that. Each
/// kind of matmul gets a share, so that the first few cannot use it all. A later process tunes what this one left out.
class Budget {
 public:
  // The budget grows with the running time, for the shapes that a process meets later.
  double share() const { return std::min(initial_ / kinds_in_a_model, initial_ + seconds_since(start_) / 50 - spent_); }
  void spend(double seconds) { spent_ += seconds; }

 private:
  static double from_environment() {
    const char* text = std::getenv("FLASHGRAD_TUNING_SECONDS");
    if (text == nullptr) return 0.3;
    char* end = nullptr;
    const double seconds = std::strtod(text, &end);
    check(end != text && *end == '\0' && seconds >= 0, "FLASHGRAD_TUNING_SECONDS must be 0 or more, but is '{}'", text);
    return seconds;
  }

  double initial_ = from_environment();
  Clock::time_point start_ = Clock::now();
  double spent_ = 0;
};

// The first suggestion for each level of fusion comes before any second one.
std::vector<Plan> candidates(const MatmulArgs& args, int per_fusion) {
  std::multimap<size_t, Plan> by_rank;
  for (const Fusion fusion : fusions(args)) {
    const CublasMatmul call(args, fusion);
    size_t rank = 0;
    for (const auto& algorithm : call.algorithms(args, per_fusion)) by_rank.emplace(rank++, Plan{call, algorithm});
  }
  check(!by_rank.empty(), "matmul: cuBLASLt has no algorithm for {} {} x {}", args.a.dtype, args.a.shape, args.b.shape);
  std::vector<Plan> plans;
  plans.reserve(by_rank.size());
  for (const auto& [rank, plan] : by_rank) plans.push_back(plan);
  return plans;
}

// Infinite for a candidate that cuBLASLt offers and then refuses.
double time_of(const Plan& plan, const MatmulArgs& args) {
  try {
    plan.run(args);  // loads the kernel
  } catch (const Error&) {
    return std::numeric_limits<double>::infinity();
  }
  const std::unique_ptr<Stopwatch> watch = stopwatch("tuning a matmul");
  for (int i = 0; i < timed_runs; ++i) plan.run(args);
  watch->stop();
  return watch->seconds();
}

std::optional<size_t> fastest(const std::vector<Plan>& plans, MatmulArgs args, Budget& budget) {
  const bool adds = args.beta != 0 && !args.addend;
  // Timing would add to an accumulated output several times, so a temporary takes its place.
  const std::unique_ptr<void, void (*)(void*)> stand_in(adds ? allocate(args.out.bytes()) : nullptr, release);
  if (adds) args.out.data = stand_in.get();
  if (!args.out) return {};

  // The step needs this kernel or one like it anyway, so neither its loading nor earlier work counts as tuning.
  double best_time = time_of(plans.front(), args);
  size_t best = 0;
  const double share = budget.share();
  const Clock::time_point start = Clock::now();
  for (size_t i = 1; i < plans.size() && seconds_since(start) < share; ++i) {
    const double time = time_of(plans[i], args);
    // A smaller gain is noise.
    if (time < 0.98 * best_time) std::tie(best_time, best) = std::pair(time, i);
  }
  budget.spend(seconds_since(start));
  return best;
}

Plan choose(const MatmulArgs& args) {
  static Budget budget;
  const double flops = 2 * static_cast<double>(args.out.numel()) * static_cast<double>(args.a.shape[2]);
  const bool is_worth_it = !deterministic() && flops >= least_flops_to_time;
  const std::vector<Plan> plans = candidates(args, is_worth_it ? candidates_per_fusion : 1);
  if (!is_worth_it || plans.size() == 1) return plans.front();

  // Only an index into the candidates is stored, so no file can make cuBLASLt run what it has not just offered.
  std::string question = message("product on {} with {}:", properties().name, library_version());
  for (const int64_t part : matmul_key(args)) question += message(" {}", part);
  return plans[remembered_choice(kernel_cache_folder(), question, plans.size(), [&] {
    return !recording() && budget.share() > 0 ? fastest(plans, args, budget) : std::nullopt;
  })];
}

}  // namespace

void matmul(const MatmulArgs& args) {
  static std::mutex mutex;
  // Never destroyed, because cuBLASLt may have shut down first.
  static auto& plans = *new std::map<std::vector<int64_t>, Plan>;
  std::vector<int64_t> key = matmul_key(args);
  key.push_back(static_cast<int64_t>(deterministic()));

  stream();
  const std::lock_guard lock(mutex);
  auto found = plans.find(key);
  if (found == plans.end()) {
    if (plans.size() == most_plans) plans.clear();
    found = plans.emplace(std::move(key), choose(args)).first;
  }
  found->second.run(args);
}

}  // namespace flashgrad::detail::cuda::driver
