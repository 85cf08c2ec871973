// Interpolation and average pooling are one linear map: along each axis, an output is a weighted sum of a run of
// inputs. The map's transpose is their gradient.
#pragma once

#include "../portable/scalar.h"

namespace flashgrad::detail {

/// The indices from `first` up to `end`.
struct IndexRun {
  int first, end;
};

/// The inputs that one output reads. All but the first have the same weight.
template <class W>
struct alignas(16) Taps {
  IndexRun run;
  W first_weight, other_weight;

  FG_PORTABLE W weight_of(int input) const { return input == run.first ? first_weight : other_weight; }
};

/// The map along one axis.
struct Resampling {
  enum Rule : unsigned char {
    nearest,        ///< the input at or before the output's place
    linear,         ///< the two inputs around its place
    adaptive_mean,  ///< the inputs that the output's equal share of the axis touches
    window_mean,    ///< the inputs under a sliding window, in which padding counts as zeros
  };
  Rule rule = nearest;
  int64_t inputs = 0, outputs = 0;
  double scale = 1, shift = 0;                  ///< the place of output i among the inputs is scale * i + shift
  int64_t window = 1, stride = 1, padding = 0;  ///< for `window_mean`

  template <class W>
  FG_PORTABLE Taps<W> taps(int64_t output) const {
    if (rule == nearest) {
      // In float32, so that a place on the border between two inputs falls to the side that it does in PyTorch.
      const int64_t input = at_most_last(static_cast<float>(output) * static_cast<float>(scale));
      return clipped<W>(input, input + 1, 1, 1);
    }
    if (rule == linear) {
      // An explicit FMA rounds alike wherever this is inlined, which `readers` relies on.
      const double place = __builtin_fma(scale, static_cast<double>(output), shift);
      const int64_t before = place < 0 ? 0 : at_most_last(place);
      const double beyond = place < 0 || before == inputs - 1 ? 0 : place - static_cast<double>(before);
      return clipped<W>(before, before + 2, 1 - beyond, beyond);
    }
    const int64_t first = rule == window_mean ? output * stride - padding : output * inputs / outputs;
    const int64_t end = rule == window_mean ? first + window : ((output + 1) * inputs + outputs - 1) / outputs;
    const double share = 1 / static_cast<double>(end - first);
    return clipped<W>(first, end, share, share);
  }

  /// The outputs that read an input. They are a run too, since no output's taps lie before an earlier one's.
  FG_PORTABLE IndexRun readers(int input) const {
    return {first_output([&](IndexRun run) { return run.end > input; }),
            first_output([&](IndexRun run) { return run.first > input; })};
  }

 private:
  FG_PORTABLE int64_t at_most_last(double place) const {
    return place < static_cast<double>(inputs) ? static_cast<int64_t>(place) : inputs - 1;
  }

  template <class W>
  FG_PORTABLE Taps<W> clipped(int64_t first, int64_t end, double first_weight, double other_weight) const {
    return {{static_cast<int>(first < 0 ? 0 : first), static_cast<int>(end < inputs ? end : inputs)},
            static_cast<W>(first_weight),
            static_cast<W>(other_weight)};
  }

  /// By bisection, since kernels on a GPU have no std::partition_point.
  template <class Test>
  FG_PORTABLE int first_output(Test holds) const {
    int64_t low = 0;
    for (int64_t high = outputs; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (holds(taps<float>(middle).run)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return static_cast<int>(low);
  }
};

}  // namespace flashgrad::detail
