// Chooses how to run each kind of product, at its first use. cuBLASLt's favourite algorithm is often not its fastest,
// and a fused epilogue may lose to a kernel of our own, so the candidates are timed, and the winner is
// remembered on disk.
#include <chrono>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>

#include "../../check.h"
#include "../../runtime/kernel_cache.h"
#include "../../runtime/stopwatch.h"
#include "context.h"
#include "product.h"

namespace flashgrad::detail::cuda::driver {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int candidates_per_fusion = 8;
constexpr int timed_runs = 3;
constexpr double least_flops_to_time = 1e8;  // below this, the launch costs more than the product
constexpr double kinds_in_a_model = 15;
constexpr size_t most_plans = 4096;

struct Plan {
  Product product;
  cublasLtMatmulAlgo_t algorithm;

  void run(const MatmulArgs& args) const { product.run(args, algorithm); }
};

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// The process's time for tuning. Each kind of product gets a share, so that the first few cannot use it all.
class Budget {
 public:
  // A process that runs for long earns more, for the shapes that it meets later.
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

// Every fusion's favourite comes before any second choice.
std::vector<Plan> candidates(const MatmulArgs& args, int per_fusion) {
  std::multimap<size_t, Plan> by_rank;
  for (const Fusion fusion : fusions(args)) {
    const Product product(args, fusion);
    size_t rank = 0;
    for (const auto& algorithm : product.algorithms(args, per_fusion))
      by_rank.emplace(rank++, Plan{product, algorithm});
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
  const std::unique_ptr<Stopwatch> watch = stopwatch("tuning a product");
  for (int i = 0; i < timed_runs; ++i) plan.run(args);
  watch->stop();
  return watch->seconds();
}

std::optional<size_t> fastest(const std::vector<Plan>& plans, MatmulArgs args, Budget& budget) {
  const bool adds = args.beta != 0 && !args.addend;
  // An output that is added to must not be run on twice, so other memory stands in for it.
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

  // Only a place among the candidates is stored, so no file can make cuBLASLt run what it has not just offered.
  std::string question = message("product on {} with {}:", properties().name, library_version());
  for (const int64_t part : product_key(args)) question += message(" {}", part);
  return plans[remembered_choice(kernel_cache_folder(), question, plans.size(), [&] {
    return !recording() && budget.share() > 0 ? fastest(plans, args, budget) : std::nullopt;
  })];
}

}  // namespace

void matmul(const MatmulArgs& args) {
  static std::mutex mutex;
  // Never destroyed, because cuBLASLt may have shut down first.
  static auto& plans = *new std::map<std::vector<int64_t>, Plan>;
  std::vector<int64_t> key = product_key(args);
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
