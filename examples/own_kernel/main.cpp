// Checks the kernels beside this file against plain ops and with gradcheck. It needs a GPU, or the emulator.
#include <iostream>

#include "sigmoid_attention.h"

namespace fg = flashgrad;

int main() {
  if (!fg::cuda_available()) {
    std::cout << "skipped, since it needs a GPU: " << fg::cuda_status().reason << '\n';
    return 77;
  }
  const auto draw = [] { return fg::randn({1, 2, 70, 4}, {fg::float64, fg::cuda, true}); };
  const fg::Tensor q = draw(), k = draw(), v = draw();
  const fg::Tensor weights = fg::sigmoid(fg::matmul(q, k.transpose()) / 2 - std::log(70));
  const bool agrees =
      fg::allclose(sigmoid_attention::attention(q, k, v), fg::matmul(fg::tril(weights), v), 1e-10, 1e-12);

  const auto attend = [](const fg::Tensors& x) { return sigmoid_attention::attention(x[0], x[1], x[2]); };
  const fg::GradcheckResult checked = fg::gradcheck(attend, {q, k, v}, {.quick = true, .names = {"q", "k", "v"}});
  std::cout << "the output " << (agrees ? "agrees with" : "differs from") << " plain ops\n"
            << (checked ? "the gradients pass" : checked.message) << '\n';
  return agrees && checked ? 0 : 1;
}
