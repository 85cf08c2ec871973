// A user's program as written against commit c43976d, with every header that it installed. It is built outside the
// project, against an installation, and takes a run's folder. It must keep working without a change.
#include <flashgrad/autograd/captured_step.h>
#include <flashgrad/autograd/engine.h>
#include <flashgrad/autograd/function.h>
#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/autograd/gradcheck.h>
#include <flashgrad/eigen.h>
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/hugging_face.h>
#include <flashgrad/gpt/metrics.h>
#include <flashgrad/gpt/model.h>
#include <flashgrad/gpt/model_config.h>
#include <flashgrad/gpt/presets.h>
#include <flashgrad/gpt/run.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/settings.h>
#include <flashgrad/gpt/text.h>
#include <flashgrad/gpt/tokenizer.h>
#include <flashgrad/gpt/trainer.h>
#include <flashgrad/kernels/attention_kernel.h>
#include <flashgrad/kernels/device.h>
#include <flashgrad/kernels/dtype.h>
#include <flashgrad/kernels/error.h>
#include <flashgrad/kernels/number.h>
#include <flashgrad/kernels/profiler.h>
#include <flashgrad/kernels/shape.h>
#include <flashgrad/nn/attention.h>
#include <flashgrad/nn/containers.h>
#include <flashgrad/nn/data_parallel.h>
#include <flashgrad/nn/distributed.h>
#include <flashgrad/nn/init.h>
#include <flashgrad/nn/layers.h>
#include <flashgrad/nn/module.h>
#include <flashgrad/nn/optimizer.h>
#include <flashgrad/nn/schedule.h>
#include <flashgrad/ops/arithmetic.h>
#include <flashgrad/ops/attention.h>
#include <flashgrad/ops/convolution.h>
#include <flashgrad/ops/creation.h>
#include <flashgrad/ops/expr.h>
#include <flashgrad/ops/fuse.h>
#include <flashgrad/ops/in_place.h>
#include <flashgrad/ops/indexing.h>
#include <flashgrad/ops/joining.h>
#include <flashgrad/ops/loss.h>
#include <flashgrad/ops/matmul.h>
#include <flashgrad/ops/normalization.h>
#include <flashgrad/ops/operand.h>
#include <flashgrad/ops/random.h>
#include <flashgrad/ops/reduction.h>
#include <flashgrad/ops/unary.h>
#include <flashgrad/ops/variants.h>
#include <flashgrad/ops/views.h>
#include <flashgrad/tensor/atomic_file.h>
#include <flashgrad/tensor/generator.h>
#include <flashgrad/tensor/safetensors.h>
#include <flashgrad/tensor/state_dict.h>
#include <flashgrad/tensor/tensor.h>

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
  static_assert(sizeof(fg::DType) == 1 && fg::cuda == fg::Device{1} &&
                fg::AttentionKernel{} == fg::AttentionKernel::automatic);
  const fg::Generator generator(1);
  const fg::Profiler profiler;
  const fg::Tensor x = fg::randn(fg::Shape{1, 2, 4, 4}, {fg::float64, fg::cpu, true}, generator);
  EXPECT(!profiler.entries().empty());
  EXPECT(fg::to_eigen<double>(fg::from_eigen(Eigen::Matrix2d::Identity())).trace() == 2);
  EXPECT(fg::sum(fg::add_(fg::full({2}, fg::Number(2)), fg::Operand(1))).item() == 6);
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
      {x}, {1e-6, 1e-7, 1e-5}));
}

struct Net : nn::Module {
  nn::SelfAttention& attend = add("attend", nn::SelfAttention(4, 2, {.kv_heads = 1}));
  nn::Sequential& rest = add("rest", nn::Sequential(nn::Linear(4, 8), nn::GELU(), nn::Linear(8, 1)));
  fg::Tensor& gain = parameter("gain", nn::init::ones_(fg::empty({1})));
};

void train_a_module() {
  fg::distributed::init();
  Net net;
  nn::AdamW optimizer(net.parameters(), {0.01, 0.9, 0.999, 1e-8, 0, 1});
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

  fg::save_safetensors("net.safetensors", {net.state_dict(), {{"by", "a user"}}});
  const fg::StateDict stored = fg::load_safetensors("net.safetensors", {fg::cpu, "", false}).tensors;
  EXPECT(Net().load_state_dict(stored).missing.empty());
}

/// Registered under a name that a later version also has.
struct Gated : gpt::LayerAttention {
  fg::Tensor& sharpness = parameter("sharpness", fg::ones({2, 1}));
  fg::Variant variant() const override {
    return {.score = [this](const fg::Expr& s, const fg::Position& p) { return s * fg::at(sharpness, p.head, 0); }};
  }
};
const bool registered =
    gpt::register_attention({"gated", {"", false, {}}, "a learned sharpness", [](const gpt::AttentionSite&) {
                               return std::make_unique<Gated>();
                             }});

void use_the_gpt_by_hand() {
  const gpt::ModelConfig config{5, 1, 2, 8, 4, gpt::Architecture::modern, false, 0, 0, "gated"};
  EXPECT(registered && config.matrix_elements() == (12 * 8 + 2 * 5) * 8);
  gpt::Gpt model(config);
  EXPECT(model.weights().contains("blocks.0.attention.sharpness") && gpt::padded_vocabulary(5) == 8);

  gpt::Settings settings = gpt::presets().front().settings;
  gpt::apply_overrides({{"batch", "2"}, {"optimizer", "muon"}}, settings);
  const fg::Tensor tokens = fg::arange(50) % 5;
  gpt::Trainer trainer(model, settings, tokens);
  EXPECT(trainer.step().item() > 0 && trainer.uncaptured_step().item() > 0 && trainer.lr() > 0);
  gpt::CheckpointInfo info{settings, gpt::Tokenizer(gpt::Text::from_string("abcde")), {.step = 2}};
  trainer.store_draws(info.progress);
  gpt::save_checkpoint("by_hand.safetensors", info, model, trainer.optimizer_state());
  trainer.restore(gpt::read_optimizer_state("by_hand.safetensors"), info.progress);

  gpt::Gpt copy =
      gpt::read_model("by_hand.safetensors", gpt::read_checkpoint_info("by_hand.safetensors").settings.model);
  copy.eval();
  EXPECT(gpt::evaluate(copy, tokens, {0, 0, fg::float32, 0, 1}).windows == gpt::count_windows(50, 4));
  const fg::NoGrad no_grad;
  const fg::Tensor ids = fg::tensor({0, 1, 2}, {1, 3});
  gpt::KvCache cache;
  EXPECT(fg::allclose(copy.next_logits(ids, &cache), fg::select(copy(ids), 1, 2), 1e-4, 1e-6));
  EXPECT(cache.length == 3 && cache.layers.at(0).shape() == fg::Shape{2, 1, 2, 4, 4});
  EXPECT(copy.attention_weights(ids).at(0).shape() == fg::Shape{1, 2, 3, 3});
}

void use_a_run(const std::filesystem::path& folder) {
  auto [model, tokenizer, settings, progress, path] = gpt::load_model(folder, {fg::cpu, gpt::Which::last});
  const gpt::Gpt& loaded = model;
  EXPECT(gpt::generate(loaded, tokenizer, "run", {.tokens = 20}).size() == 20);
  EXPECT(gpt::generate_ids(loaded, {0}, {3, 0}).size() == 3);
  EXPECT(std::ssize(gpt::read_metrics(folder)) == progress.step &&
         path == gpt::checkpoint_path(folder, gpt::Which::last));
  EXPECT(gpt::to_json(gpt::settings_from_json(gpt::to_json(settings))) == gpt::to_json(settings));
  gpt::export_hugging_face(loaded, tokenizer, "exported", {true});
  EXPECT(gpt::load_hugging_face("exported").model.config().width == loaded.config().width);

  fg::AtomicFile text("text.txt");
  text.write(gpt::generate(loaded, tokenizer, "", {.tokens = 200}));
  text.commit();
  struct Counter : gpt::RunObserver {
    int64_t steps = 0;
    void stepped(const gpt::Metric& metric, int64_t /*steps*/) override { steps = metric.step; }
  } counter;
  const gpt::RunOptions options{"tuned", {"text.txt"}, {}, {{"steps", "2"}, {"device", "cpu"}}, false, true, folder};
  EXPECT(gpt::train(options, counter).outcome == gpt::RunResult::finished && counter.steps == 2);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  use_tensors_and_ops();
  train_a_module();
  use_the_gpt_by_hand();
  use_a_run(argv[1]);
}
