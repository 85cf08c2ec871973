// Initialisers. Each overwrites a parameter, from the default generator, and returns it.
#pragma once

#include "../ops/in_place.h"

namespace flashgrad::nn::init {

Tensor constant_(const Destination& x, double value);
inline Tensor zeros_(const Destination& x) { return constant_(x, 0); }
inline Tensor ones_(const Destination& x) { return constant_(x, 1); }
Tensor uniform_(const Destination& x, double low = 0, double high = 1);
Tensor normal_(const Destination& x, double mean = 0, double deviation = 1);

/// For a weight [out, in, ...].
Tensor xavier_uniform_(const Destination& x, double gain = 1);
Tensor xavier_normal_(const Destination& x, double gain = 1);
/// By fan-in, for a leaky ReLU of this slope.
Tensor kaiming_uniform_(const Destination& x, double negative_slope = 0);
Tensor kaiming_normal_(const Destination& x, double negative_slope = 0);

}  // namespace flashgrad::nn::init
