// An encoder-decoder transformer learns to reverse strings of different lengths.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;
namespace nn = fg::nn;
using fg::none, fg::range;

namespace {

constexpr int64_t max_length = 6;
constexpr int64_t width = 32;
constexpr int64_t heads = 4;
constexpr int64_t pad_id = 0;  // pads a string, and starts the decoder; 1 to 26 are the letters
constexpr int64_t vocabulary = 27;

// With `decoder`, it sees only earlier positions, and also attends to the encoder's output.
struct Block : nn::Module {
  explicit Block(bool decoder)
      : self(add("self", nn::SelfAttention(width, heads, {.causal = decoder}))),
        cross(decoder ? &add("cross", nn::CrossAttention(width, heads)) : nullptr) {}

  nn::SelfAttention& self;
  nn::CrossAttention* cross;
  nn::Sequential& mlp =
      add("mlp", nn::Sequential(nn::Linear(width, 2 * width), nn::GELU(), nn::Linear(2 * width, width)));

  fg::Tensor operator()(fg::Tensor x, const fg::Variant& source_mask, const fg::Tensor& memory = {}) const {
    x = x + self(fg::layer_norm(x), cross ? fg::Variant() : source_mask);
    if (cross) x = x + (*cross)(fg::layer_norm(x), memory, source_mask);
    return x + mlp(fg::layer_norm(x));
  }
};

struct Transformer : nn::Module {
  nn::Embedding& letters = add("letters", nn::Embedding(vocabulary, width));
  fg::Tensor& positions = parameter("positions", fg::randn({max_length, width}));
  Block& encoder = add("encoder", Block(false));
  Block& decoder = add("decoder", Block(true));
  nn::Linear& head = add("head", nn::Linear(width, vocabulary));

  fg::Tensor embed(const fg::Tensor& ids) const { return letters(ids) + positions[range(ids.size(1))]; }

  // The logits of the letter that follows each position of `prefix`.
  fg::Tensor operator()(const fg::Tensor& source, const fg::Tensor& prefix) const {
    const fg::Variant mask = fg::variants::key_padding(source != pad_id);
    const fg::Tensor memory = fg::layer_norm(encoder(embed(source), mask));
    return head(fg::layer_norm(decoder(embed(prefix), mask, memory)));
  }
};

struct Batch {
  fg::Tensor source;  // both are [count, max_length], with padding at the end
  fg::Tensor target;
};

Batch draw_strings(int64_t count, fg::Device device) {
  const fg::TensorOptions on_device = {.device = device};
  const fg::Tensor mirror =
      fg::randint(1, max_length + 1, {count, 1}, on_device) - 1 - fg::arange(max_length, on_device);
  const fg::Tensor letters = fg::randint(1, vocabulary, {count, max_length}, on_device);
  return {fg::masked_fill(letters, mirror < 0, pad_id),
          fg::masked_fill(fg::gather(letters, 1, fg::clamp(mirror, 0)), mirror < 0, pad_id)};
}

// Greedy decoding, one letter at a time.
fg::Tensor translate(const Transformer& model, const fg::Tensor& source) {
  const fg::NoGrad no_grad;
  fg::Tensor prefix = fg::full({source.size(0), 1}, pad_id, fg::like(source));
  for (int64_t i = 0; i < max_length; ++i) {
    prefix = fg::cat({prefix, model(source, prefix)[{range(), -1, none}].argmax(-1)}, 1);
  }
  return prefix[{range(), range(1, none)}];
}

std::string spell(const fg::Tensor& strings, int64_t row) {
  std::string text;
  for (const int id : strings[row].to_vector<int>()) {
    if (id != pad_id) text += static_cast<char>('a' + id - 1);
  }
  return text;
}

}  // namespace

int main() {
  const fg::Device device = fg::best_device();
  Transformer model;
  model.to(device);

  constexpr int steps = 600;
  nn::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 1});
  optimizer.set_schedule(nn::cosine_schedule({.steps = steps, .warmup = 20}));
  for (int step = 1; step <= steps; ++step) {
    const auto [source, target] = draw_strings(32, device);
    const fg::Tensor shifted = fg::pad(target, {1, -1}, pad_id);
    optimizer.zero_grad();
    const fg::Tensor loss = fg::cross_entropy(model(source, shifted), target);
    loss.backward();
    optimizer.step();
    if (step % 100 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  const auto [source, target] = draw_strings(200, device);
  const fg::Tensor answers = translate(model, source);
  for (int64_t row = 0; row < 4; ++row) std::cout << spell(source, row) << " -> " << spell(answers, row) << '\n';
  const double accuracy = fg::all(answers == target, 1).sum().item() / 200;
  std::cout << "new strings reversed exactly: " << accuracy << '\n';
  return accuracy > 0.95 ? 0 : 1;
}
