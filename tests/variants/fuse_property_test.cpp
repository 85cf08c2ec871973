// Random expressions give the same under `fuse` as in plain ops, also at kinks and behind guards.
#include <random>

#include "testing.h"

namespace flashgrad::test {
namespace {

/// The same seed builds the same expression from tensors and from symbolic scalars.
template <class T>
T expression(std::mt19937& random, int depth, const T& x, const T& y, std::string& text) {
  if (depth == 0) {
    const bool first = random() % 2 == 0;
    text += first ? " x" : " y";
    return first ? x : y;
  }
  const auto op = random() % 18;
  text += " " + std::to_string(op);
  const T a = expression(random, depth - 1, x, y, text);
  const auto other = [&] { return expression(random, depth - 1, x, y, text); };
  // clang-format off
  switch (op) {
    case 0: return a + other();
    case 1: return a - other();
    case 2: return a * other();
    case 3: return a / (abs(other()) + 1);
    case 4: return maximum(a, other());
    case 5: return minimum(a, other());
    case 6: return maximum(a, 0);
    case 7: return relu(a);
    case 8: return abs(a);
    case 9: return clamp(a, -1, 1);
    case 10: return sqrt(relu(a));
    case 11: return where(a > 0, log(where(a > 0, a, 1)), other());
    case 12: return where(a < 0.5, other(), -a);
    case 13: return floor(a) * other();
    case 14: return pow(abs(a) + 1, -1);
    case 15: return pow(a, 2);
    case 16: return a * sign(other());
    default: return a % 2;
  }
  // clang-format on
}

TEST(Fused, RandomExpressionsMatchPlainOps) {
  const Tensor points = tensor({-2.0, -1.0, -0.25, 0.0, 0.5, 1.0, 4.0}, {7}, {float64});
  const Tensor x = contiguous(expand(points, {7, 7})).set_requires_grad();
  const Tensor y = contiguous(transpose(detach(x))).set_requires_grad();
  for (unsigned seed = 0; seed < 600 && !HasFailure(); ++seed) {
    std::string text;
    const auto function = [&](const auto& a, const auto& b) {
      std::mt19937 random(seed);
      text.clear();
      return expression(random, 1 + static_cast<int>(seed % 3), a, b, text) + (a + b);
    };
    const Tensor plain = function(x, y);
    const Tensor fused = fuse(function)(x, y);
    SCOPED_TRACE("seed " + std::to_string(seed) + ":" + text);
    EXPECT_TRUE(close(fused, plain, 1e-12));
    const Tensors expected = grad({sum(plain)}, {x, y});
    const Tensors actual = grad({sum(fused)}, {x, y});
    // Where a pole meets a zero, the plain ops have no answer to match.
    for (const int i : {0, 1}) {
      const Tensor known = isfinite(expected[i]);
      EXPECT_TRUE(close(where(known, actual[i], 0), where(known, expected[i], 0), 1e-9));
    }
  }
}

}  // namespace
}  // namespace flashgrad::test
