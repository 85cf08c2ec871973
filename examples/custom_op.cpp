// An op with a hand-written backward, checked with gradcheck and then used in training.
//
// solve_cubic(a, b) gives the real y with y^3 + a y = b, for a > 0. Its forward iterates, but its gradient needs only
// the answer: differentiating the equation gives (3 y^2 + a) dy + y da = db.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;

namespace {

fg::Tensor newton(const fg::Tensor& a, const fg::Tensor& b) {
  fg::Tensor y = b / a;
  for (int i = 0; i < 30; ++i) y = y - (y * y * y + a * y - b) / (3 * y * y + a);
  return y;
}

// `a` and `b` have one shape.
fg::Tensor solve_cubic(const fg::Tensor& a, const fg::Tensor& b) {
  const auto backward = [](const fg::Backward& pass) {
    const fg::Tensor& y = pass.saved(2);  // the inputs come first, then the output
    const fg::Tensor db = pass.grad() / (3 * y * y + pass.saved(0));
    return fg::Tensors{-y * db, db};
  };
  const auto forward = [&] { return newton(a, b); };
  return fg::custom_op("solve_cubic", {a, b}, forward, backward);
}

// A deliberate bug for gradcheck to find: this treats `a` as a constant.
fg::Tensor solve_cubic_wrongly(const fg::Tensor& a, const fg::Tensor& b) { return solve_cubic(a.detach(), b); }

}  // namespace

int main() {
  // Finite differences need float64.
  const fg::TensorOptions options = {.dtype = fg::float64, .device = fg::best_device(), .requires_grad = true};
  const fg::Tensor a = fg::tensor({0.5, 1.0, 2.0}, options);
  const fg::Tensor b = fg::tensor({1.0, -2.0, 0.5}, options);

  const auto right = fg::gradcheck([](const fg::Tensors& x) { return solve_cubic(x[0], x[1]); }, {a, b});
  const auto wrong = fg::gradcheck([](const fg::Tensors& x) { return solve_cubic_wrongly(x[0], x[1]); }, {a, b});
  std::cout << "solve_cubic: " << (right ? "passed" : right.message) << '\n';
  std::cout << "solve_cubic_wrongly: " << (wrong ? "passed" : wrong.message) << '\n';

  // Learns the b that makes each root 1, which is 1 + a.
  fg::nn::SGD optimizer({b}, {.lr = 1, .momentum = 0.8});
  for (int step = 0; step < 150; ++step) {
    optimizer.zero_grad();
    fg::square(solve_cubic(a, b) - 1).sum().backward();
    optimizer.step();
  }
  std::cout << "b = " << b << '\n';
  return right && !wrong && fg::allclose(b, 1 + a, 1e-3) ? 0 : 1;
}
