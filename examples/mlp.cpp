// An MLP learns to tell three interleaved spirals apart.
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

struct Dataset {
  fg::Tensor points;  // [count, 2]
  fg::Tensor labels;  // [count]
};

Dataset spirals(int64_t count, fg::Device device) {
  const fg::TensorOptions on_device = {.device = device};
  const fg::Tensor labels = fg::randint(0, classes, {count}, on_device);
  const fg::Tensor radius = 0.2 + 2 * fg::rand({count}, on_device);
  const fg::Tensor angle = labels * (2 * std::numbers::pi / classes) + 2 * radius + 0.2 * fg::randn({count}, on_device);
  return {fg::stack({radius * fg::cos(angle), radius * fg::sin(angle)}, 1), labels};
}

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  Mlp model;
  model.to(device);
  std::cout << model << '\n';

  fg::nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  const Dataset train = spirals(3200, device);
  for (int epoch = 1; epoch <= 6; ++epoch) {
    fg::Tensor loss;
    for (auto [points, labels] : fg::batches({train.points, train.labels}, 64, {.shuffle = true})) {
      optimizer.zero_grad();
      loss = fg::cross_entropy(model(points), labels);
      loss.backward();
      optimizer.step();
    }
    std::cout << "epoch " << epoch << ": loss " << loss.item() << '\n';
  }

  const fg::NoGrad no_grad;
  const auto [points, labels] = spirals(1000, device);
  const double accuracy = (model(points).argmax(-1) == labels).sum().item() / 1000;
  std::cout << "accuracy on new points: " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
