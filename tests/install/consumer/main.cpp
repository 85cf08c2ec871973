// A user's program, built outside the project against an installation.
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/sampler.h>

namespace fg = flashgrad;

int main(int argc, char** argv) {
  auto x = fg::ones({3});
  x.set_requires_grad(true);
  fg::backward(fg::sum(x * x));
  if (argc != 2 || fg::sum(x.grad()).item<float>() != 6) return 1;

  const fg::gpt::LoadedModel loaded = fg::gpt::load_model(argv[1]);
  return fg::gpt::generate(loaded.model, loaded.tokenizer, "run", {.tokens = 20}).size() == 20 ? 0 : 1;
}
