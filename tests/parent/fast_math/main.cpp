#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;

int main() {
  int wrong = 0;
  const auto expect = [&](const char* what, const fg::Tensor& actual, const fg::Tensor& expected) {
    if (fg::allclose(actual, expected, 1e-5, 1e-6)) return;
    std::cerr << what << " is " << actual << ", not " << expected << '\n';
    ++wrong;
  };
  expect("exp", fg::exp(fg::ones({40})), fg::full({40}, 2.7182818));
  expect("softmax", fg::softmax(fg::log(fg::tensor({1.0F, 3.0F, 0.0F}))), fg::tensor({0.25F, 0.75F, 0.0F}));
  expect("round", fg::round(fg::tensor({2.5F, -0.6F})), fg::tensor({2.0F, -1.0F}));
  expect("isnan", fg::to(fg::isnan(fg::zeros({1}) / 0.0), fg::float32), fg::ones({1}));
  expect("log of a subnormal", fg::log(fg::full({1}, 1e-30) * 1e-9), fg::full({1}, -89.80082));
  const fg::Tensor x = fg::tensor({1.0F, 2.0F}, {1, 1, 2, 1});
  expect("attention", fg::attention(x, x, x, {.causal = true}), fg::tensor({1.0F, 1.8807971F}, {1, 1, 2, 1}));
  return wrong;
}
