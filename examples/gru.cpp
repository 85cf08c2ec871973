// A recurrent character model, a GRU written in plain ops, learns a text and recites it.
#include <flashgrad/flashgrad.h>

#include <iostream>
#include <string_view>

namespace fg = flashgrad;
namespace nn = fg::nn;

namespace {

constexpr std::string_view text = "one gate keeps the past, and another gate lets the rest fade.";
constexpr int64_t vocabulary = 128;
constexpr int64_t width = 48;

struct GruCell : nn::Module {
  // Each gives three parts: for the reset gate, the update gate and the candidate state.
  nn::Linear& from_input = add("from_input", nn::Linear(width, 3 * width));
  nn::Linear& from_state = add("from_state", nn::Linear(width, 3 * width));

  fg::Tensor operator()(const fg::Tensor& input, const fg::Tensor& state) const {
    const fg::Tensors x = fg::chunk(from_input(input), 3, -1);
    const fg::Tensors h = fg::chunk(from_state(state), 3, -1);
    const fg::Tensor reset = fg::sigmoid(x[0] + h[0]);
    const fg::Tensor update = fg::sigmoid(x[1] + h[1]);
    const fg::Tensor candidate = fg::tanh(x[2] + reset * h[2]);
    return fg::lerp(candidate, state, update);
  }
};

struct CharacterModel : nn::Module {
  nn::Embedding& characters = add("characters", nn::Embedding(vocabulary, width));
  GruCell& cell = add("cell", GruCell());
  nn::Linear& head = add("head", nn::Linear(width, vocabulary));

  // From ids [batch, time] to logits [batch, time, vocabulary]. An undefined `state` starts from zeros.
  fg::Tensor operator()(const fg::Tensor& ids, fg::Tensor& state) const {
    fg::Tensors states;
    for (const fg::Tensor& input : fg::unbind(characters(ids), 1)) {
      state = cell(input, state.defined() ? state : fg::zeros_like(input));
      states.push_back(state);
    }
    return head(fg::stack(states, 1));
  }
};

// A batch of one.
fg::Tensor encode(std::string_view characters, fg::Device device) {
  return fg::tensor(std::vector<int64_t>(characters.begin(), characters.end()), {1, -1}, {.device = device});
}

std::string recite(const CharacterModel& model, std::string written, fg::Device device) {
  const fg::NoGrad no_grad;
  fg::Tensor state;
  fg::Tensor ids = encode(written, device);
  while (written.size() < text.size()) {
    ids = fg::argmax(fg::slice(model(ids, state), 1, -1), -1);
    written += static_cast<char>(ids.item<int>());
  }
  return written;
}

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  CharacterModel model;
  model.to(device);

  const fg::Tensor ids = encode(text, device);
  nn::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 1});
  for (int step = 1; step <= 160; ++step) {
    fg::Tensor state;
    optimizer.zero_grad();
    const fg::Tensor loss = fg::cross_entropy(model(fg::slice(ids, 1, 0, -1), state), fg::slice(ids, 1, 1));
    fg::backward(loss);
    optimizer.step();
    if (step % 20 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  // Only a model that remembers can tell what follows each "gate" and each "the".
  const std::string recited = recite(model, "o", device);
  std::cout << recited << '\n';
  return recited == text ? 0 : 1;
}
