// A training step of models other than the GPT. peers/models.py has the same ones.
#include <flashgrad/kernels/profiler.h>

#include <iostream>

#include "bench.h"

namespace flashgrad::bench {
namespace {

nn::Sequential convolution(int64_t in, int64_t out, int64_t size, int64_t stride) {
  return nn::Sequential(nn::Conv2d(in, out, size, {.stride = stride, .padding = size / 2, .bias = false}),
                        nn::BatchNorm(out));
}

struct Residual : nn::Module {
  Residual(int64_t in, int64_t out, int64_t stride)
      : first(add("first", convolution(in, out, 3, stride))),
        second(add("second", convolution(out, out, 3, 1))),
        skip(add("skip", stride == 1 ? nn::Sequential() : convolution(in, out, 1, stride))) {}
  Tensor operator()(const Tensor& x) const { return relu(second(relu(first(x))) + skip(x)); }

  nn::Sequential &first, &second, &skip;
};

/// As in examples/gru.cpp.
struct Gru : nn::Module {
  static constexpr int64_t width = 48;
  nn::Embedding& characters = add("characters", nn::Embedding(128, width));
  nn::Linear& from_input = add("from_input", nn::Linear(width, 3 * width));
  nn::Linear& from_state = add("from_state", nn::Linear(width, 3 * width));
  nn::Linear& head = add("head", nn::Linear(width, 128));

  Tensor operator()(const Tensor& ids) const {
    Tensors states;
    for (const Tensor& input : unbind(characters(ids), 1)) {
      const Tensor state = states.empty() ? zeros_like(input) : states.back();
      const Tensors x = chunk(from_input(input), 3, -1), h = chunk(from_state(state), 3, -1);
      states.push_back(lerp(tanh(x[2] + sigmoid(x[0] + h[0]) * h[2]), state, sigmoid(x[1] + h[1])));
    }
    return head(stack(states, 1));
  }
};

template <class Model>
void time_model(const std::string& name, Model model, const Tensor& input, const Tensor& targets,
                const Arguments& arguments) {
  model.to(arguments.device);
  nn::AdamW optimizer(model.parameters(), {.max_grad_norm = 1});
  const auto step = [&] {
    optimizer.zero_grad();
    backward(cross_entropy(model(input), targets));
    optimizer.step();
  };
  Row()
      .text("model", name)
      .number("parameters", static_cast<double>(model.parameter_count()))
      .number("step_ms", median_ms(arguments.device, step, 5, 5), 3)
      .print(arguments);
  if (!arguments.flags.contains("profile")) return;
  const Profiler profiler;
  step();
  std::cerr << profiler.table() << '\n';
}

void run(const Arguments& arguments) {
  const TensorOptions there = {.device = arguments.device};
  const auto pooled = [](const Tensor& x) { return mean(x, {2, 3}); };
  time_model("resnet",
             nn::Sequential(convolution(1, 16, 3, 1), nn::ReLU(), Residual(16, 16, 1), Residual(16, 32, 2),
                            Residual(32, 64, 2), pooled, nn::Linear(64, 10)),
             randn({64, 1, 28, 28}, there), randint(0, 10, {64}, there), arguments);
  time_model("gru", Gru(), randint(0, 128, {1, 60}, there), randint(0, 128, {1, 60}, there), arguments);
}

const bool registered = register_benchmark({
    .name = "models",
    .help = "A training step of a small ResNet and of a GRU, in float32",
    .flags = {{"profile", "Then print each op's time"}},
    .run = run,
});

}  // namespace
}  // namespace flashgrad::bench
