// A training step of models that are written in plain ops. peers/zoo.py is PyTorch's side.
#include "bench.h"
#include "ported_models.h"
#include "zoo_models.h"

namespace flashgrad::bench {
namespace {

struct Task {
  nn::Sequential model;
  Tensor inputs, targets;  ///< float targets take the mean squared error, and classes the cross-entropy
};

/// For a model that takes a second tensor, such as a graph's edges.
template <class Model>
struct WithFixedInput : nn::Module {
  WithFixedInput(Model inner, Tensor value) : model(add("model", std::move(inner))), second(buffer("second", value)) {}
  Model& model;
  Tensor& second;
  Tensor operator()(const Tensor& x) const { return model(x, second); }
};

Task denoising(int64_t width, int64_t batch, int64_t side) {
  return {nn::Sequential(WithFixedInput(ported::UNet(width), randint(0, 1000, {batch}))), randn({batch, 3, side, side}),
          randn({batch, 3, side, side})};
}

/// The sentences' lengths are spread evenly from a quarter of the longest.
Task tagging(int64_t width, int64_t batch, int64_t time) {
  const Tensor is_word = arange(time) < linspace(time / 4., time, batch)[{range(), none}];
  return {nn::Sequential(ported::Tagger(5000, width, 17)), randint(1, 5000, {batch, time}) * is_word,
          where(is_word, randint(0, 17, {batch, time}), -100)};
}

Task on_graph(int64_t nodes) {
  return {nn::Sequential(WithFixedInput(ported::Gat(128, 8, 8, 7), randint(0, nodes, {2, 5 * nodes}))),
          randn({nodes, 128}), randint(0, 7, {nodes})};
}

template <class Block>
Task on_text(int64_t layers, int64_t width, int64_t batch, int64_t time, int64_t vocabulary, double cap = 0) {
  return {nn::Sequential(zoo::Language<Block>(layers, width, time, vocabulary, cap)),
          randint(0, vocabulary, {batch, time}), randint(0, vocabulary, {batch, time})};
}

Task on_images(nn::Sequential model, int64_t batch) {
  return {std::move(model), randn({batch, 3, 32, 32}), randint(0, 10, {batch})};
}

Task make_task(const std::string& name, bool is_large) {
  const auto size = [&](int64_t large, int64_t small) { return is_large ? large : small; };
  const int64_t layers = size(6, 2), width = size(512, 128), batch = size(32, 8), time = size(512, 128);
  const int64_t vocabulary = size(8192, 256);
  if (name == "llama") return on_text<zoo::LlamaBlock>(layers, width, batch, time, vocabulary);
  if (name == "speedrun") return on_text<zoo::SpeedrunBlock>(layers, width, batch, time, vocabulary, 30);
  if (name == "experts") return on_text<zoo::ExpertsBlock>(layers, width, batch, time, vocabulary);
  if (name == "gru") return on_text<zoo::GruBlock>(1, width, 4 * batch, 32, 256);
  if (name == "vit") return on_images(zoo::vit(layers, size(384, 128)), size(256, 16));
  if (name == "resnet") return on_images(zoo::resnet(size(64, 16)), size(256, 16));
  // Its scan saves every token's state, so a larger batch would not fit beside PyTorch's side, nor on a T4.
  if (name == "mamba") return on_text<zoo::MambaBlock>(layers, width, 8, time, vocabulary);
  if (name == "kan") return on_images(zoo::kan(layers, size(384, 128)), size(256, 16));
  if (name == "unet") return denoising(size(64, 32), size(128, 16), size(32, 16));
  if (name == "tagger") return tagging(size(256, 64), size(128, 32), 40);
  if (name == "gat") return on_graph(size(200000, 3000));
  throw Error("the models are llama, speedrun, experts, gru, vit, resnet, mamba, kan, unet, tagger and gat, not " +
              name);
}

/// The passes are the kernels that fusion could save: all but matmuls, attention and the optimizer.
void count_passes(Row& row, const std::string& prefix, const std::function<void()>& step) {
  const Profiler profiler;
  step();
  int64_t passes = 0;
  double bytes = 0;
  for (const ProfileEntry& entry : profiler.entries()) {
    if (entry.flops > 0 || entry.name.starts_with("adamw") || entry.name.starts_with("sum_of_squares")) continue;
    passes += entry.calls;
    bytes += entry.bytes;
  }
  row.insert(row.end(), {{prefix + "passes", passes}, {prefix + "mb", bytes / 1e6}});
}

/// Rounds with fusion and without alternate, so that a machine's changing load meets both alike.
void time_steps(Row& row, const std::function<void()>& step, const std::function<void()>& unfused_step,
                const Options& options) {
  const Device device = options.device;
  const auto peak_mib = [&](const std::function<void()>& work) {
    reset_peak_memory(device);
    work();
    return mib(memory_stats(device).peak_bytes);
  };
  // These compile, tune and record. As for the peer, the peak leaves that out.
  const double first_steps_s = seconds(device, step) + seconds(device, step);
  const double peak = peak_mib(step);
  for (int call = 0; call < 2; ++call) unfused_step();
  const double unfused_peak = peak_mib(unfused_step);

  std::vector<double> fused_ms, unfused_ms;
  for (int round = 0; round < options.rounds; ++round) {
    fused_ms.push_back(median_ms(device, step, options.steps, 1));
    unfused_ms.push_back(median_ms(device, unfused_step, options.steps, 1));
  }
  row.insert(row.end(), {{"step_ms", median(fused_ms)},
                         {"unfused_ms", median(unfused_ms)},
                         {"first_steps_s", first_steps_s},
                         {"peak_mib", peak},
                         {"unfused_peak_mib", unfused_peak}});
}

void measure(const std::string& model, const Options& options) {
  const Device device = options.device;
  const DType dtype = peer_dtype(device);
  Task task = make_task(model, device == cuda && !options.count && !options.small);
  task.model.to(device);
  const Tensor inputs = to(task.inputs, device), targets = to(task.targets, device);
  nn::AdamW optimizer(task.model.parameters(), {.lr = 1e-4, .max_grad_norm = 1});
  CapturedStep captured([&](const Tensor& x, const Tensor& y) {
    const Autocast autocast(dtype);
    optimizer.zero_grad();
    Tensor loss = is_floating(y.dtype()) ? mse_loss(task.model(x), y) : cross_entropy(task.model(x), y);
    backward(loss);
    optimizer.step();
    return loss;
  });
  Tensor last_loss;
  const auto step = [&] { last_loss = captured(inputs, targets); };
  const auto unfused_step = [&] {
    const Fusion off(false);
    step();
  };

  Row row = {{"model", model},
             {"device", gpt::describe_device(device)},
             {"dtype", name(dtype)},
             {"parameters", task.model.parameter_count()}};
  if (options.count) {
    step();  // The first one also makes the optimizer's state.
    count_passes(row, "", step);
    count_passes(row, "unfused_", unfused_step);
  } else {
    time_steps(row, step, unfused_step, options);
  }
  row.emplace_back("loss", last_loss.item());
  print(row, options.json);
  print_profile(options, step, options.count ? 1 : 20);
}

}  // namespace

void run_zoo(const Options& options) {
  for (const std::string& model : options.cases) {
    measure(model, options);
    empty_cache(options.device);
  }
}

}  // namespace flashgrad::bench
