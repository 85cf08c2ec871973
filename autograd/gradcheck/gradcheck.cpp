// The Jacobian's rows are the output's elements or, in a quick check, a few random weighted sums of elements of similar
// magnitude.
#include "../gradcheck.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <random>

#include "../../kernels/check.h"
#include "patterns.h"
#include "subject.h"

namespace flashgrad {
namespace detail {
namespace {

constexpr int quick_rows = 3;
constexpr int quick_directions = 2;
/// After a quick check finds a mismatch, it compares this many single elements to identify the pattern.
constexpr int64_t quick_sample = 16;

/// How many more ranges a search may bisect. Undecided ranges have their own budget, so that they cannot crowd out one
/// that differs.
struct Budget {
  int differing = 64;
  int undecided = 32;
};

double largest(const Values& values) {
  double size = 0;
  for (const double value : values) size = std::isfinite(value) ? std::max(size, std::abs(value)) : size;
  return size;
}

/// Outputs are grouped into bands of similar magnitude, since otherwise the rounding error of a mask's -1e15 would hide
/// any error in the rest. A band spans a factor of 2^20, and the first also holds everything smaller.
int band_of(double output) { return std::isfinite(output) ? std::ilogb(std::max(std::abs(output), 1.0)) / 20 : 0; }

class Checker {
 public:
  Checker(Subject& subject, const GradcheckOptions& options) : subject_(subject), options_(options) {
    for (const double output : outputs_) {
      double& size = largest_in_band_[band_of(output)];
      if (std::isfinite(output)) size = std::max(size, std::abs(output));
    }
  }

  GradcheckResult run() {
    if (const auto fault = fault_of_forward()) return {false, "gradcheck: " + *fault};
    differentiate();
    for (const auto& [band, size] : largest_in_band_) {
      if (const auto fault = fault_of_linearity(band)) return {false, "gradcheck: " + *fault};
    }
    for (size_t v = 0; v < variables_.size(); ++v) compare(v);
    return result_;
  }

 private:
  std::optional<std::string> fault_of_forward() const {
    const Values again = subject_.evaluate();
    for (int64_t i = 0; i < std::ssize(outputs_); ++i) {
      if (std::isnan(outputs_[i])) return message("{} is NaN", subject_.describe_output(i));
      const double allowed = 1e-13 * largest_in_band_.at(band_of(outputs_[i]));  // a GPU may add in another order
      if (again[i] == outputs_[i] || std::abs(again[i] - outputs_[i]) <= allowed) continue;
      return message(
          "the function is not deterministic: {} was {:.9g}, then {:.9g}. If it has its own Generator, reset that in "
          "each call",
          subject_.describe_output(i), outputs_[i], again[i]);
    }
    return {};
  }

  /// Of either sign, and never near 0.
  double random_weight() {
    const double unit = static_cast<double>(random_() >> 11) * 0x1p-53;
    return unit < 0.5 ? -0.5 - 2 * unit : 2 * unit - 0.5;
  }

  /// The output gradient that selects this weighted sum of the Jacobian's rows. An infinite output, as from a mask,
  /// gets 0.
  Values incoming_for(const Values& mix) const {
    Values incoming = options_.quick ? Values(outputs_.size()) : mix;
    for (size_t i = 0; i < incoming.size(); ++i) {
      for (size_t row = 0; row < weightings_.size(); ++row) incoming[i] += mix[row] * weightings_[row][i];
      if (std::isinf(outputs_[i])) incoming[i] = 0;
    }
    return incoming;
  }

  void choose_rows() {
    if (!options_.quick) {
      for (const double output : outputs_) bands_.push_back(band_of(output));
      return;
    }
    for (const auto& [band, size] : largest_in_band_) bands_.insert(bands_.end(), quick_rows, band);
    for (const int band : bands_) {
      Values& weights = weightings_.emplace_back();
      for (const double output : outputs_) weights.push_back(band_of(output) == band ? random_weight() : 0);
    }
  }

  void differentiate() {
    choose_rows();
    const size_t rows = bands_.size();
    claimed_.resize(variables_.size());
    for (size_t row = 0; row < rows; ++row) {
      Values mix(rows);
      mix[row] = 1;
      const Values incoming = incoming_for(mix);
      std::vector<Values> gradients = subject_.gradients(incoming);
      double steepest = 0;
      for (size_t v = 0; v < variables_.size(); ++v) {
        steepest = std::max(steepest, largest(gradients[v]));
        claimed_[v].push_back(std::move(gradients[v]));
      }
      residues_.push_back(1e-7 * steepest + 1e-13 * std::max(1.0, largest_in_band_.at(bands_[row])));
      double size = 0;
      for (size_t i = 0; i < incoming.size(); ++i) size = incoming[i] != 0 ? std::hypot(size, outputs_[i]) : size;
      sizes_.push_back(size);
    }
  }

  /// The rows were computed with incoming gradients of 1, which would not expose a backward that ignores, clips or
  /// rectifies them.
  std::optional<std::string> fault_of_linearity(int band) {
    const auto first = std::ranges::find(bands_, band) - bands_.begin();
    for (const double size : {-1.0, 1.0, 0x1p60, -0x1p60, 0x1p-60}) {
      Values mix(sizes_.size());
      for (size_t row = 0; row < mix.size(); ++row) mix[row] = bands_[row] == band ? size * random_weight() : 0;
      mix[first] = std::copysign(mix[first], size);
      const std::vector<Values> gradients = subject_.gradients(incoming_for(mix));
      // Each row brings its own rounding into the expected sum.
      double residue = std::abs(size) * options_.atol;
      for (size_t row = 0; row < mix.size(); ++row) residue += std::abs(mix[row]) * residues_[row];
      for (size_t v = 0; v < variables_.size(); ++v) {
        for (int64_t column = 0; column < std::ssize(gradients[v]); ++column) {
          double expected = 0;
          double terms = 0;
          for (size_t row = 0; row < mix.size(); ++row) {
            expected += mix[row] * claimed_[v][row][column];
            terms += std::abs(mix[row] * claimed_[v][row][column]);
          }
          const double given = gradients[v][column];
          if (!(terms < 1e290) || std::abs(given - expected) <= options_.rtol * terms + residue) continue;
          return message(
              "backward is not linear in its incoming gradient: for one of about {:.2g}, {} gets {:.9g} instead of "
              "{:.9g}",
              size, variables_[v].describe(column), given, expected);
        }
      }
    }
    if (subject_.changed_its_incoming_gradient())
      return "backward changes its incoming gradient, which others may read";
    return {};
  }

  /// How far each row has moved.
  Values change_to(Values moved) const {
    for (size_t i = 0; i < moved.size(); ++i) moved[i] = std::isinf(outputs_[i]) ? 0 : moved[i] - outputs_[i];
    if (!options_.quick) return moved;
    Values change;
    for (const Values& weights : weightings_)
      change.push_back(std::inner_product(weights.begin(), weights.end(), moved.begin(), 0.0));
    return change;
  }

  void count(const Verdict& verdict) {
    ++result_.compared;
    result_.undecided += verdict.kind == Verdict::undecided ? 1 : 0;
  }

  void compare_element(size_t v, int64_t column, std::vector<Mismatch>& mismatches) {
    const Variable& variable = variables_[v];
    const double value = variable.values[column];
    if (!std::isfinite(value)) return;
    const auto change = [&](double step) { return change_to(subject_.evaluate_with(variable, column, value + step)); };
    Values claimed;
    for (const Values& row : claimed_[v]) claimed.push_back(row[column]);
    const auto verdicts =
        judge({change, sizes_, std::abs(value), variable.scale(column)}, claimed, residues_, options_);
    for (int64_t row = 0; row < std::ssize(verdicts); ++row) {
      count(verdicts[row]);
      if (verdicts[row].kind == Verdict::differs)
        mismatches.push_back({row, column, claimed[row], verdicts[row].slope});
    }
  }

  /// The worst verdict along a random direction among the elements from `begin` to `end`.
  Verdict::Kind compare_along(size_t v, int64_t begin, int64_t end) {
    const Variable& variable = variables_[v];
    Values direction(variable.values.size());
    Values claimed(bands_.size());
    for (int64_t i = begin; i < end; ++i) {
      if (!std::isfinite(variable.values[i])) continue;
      direction[i] = random_weight() * variable.scale(i);
      for (size_t row = 0; row < claimed.size(); ++row) claimed[row] += claimed_[v][row][i] * direction[i];
    }
    const auto change = [&](double step) {
      Values values = variable.values;
      for (int64_t i = begin; i < end; ++i) values[i] += step * direction[i];
      return change_to(subject_.evaluate_with(variable, values));
    };
    Values residues = residues_;
    for (double& residue : residues) residue *= variable.typical;
    // One wrong element is a smaller share of a longer sum.
    GradcheckOptions strict = options_;
    strict.rtol /= std::max(std::sqrt(static_cast<double>(end - begin)), 100.0);
    Verdict::Kind worst = Verdict::agrees;
    for (const Verdict& verdict : judge({change, sizes_, 1, 1}, claimed, residues, strict)) {
      count(verdict);
      worst = std::max(worst, verdict.kind);
    }
    return worst;
  }

  /// Bisects down to one wrong element. A kink or a huge output leaves a whole direction undecided, so such a range is
  /// bisected too.
  void search(size_t v, int64_t begin, int64_t end, Budget& budget, std::vector<Mismatch>& mismatches) {
    if (end - begin == 1) return compare_element(v, begin, mismatches);
    const Verdict::Kind verdict = end == begin ? Verdict::agrees : compare_along(v, begin, end);
    if (verdict == Verdict::agrees || (verdict == Verdict::differs ? budget.differing : budget.undecided)-- <= 0)
      return;
    const int64_t middle = std::midpoint(begin, end);
    search(v, begin, middle, budget, mismatches);
    if (mismatches.empty()) search(v, middle, end, budget, mismatches);
  }

  void compare(size_t v) {
    const Variable& variable = variables_[v];
    const int64_t elements = variable.tensor.numel();
    std::vector<Mismatch> mismatches;
    for (int i = 0; options_.quick && i < quick_directions && mismatches.empty(); ++i) {
      Budget budget;
      search(v, 0, elements, budget, mismatches);
    }
    if (options_.quick && mismatches.empty()) return;

    const int64_t known = options_.quick ? mismatches.front().column : -1;
    int64_t tried = options_.quick ? 1 : 0;
    const int64_t stride = options_.quick ? elements / quick_sample | 1 : 1;
    for (int64_t column = 0; column < elements; column += stride) {
      if (column == known) continue;
      compare_element(v, column, mismatches);
      ++tried;
    }
    if (!mismatches.empty()) report(v, mismatches, tried * std::ssize(sizes_));
  }

  void report(size_t v, const std::vector<Mismatch>& mismatches, int64_t entries) {
    const Variable& variable = variables_[v];
    const Mismatch& first = mismatches.front();
    if (result_.passed) {
      result_.message =
          message("gradcheck: {}, for {}: backward gives {:.9g}, finite differences give {:.9g}",
                  variable.describe(first.column),
                  options_.quick ? "a random weighting of the output" : subject_.describe_output(first.row),
                  first.claimed, first.slope);
    }
    const std::string pattern = pattern_of(mismatches, claimed_[v], variable.tensor.shape());
    result_.message += message("\n  {}: {} of {} {}entries differ{}{}", variable.name, mismatches.size(), entries,
                               options_.quick ? "sampled " : "", pattern.empty() ? "" : ", and ", pattern);
    result_.passed = false;
    result_.mismatches += std::ssize(mismatches);
  }

  Subject& subject_;
  const GradcheckOptions& options_;
  const std::vector<Variable>& variables_ = subject_.variables();
  const Values& outputs_ = subject_.outputs();
  std::mt19937_64 random_{1};  // NOLINT(cert-msc51-cpp): a check must repeat
  std::map<int, double> largest_in_band_;
  std::vector<int> bands_;  ///< by row
  std::vector<Values> weightings_;
  std::vector<std::vector<Values>> claimed_;  ///< by variable, row and element
  Values sizes_, residues_;                   ///< by row
  GradcheckResult result_;
};

}  // namespace
}  // namespace detail

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                          const GradcheckOptions& options) {
  detail::check(options.eps > 0, "gradcheck: eps must be positive, not {}", options.eps);
  detail::Subject subject(function, inputs, options.names);
  return detail::Checker(subject, options).run();
}

}  // namespace flashgrad
