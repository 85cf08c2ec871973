// Scopes that change how ops run on the calling thread.
#pragma once

#include "../kernels/dtype.h"

#define FG_SCOPE [[nodiscard("a scope acts only while it lives, so give it a name, as in `NoGrad no_grad;`")]]

namespace flashgrad {

namespace detail {
struct Modes {
  bool grad = true;
  bool anomaly = false;
  DType autocast = float32;
};
Modes& modes();

template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), before_(variable) { variable = value; }
  ~ScopedValue() { variable_ = before_; }
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;

 private:
  T& variable_;
  T before_;
};
}  // namespace detail

inline bool grad_enabled() { return detail::modes().grad; }

/// Turns the recording of the autograd graph on or off within its scope.
struct GradMode : private detail::ScopedValue<bool> {
  FG_SCOPE explicit GradMode(bool enabled);
};

struct NoGrad : GradMode {
  FG_SCOPE NoGrad() : GradMode(false) {}
};

/// Within this scope, the first op to make a NaN, forward or backward, throws with its name. It synchronises after
/// every op.
struct DetectAnomaly : private detail::ScopedValue<bool> {
  FG_SCOPE explicit DetectAnomaly(bool enabled = true) : ScopedValue(detail::modes().anomaly, enabled) {}
};

/// Mixed precision. With bfloat16 or float16, matmuls, convolutions, embeddings and attention cast float32 inputs to
/// that dtype and return it. Any other dtype turns it off. Parameters, their gradients, sums inside kernels, losses and
/// optimizer state stay float32.
///
/// Within the scope, `sum`, `cumsum`, `norm`, `var` and `stddev` return float32 for a 16-bit input. Under float16,
/// whose range is short, so do `exp`, `expm1`, `pow`, `square`, `reciprocal` and `softmax`. Logarithms and
/// normalisations keep their input's dtype.
///
/// To train in float16, use an nn::LossScaler. bfloat16 needs none.
struct Autocast : private detail::ScopedValue<DType> {
  FG_SCOPE explicit Autocast(DType dtype) : ScopedValue(detail::modes().autocast, dtype) {}
};

}  // namespace flashgrad

#undef FG_SCOPE
