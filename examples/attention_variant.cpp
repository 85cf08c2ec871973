// A new attention variant, from its definition through gradcheck to training: each head learns how far back to look.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;

// Scores fall off with the distance from a learned lag. There is no kernel to write, and no derivative.
static fg::Variant lagged(const fg::Tensor& lags) {
  return {.score = [=](const fg::Expr& score, const fg::Position& p) {
    return score - fg::square(p.query - p.key - fg::at(lags, p.head)) / 2;
  }};
}

struct Model : fg::nn::Module {
  fg::nn::Embedding& embed = add("embed", fg::nn::Embedding(8, 32));
  fg::nn::SelfAttention& attend = add("attend", fg::nn::SelfAttention(32, 2, {.causal = true}));
  fg::nn::Linear& head = add("head", fg::nn::Linear(32, 8));
  fg::Tensor& lags = parameter("lags", fg::tensor({1.0, 2.0}));

  fg::Tensor operator()(const fg::Tensor& ids) const { return head(attend(embed(ids), lagged(lags))); }
};

int main() {
  const fg::Device device = fg::best_device();
  const auto leaf = [&](const fg::Shape& shape) { return fg::randn(shape, {fg::float64, device, true}); };
  const auto attend = [](const fg::Tensors& x) { return fg::attention(x[0], x[1], x[2], {.variant = lagged(x[3])}); };
  const auto checked = fg::gradcheck(attend, {leaf({1, 2, 5, 4}), leaf({1, 2, 5, 4}), leaf({1, 2, 5, 4}), leaf({2})});
  std::cout << "gradcheck: " << (checked ? "passed" : checked.message) << '\n';

  // The task is to repeat the token from three steps ago. Only the variant knows about positions.
  Model model;
  model.to(device);
  fg::nn::AdamW optimizer(model.parameters(), {.lr = 0.02});
  fg::Tensor loss;
  for (int step = 0; step < 300; ++step) {
    const fg::Tensor ids = fg::randint(0, 8, {16, 19}, {.device = device});
    const fg::Tensor logits = model(ids)[{fg::range(), fg::range(3, fg::none)}];
    loss = fg::cross_entropy(logits, ids[{fg::range(), fg::range(16)}]);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  std::cout << "loss " << loss.item() << ", lags " << model.lags << '\n';
  return checked && loss.item() < 0.5 ? 0 : 1;
}
