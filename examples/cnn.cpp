// A small convolutional network learns to classify a shape, wherever it lies in a noisy image.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;
namespace nn = fg::nn;

namespace {

constexpr int64_t side = 12;
constexpr int64_t classes = 4;

struct Batch {
  fg::Tensor images;  // [count, 1, side, side]
  fg::Tensor labels;  // [count]
};

Batch draw_shapes(int64_t count, fg::Device device) {
  const fg::TensorOptions on_device = {.device = device};
  const auto centres = [&] { return fg::randint(2, side - 2, {count, 1, 1, 1}, on_device); };
  // Each pixel's distance from the shape's centre, down and across.
  const fg::Tensor down = fg::abs(fg::arange(side, on_device).unsqueeze(1) - centres());
  const fg::Tensor across = fg::abs(fg::arange(side, on_device) - centres());

  const fg::Tensor reach = fg::maximum(down, across);
  const fg::Tensor square = reach == 2;
  const fg::Tensor diamond = down + across == 2;
  const fg::Tensor plus = reach <= 2 && down * across == 0;
  const fg::Tensor cross = reach <= 2 && down == across;

  const fg::Tensor labels = fg::randint(0, classes, {count}, on_device);
  const fg::Tensor choice = fg::one_hot(labels, classes).reshape({count, classes, 1, 1});
  const fg::Tensor images = (fg::cat({square, diamond, plus, cross}, 1) * choice).sum(1, /*keepdim=*/true);
  return {images + 0.2 * fg::randn(images.shape(), on_device), labels};
}

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  nn::Sequential model(nn::Conv2d(1, 8, 3, {.padding = 1}), nn::ReLU(), nn::MaxPool2d(2),
                       nn::Conv2d(8, 16, 3, {.padding = 1}), nn::ReLU(), nn::MaxPool2d(side / 2), nn::Flatten(),
                       nn::Linear(16, classes));
  model.to(device);
  std::cout << model << '\n';

  nn::SGD optimizer(model.parameters(), {.lr = 0.05, .momentum = 0.9});
  for (int step = 1; step <= 200; ++step) {
    const auto [images, labels] = draw_shapes(16, device);
    optimizer.zero_grad();
    const fg::Tensor loss = fg::cross_entropy(model(images), labels);
    loss.backward();
    optimizer.step();
    if (step % 40 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  const fg::NoGrad no_grad;
  const auto [images, labels] = draw_shapes(500, device);
  const double accuracy = (model(images).argmax(-1) == labels).sum().item() / 500;
  std::cout << "accuracy on new images: " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
