// own-gpt: every command of flashgrad-gpt, plus the models and the optimizer that this folder registers. The other
// files replace one part each. This one defines a whole model: `--architecture own` is a stack of GRUs.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace nn = fg::nn;
namespace gpt = fg::gpt;

struct GruLayer : nn::Module {
  GruLayer(int64_t width, int64_t size)
      : norm(add("norm", nn::LayerNorm(width))),
        from_input(add("from_input", nn::Linear(width, 3 * size))),
        from_state(add("from_state", nn::Linear(size, 3 * size))),
        out(add("out", nn::Linear(size, width))) {}
  nn::LayerNorm& norm;
  nn::Linear &from_input, &from_state, &out;

  // x is [batch, time, width]. An undefined `state` starts from zeros.
  fg::Tensor operator()(const fg::Tensor& x, fg::Tensor& state) const {
    fg::Tensors states;
    for (const fg::Tensor& step : fg::unbind(from_input(norm(x)), 1)) {
      const fg::Tensors input = fg::chunk(step, 3, -1);
      if (!state.defined()) state = fg::zeros_like(input[0]);
      const fg::Tensors past = fg::chunk(from_state(state), 3, -1);
      const fg::Tensor candidate = fg::tanh(input[0] + fg::sigmoid(input[1] + past[1]) * past[0]);
      state = states.emplace_back(fg::lerp(candidate, state, fg::sigmoid(input[2] + past[2])));
    }
    return out(fg::stack(states, 1));
  }
};

struct Own : gpt::LanguageModel {
  using LanguageModel::LanguageModel;
  int64_t width = config().width;
  nn::Embedding& tokens = add("tokens", nn::Embedding(config().vocabulary, width));
  nn::ModuleList<GruLayer>& layers = add("layers", nn::ModuleList<GruLayer>(config().layers, [&](int64_t) {
                                           return GruLayer(width, width * config().setting<int64_t>("expansion"));
                                         }));
  nn::LayerNorm& norm = add("norm", nn::LayerNorm(width));
  nn::Linear& head = add("head", nn::Linear(width, config().vocabulary));

  fg::Tensor run(const fg::Tensor& ids, gpt::KvCache& cache) const {
    if (cache.length == 0) cache.layers.assign(layers.size(), {});
    cache.length += ids.size(1);
    fg::Tensor x = tokens(ids);
    for (int64_t i = 0; i < layers.size(); ++i) {
      x = x + fg::dropout(layers[i](x, cache.layers[i]), config().dropout, training());
    }
    return head(norm(x));
  }

  // The only function that a model must override.
  fg::Tensor logits(const fg::Tensor& ids) const override {
    gpt::KvCache fresh;
    return run(ids, fresh);
  }
  // Optional: sampling then keeps the hidden states, instead of rerunning the whole sequence for each token.
  fg::Tensor next_logits(const fg::Tensor& ids, gpt::KvCache* cache) const override {
    return (cache != nullptr ? run(ids, *cache) : logits(ids))[{fg::range(), -1}];
  }
};

int main(int argc, char** argv) {
  gpt::register_model({
      .name = "own",
      .help = "a stack of GRUs",
      .settings = {{.name = "expansion", .help = "hidden size / width", .by_default = 1, .least = 1, .most = 16}},
      .make = [](const gpt::ModelConfig& config) { return std::make_unique<Own>(config); },
  });
  return gpt::command_line(argc, argv);
}
