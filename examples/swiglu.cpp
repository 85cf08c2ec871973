// SwiGLU as one fused kernel forward and one backward, in an MLP that learns to multiply its two inputs.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;

namespace {

const auto swiglu = fg::fuse([](const fg::Expr& gate, const fg::Expr& up) { return fg::silu(gate) * up; });

struct GatedMlp : fg::nn::Module {
  fg::nn::Linear& in = add("in", fg::nn::Linear(2, 64));
  fg::nn::Linear& out = add("out", fg::nn::Linear(32, 1));

  fg::Tensor operator()(const fg::Tensor& x) const {
    const fg::Tensors halves = fg::chunk(in(x), 2, -1);  // views, which the kernel reads in place
    return out(swiglu(halves[0], halves[1]));
  }
};

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  GatedMlp model;
  model.to(device);
  fg::nn::AdamW optimizer(model.parameters(), {.lr = 0.01});

  fg::Tensor loss;
  for (int step = 0; step < 300; ++step) {
    const fg::Tensor x = fg::randn({64, 2}, {.device = device});
    loss = fg::mse_loss(model(x).squeeze(1), x[{fg::range(), 0}] * x[{fg::range(), 1}]);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  std::cout << "loss " << loss.item() << '\n';
  return loss.item() < 0.01 ? 0 : 1;
}
