// A small diffusion model (Ho et al., 2020) learns to draw images, and writes its samples to samples.svg.
//
//   example-diffusion [IMAGES.npy] [STEPS]
//
// The images are [count, height, width], or NCHW or NHWC with 1 or 3 channels. With no file, it learns to draw rings.
#include <flashgrad/flashgrad.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <numbers>

namespace fg = flashgrad;
namespace nn = fg::nn;
using fg::none, fg::range, fg::Tensor;

namespace {

constexpr int64_t width = 16;

// The images here are [count, channels, height, width], from -1 to 1.
Tensor draw_rings(int64_t count) {
  constexpr int64_t side = 12;
  const auto between = [&](double low, double high) { return low + (high - low) * fg::rand({count, 1, 1, 1}); };
  const Tensor down = fg::arange(side)[{range(), none}] - between(4, 7), across = fg::arange(side) - between(4, 7);
  return 2 * fg::exp(-fg::square(fg::sqrt(down * down + across * across) - between(2.5, 4))) - 1;
}

Tensor read_images(const std::string& path) {
  Tensor images = fg::load_npy(path).to(fg::float32);
  const auto has_colours_in = [&](int dim) {
    return images.dim() == 4 && (images.size(dim) == 1 || images.size(dim) == 3);
  };
  if (images.dim() == 3) images = images.unsqueeze(1);
  if (!has_colours_in(1) && has_colours_in(3)) images = images.permute({0, 3, 1, 2});
  if (!has_colours_in(1) || images.numel() == 0)
    throw fg::Error(path + " holds no images, but " + to_string(images.shape()));
  images = 2 * (images - fg::min(images)) / (fg::max(images) - fg::min(images)) - 1;
  if (!fg::all(fg::isfinite(images)).item<bool>()) throw fg::Error(path + ": the pixels are all equal, or not finite");
  return images;
}

struct Block : nn::Module {
  Block(int64_t in, int64_t out)
      : conv(add("conv", nn::Conv2d(in, out, 3, {.padding = 1}))),
        norm(add("norm", nn::GroupNorm(4, out))),
        time(add("time", nn::Linear(width, out))) {}
  nn::Conv2d& conv;
  nn::GroupNorm& norm;
  nn::Linear& time;

  Tensor operator()(const Tensor& x, const Tensor& t) const {
    return fg::silu(norm(conv(x)) + time(t)[{range(), range(), none, none}]);
  }
};

struct UNet : nn::Module {
  explicit UNet(int64_t channels) : channels(channels) {}
  int64_t channels;
  Block& down = add("down", Block(channels, width));
  Block& middle1 = add("middle1", Block(width, 2 * width));
  Block& middle2 = add("middle2", Block(2 * width, 2 * width));
  Block& middle3 = add("middle3", Block(2 * width, width));
  Block& up = add("up", Block(2 * width, width));
  nn::Conv2d& head = add("head", nn::Conv2d(width, channels, 3, {.padding = 1}));

  Tensor operator()(const Tensor& noisy, const Tensor& angle) const {
    const auto [count, colours, rows, columns] = noisy.sizes<4>();
    const Tensor t = fg::cos(angle.reshape({count, 1}) * fg::arange(width, fg::like(noisy)));
    const Tensor large = down(noisy, t);
    const Tensor small =
        middle3(middle2(middle1(fg::adaptive_avg_pool2d(large, {(rows + 1) / 2, (columns + 1) / 2}), t), t), t);
    return head(up(fg::cat({large, fg::interpolate(small, {.size = fg::Size2d(rows, columns)})}, 1), t));
  }
};

// The noise level is an angle from 0 to pi / 2, and the input is cos(angle) image + sin(angle) noise. The model
// predicts that mixture's derivative with respect to the angle: v-prediction (Salimans and Ho, 2022).
constexpr double half_pi = std::numbers::pi / 2;

Tensor loss_on(const UNet& model, const Tensor& images) {
  const Tensor angle = half_pi * fg::rand({images.size(0), 1, 1, 1}, fg::like(images));
  const Tensor noise = fg::randn_like(images), c = fg::cos(angle), s = fg::sin(angle);
  return fg::mse_loss(model(c * images + s * noise, angle), c * noise - s * images);
}

// Samples by stepping from pure noise, at an angle of pi / 2, back to an angle of 0.
Tensor denoise(const UNet& model, Tensor x) {
  const fg::NoGrad no_grad;
  constexpr int steps = 30;
  for (int left = steps; left > 0; --left) {
    const Tensor velocity = model(x, fg::full({x.size(0)}, half_pi * left / steps, fg::like(x)));
    x = std::cos(half_pi / steps) * x - std::sin(half_pi / steps) * velocity;
  }
  return x;
}

// Sixteen images, four to a row.
void write_picture(const std::string& path, const Tensor& images) {
  const Tensor framed = fg::pad(images.to(fg::cpu), {1, 1, 1, 1}).expand({-1, 3, -1, -1});
  const auto [count, colours, rows, columns] = framed.sizes<4>();
  const Tensor grid = framed.reshape({4, 4, 3, rows, columns}).permute({0, 3, 1, 4, 2});
  const std::vector<int> rgb = fg::clamp(128 * (grid + 1), 0, 255).to_vector<int>();
  std::ofstream svg(path);
  svg << "<svg xmlns='http://www.w3.org/2000/svg' shape-rendering='crispEdges' viewBox='0 0 " << 4 * columns << ' '
      << 4 * rows << "'>\n";
  for (int64_t i = 0; i < 16 * rows * columns; ++i) {
    svg << "<rect x='" << i % (4 * columns) << "' y='" << i / (4 * columns) << "' width='1' height='1' fill='rgb("
        << rgb[3 * i] << ',' << rgb[3 * i + 1] << ',' << rgb[3 * i + 2] << ")'/>\n";
  }
  if (!(svg << "</svg>\n").flush()) throw fg::Error("cannot write " + path);
}

}  // namespace

int main(int argc, char** argv) try {
  const fg::Device device = fg::best_device();
  const Tensor data = (argc > 1 ? read_images(argv[1]) : draw_rings(2048)).to(device);
  const int steps = argc > 2 ? std::atoi(argv[2]) : 800;
  if (steps < 1) throw fg::Error("the steps must be a positive number");
  UNet model(data.size(1));
  model.to(device);

  nn::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 1});
  optimizer.set_schedule(nn::cosine_schedule({.steps = steps, .warmup = steps / 20}));
  nn::MovingAverage average(model, 1 - 1 / std::max(steps / 20., 1.));
  while (optimizer.steps_taken() < steps) {
    for (const Tensor& images : fg::batches(data, 32, {.shuffle = true})) {
      optimizer.zero_grad();
      const Tensor loss = loss_on(model, images);
      loss.backward();
      optimizer.step();
      average.update();
      const int64_t step = optimizer.steps_taken();
      if (step % 100 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
      if (step == steps) break;
    }
  }

  const auto averaged = average.apply();
  const Tensor samples = denoise(model, fg::randn({16, data.size(1), data.size(2), data.size(3)}, fg::like(data)));
  write_picture("samples.svg", samples);
  std::cout << "wrote samples.svg\n";
  if (argc > 1) return 0;

  // There are few enough rings that a good sample lies close to one of them.
  const double distance = fg::amin(fg::square(samples[{range(), none}] - data).mean({2, 3, 4}), 1).mean().item();
  std::cout << "mean squared distance to the nearest ring: " << distance << '\n';
  return distance < 0.05 ? 0 : 1;
} catch (const fg::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
