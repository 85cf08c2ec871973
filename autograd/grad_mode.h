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

/// While it lives, ops record how to differentiate themselves, or do not.
struct GradMode : private detail::ScopedValue<bool> {
  FG_SCOPE explicit GradMode(bool enabled);
};

struct NoGrad : GradMode {
  FG_SCOPE NoGrad() : GradMode(false) {}
};

/// While it lives, the first op to make a NaN, forward or backward, throws with its name. It waits for the device after
/// every op.
struct DetectAnomaly : private detail::ScopedValue<bool> {
  FG_SCOPE explicit DetectAnomaly(bool enabled = true) : ScopedValue(detail::modes().anomaly, enabled) {}
};

/// Mixed precision. With bfloat16 or float16, products, convolutions, embeddings and attention take float32 inputs in
/// that dtype and give it; parameters and their gradients stay float32. Any other dtype turns it off. To train in
/// float16, use a nn::LossScaler.
struct Autocast : private detail::ScopedValue<DType> {
  FG_SCOPE explicit Autocast(DType dtype) : ScopedValue(detail::modes().autocast, dtype) {}
};

}  // namespace flashgrad

#undef FG_SCOPE
