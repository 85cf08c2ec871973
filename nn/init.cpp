#include "init.h"

#include <cmath>

#include "../kernels/check.h"
#include "../ops/in_place.h"
#include "../ops/random.h"

namespace flashgrad::nn::init {
namespace {

struct Fans {
  double in;
  double out;
};

Fans fans(const Tensor& x) {
  detail::check(x.dim() >= 2, "init: fan-in and fan-out need a weight [out, in, ...], not {}", x.shape());
  const int64_t window = x.shape().sub(2, x.dim()).numel();
  return {static_cast<double>(x.size(1) * window), static_cast<double>(x.size(0) * window)};
}

double xavier_deviation(const Tensor& x, double gain) { return gain * std::sqrt(2 / (fans(x).in + fans(x).out)); }
double kaiming_deviation(const Tensor& x, double slope) { return std::sqrt(2 / (1 + slope * slope) / fans(x).in); }

Tensor uniform_with_deviation(const Tensor& x, double deviation) {
  return uniform_(x, -std::sqrt(3.0) * deviation, std::sqrt(3.0) * deviation);
}

}  // namespace

Tensor constant_(const Destination& x, double value) {
  const NoGrad no_grad;
  return fill_(x, value);
}

Tensor uniform_(const Destination& x, double low, double high) {
  const NoGrad no_grad;
  return add_(fill_(x, low), rand(x.shape(), like(x)), high - low);
}

Tensor normal_(const Destination& x, double mean, double deviation) {
  const NoGrad no_grad;
  return add_(fill_(x, mean), randn(x.shape(), like(x)), deviation);
}

Tensor xavier_uniform_(const Destination& x, double gain) {
  return uniform_with_deviation(x, xavier_deviation(x, gain));
}
Tensor xavier_normal_(const Destination& x, double gain) { return normal_(x, 0, xavier_deviation(x, gain)); }
Tensor kaiming_uniform_(const Destination& x, double negative_slope) {
  return uniform_with_deviation(x, kaiming_deviation(x, negative_slope));
}
Tensor kaiming_normal_(const Destination& x, double negative_slope) {
  return normal_(x, 0, kaiming_deviation(x, negative_slope));
}

}  // namespace flashgrad::nn::init
