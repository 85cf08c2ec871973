// A recurrent character model learns a text and recites it.
#include <flashgrad/flashgrad.h>

#include <iostream>
#include <string_view>

namespace fg = flashgrad;
namespace nn = fg::nn;
using fg::none, fg::range;

namespace {

constexpr std::string_view text = "one gate keeps the past, and another gate lets the rest fade.";
constexpr int64_t vocabulary = 128;
constexpr int64_t width = 48;

struct CharacterModel : nn::Module {
  nn::Embedding& characters = add("characters", nn::Embedding(vocabulary, width));
  nn::GRU& gru = add("gru", nn::GRU(width, width));
  nn::Linear& head = add("head", nn::Linear(width, vocabulary));

  // From ids [batch, time] to logits [batch, time, vocabulary]. An undefined `state` starts from zeros.
  fg::Tensor operator()(const fg::Tensor& ids, fg::Tensor& state) const {
    const auto [output, last] = gru(characters(ids), {.h = state});
    state = last;
    return head(output);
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
    ids = model(ids, state)[{range(), range(-1, none)}].argmax(-1);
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
    const fg::Tensor loss =
        fg::cross_entropy(model(ids[{range(), range(0, -1)}], state), ids[{range(), range(1, none)}]);
    loss.backward();
    optimizer.step();
    if (step % 20 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  // Only a model that remembers can tell what follows each "gate" and each "the".
  const std::string recited = recite(model, "o", device);
  std::cout << recited << '\n';
  return recited == text ? 0 : 1;
}
