// A multilayer perceptron learns to tell three interleaved spirals apart.
#include <flashgrad/flashgrad.h>

#include <iostream>
#include <numbers>

namespace fg = flashgrad;

namespace {

constexpr int64_t classes = 3;

struct Mlp : fg::nn::Module {
  fg::nn::Linear& input = add("input", fg::nn::Linear(2, 64));
  fg::nn::Linear& hidden = add("hidden", fg::nn::Linear(64, 64));
  fg::nn::Linear& output = add("output", fg::nn::Linear(64, classes));

  fg::Tensor operator()(const fg::Tensor& x) const { return output(fg::gelu(hidden(fg::gelu(input(x))))); }
};

struct Batch {
  fg::Tensor points;  // [count, 2]
  fg::Tensor labels;  // [count]
};

Batch spirals(int64_t count, fg::Device device) {
  const fg::TensorOptions there = {.device = device};
  const fg::Tensor labels = fg::randint(0, classes, {count}, there);
  const fg::Tensor radius = 0.2 + 2 * fg::rand({count}, there);
  const fg::Tensor angle = labels * (2 * std::numbers::pi / classes) + 2 * radius + 0.2 * fg::randn({count}, there);
  return {fg::stack({radius * fg::cos(angle), radius * fg::sin(angle)}, 1), labels};
}

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  Mlp model;
  model.to(device);
  std::cout << model << '\n';

  fg::nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  for (int step = 1; step <= 300; ++step) {
    const auto [points, labels] = spirals(64, device);
    optimizer.zero_grad();
    const fg::Tensor loss = fg::cross_entropy(model(points), labels);
    fg::backward(loss);
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  const fg::NoGrad no_grad;
  const auto [points, labels] = spirals(1000, device);
  const double accuracy = fg::sum(fg::argmax(model(points), -1) == labels).item() / 1000;
  std::cout << "accuracy on new points: " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
