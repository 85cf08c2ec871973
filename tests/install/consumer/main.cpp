// A user's program that follows the user docs of commit dfe003d, and uses nothing that they do not show. It is built
// outside the project, against an installation, and takes a run's folder. A change that it needs is one that users must
// make too.
#include <flashgrad/eigen.h>
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/command_line.h>
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/language_model.h>
#include <flashgrad/gpt/model.h>
#include <flashgrad/gpt/run.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/trainer.h>

#include <stdexcept>

namespace fg = flashgrad;
namespace nn = fg::nn;
namespace gpt = fg::gpt;

namespace {

void expect(bool holds, unsigned line) {
  if (!holds) throw std::logic_error("line " + std::to_string(line) + " no longer holds");
}
#define EXPECT(...) expect(static_cast<bool>(__VA_ARGS__), __LINE__)

void use_tensors_and_ops() {
  const fg::Generator generator(1);
  const fg::Profiler profiler;
  const fg::Tensor x = fg::randn(fg::Shape{1, 2, 4, 4}, {.dtype = fg::float64, .requires_grad = true}, generator);
  EXPECT(!profiler.entries().empty());
  EXPECT(fg::to_eigen(fg::from_eigen(Eigen::Matrix2f::Identity())).trace() == 2);
  EXPECT(fg::sum(fg::add_(fg::full({2}, 2), 1)).item() == 6);
  EXPECT(fg::avg_pool2d(fg::conv2d(x, fg::ones({1, 2, 1, 1}, fg::like(x))), 2).numel() == 4);
  EXPECT(fg::allclose(fg::tril(fg::cat({fg::eye(2), fg::eye(2)}, 1)), fg::pad(fg::eye(2), {0, 2})));

  const auto cube = fg::fuse([](const fg::Expr& a) { return a * a * a; });
  const auto doubled = [](const fg::Tensor& a) {
    return fg::custom_op(
        "doubled", {a}, [&] { return a * 2; }, [](const fg::Backward& b) { return fg::Tensors{b.grad() * 2}; });
  };
  const fg::Variant variant = fg::variants::alibi(2) & fg::variants::sliding_window(3);
  EXPECT(fg::gradcheck(
      [&](const fg::Tensors& in) {
        const fg::Tensor& a = in[0];
        const fg::Tensor attended = fg::attention(a, cube(a), doubled(a), {.variant = variant, .causal = true});
        return fg::mse_loss(fg::layer_norm(fg::matmul(attended, fg::transpose(a))), fg::tanh(a));
      },
      {x}, {.eps = 1e-6, .rtol = 1e-5}));
}

struct Net : nn::Module {
  nn::SelfAttention& attend = add("attend", nn::SelfAttention(4, 2, {.kv_heads = 1}));
  nn::Sequential& rest = add("rest", nn::Sequential(nn::Linear(4, 8), nn::GELU(), nn::Linear(8, 1)));
  fg::Tensor& gain = parameter("gain", nn::init::ones_(fg::empty({1})));
};

void train_a_module() {
  fg::distributed::init();
  Net net;
  nn::AdamW optimizer(net.parameters(), {.lr = 0.01, .weight_decay = 0, .max_grad_norm = 1});
  optimizer.set_schedule(nn::cosine_schedule({.steps = 30}));
  nn::DataParallel replicas(net.parameters());
  fg::CapturedStep step([&](const fg::Tensor& x) {
    optimizer.zero_grad();
    fg::Tensor loss = fg::mean(fg::square(net.rest(net.attend(x)) * net.gain - 1));
    replicas.backward(loss);
    optimizer.step();
    return loss;
  });
  const fg::Tensor x = fg::randn({2, 3, 4});
  const double first = step(x).item();
  for (int i = 0; i < 20; ++i) step(x);
  EXPECT(step(x).item() < first);

  fg::save_safetensors("net.safetensors", {.tensors = net.state_dict(), .metadata = {{"by", "a user"}}});
  Net restored;
  restored.load_state_dict(fg::load_safetensors("net.safetensors", {.device = fg::cpu}).tensors);
  EXPECT(fg::allclose(restored.gain, net.gain));
}

/// Registered under the name of one of the library's own.
struct Gated : gpt::LayerAttention {
  explicit Gated(const gpt::AttentionSite& site)
      : gate(add("gate", nn::Linear(site.config.width, site.config.width, {.bias = false}))),
        heat(site.config.setting<double>("heat")) {}
  nn::Linear& gate;
  double heat;

  fg::Variant variant() const override {
    return {.score = [heat = heat](const fg::Expr& score, const fg::Position&) { return score / heat; }};
  }
  fg::Tensor attend(const gpt::AttentionInput& in) const override {
    return LayerAttention::attend(in) * fg::sigmoid(gate(in.x));
  }
  gpt::Role role(const fg::Tensor& /*parameter*/) const override { return {gpt::Role::matrix}; }
};
const bool has_gated = gpt::register_attention({
    .name = "gated",
    .make = [](const gpt::AttentionSite& site) { return std::make_unique<Gated>(site); },
    .settings = {{.name = "heat", .help = "divides the scores", .by_default = 2.0, .least = 0.1}},
});

void use_a_run(const std::filesystem::path& folder) {
  const gpt::LoadedModel loaded = gpt::load_model(folder, {.device = fg::cpu});
  std::string streamed;
  const std::string text = gpt::generate(loaded.model, loaded.tokenizer, "run",
                                         {.tokens = 200, .temperature = 0.8, .stop = {"never written"}, .seed = 1},
                                         [&](std::string_view piece) { return !(streamed += piece).empty(); });
  EXPECT(text.size() == 200 && streamed == text);
  EXPECT(gpt::generate_ids(loaded.model, {0}, {.tokens = 3}).size() == 3);
  EXPECT(gpt::evaluate(loaded.model, fg::arange(50) % 5).loss > 0);

  const fg::NoGrad no_grad;
  const fg::Tensor ids = fg::tensor({0, 1, 2}, {1, 3});
  gpt::KvCache cache;
  EXPECT(fg::allclose(loaded.model.next_logits(ids, &cache), fg::select(loaded.model.logits(ids), 1, 2), 1e-4, 1e-6));

  fg::AtomicFile file("text.txt");
  file.write(text);
  file.commit();
}

void fine_tune(const std::filesystem::path& folder) {
  struct Counter : gpt::RunObserver {
    int64_t steps = 0;
    void stepped(const gpt::Metric& /*metric*/, int64_t /*steps*/) override { ++steps; }
  } counter;
  gpt::train({.folder = "tuned",
              .data = {"text.txt"},
              .overrides = {{"steps", "2"}, {"device", "cpu"}, {"attention", "gated"}, {"heat", "3"}},
              .init_from = folder},
             counter);
  EXPECT(has_gated && counter.steps == 2);
  EXPECT(gpt::load_any_model("tuned").model->config().setting<double>("heat") == 3);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  use_tensors_and_ops();
  train_a_module();
  use_a_run(argv[1]);
  fine_tune(argv[1]);
}
