// The model and its training step.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/gpt/evaluation.h>

#include "models.h"

namespace flashgrad::test {
namespace {

using gpt::Architecture;
using gpt::Gpt;

StateDict from_pytorch(const std::string& prefix) {
  StateDict section;
  for (const auto& [name, tensor] : load_safetensors(fixture("small_gpt.safetensors"), {.prefix = prefix}).tensors) {
    section[name.substr(prefix.size())] = tensor;
  }
  return section;
}

FG_DEVICE_SUITE(Model);

TEST_P(Model, DrawsASeedsWeightsAfterOneDrawForEachOfItsLayersTensors) {
  const gpt::ModelConfig config = settings_for({{"architecture", "gpt2"}, {"bias", "true"}, {"layers", "2"}}).model;
  manual_seed(3);
  const Gpt model(config, device());
  // Two embeddings, and in each block four matrices with their biases.
  default_generator().set_state({.seed = 3, .draws = 2 + 2 * 8});
  for (const std::string name : {"tokens.weight", "positions.weight", "blocks.0.qkv.weight"}) {
    const Tensor weight = model.weights().at(name);
    EXPECT_TRUE(same(weight, nn::init::normal_(empty(weight.shape(), {.device = device()}), 0, 0.02))) << name;
  }
}

TEST_P(Model, HasTheLossAndGradientsOfItsLogitsWithALargeVocabulary) {
  for (const Architecture architecture : {Architecture::gpt2, Architecture::modern}) {
    gpt::ModelConfig config = settings_for({{"architecture", name(architecture)}}).model;
    config.vocabulary = 1030;
    const Gpt model = noisy_model(config, device(), float64);
    const Tensor ids = randint(0, config.vocabulary, {2, 3}, {.device = device()});
    const Tensor targets = flip(ids, 1);
    for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
      const auto results = [&](const Tensor& loss) {
        Tensors all = grad({sum(square(loss))}, model.parameters());
        all.push_back(loss);
        return all;
      };
      const Tensors actual = results(model.loss(ids, targets, reduction));
      const Tensors expected = results(cross_entropy(model(ids), targets, {.reduction = reduction}));
      for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i], 1e-10)) << i;
    }
  }
}

TEST_P(Model, MatchesPyTorchInFloat64) {
  const Tensor sequences = to(from_pytorch("").at("windows"), device());
  for (const Architecture architecture : {Architecture::gpt2, Architecture::modern}) {  // store/ checks Llamas
    SCOPED_TRACE(name(architecture));
    const std::string prefix = std::string(name(architecture)) + ".";
    const gpt::Settings settings = settings_for({{"architecture", name(architecture)},
                                                 {"bias", architecture == Architecture::gpt2 ? "true" : "false"},
                                                 {"layers", "2"},
                                                 {"width", "8"},
                                                 {"context", "6"},
                                                 {"warmup", "3"},
                                                 {"lr", "0.01"},
                                                 {"muon-lr", "0.03"},
                                                 {"muon-momentum", "0.9"},
                                                 {"muon-iterations", "5"},
                                                 {"clip", "1"},
                                                 {"dtype", "float64"}});
    Gpt model(settings.model, from_pytorch(prefix + "weights."), device());
    EXPECT_TRUE(close(model(slice(sequences, 1, 0, -1)), from_pytorch(prefix).at("logits"), 1e-9));

    backward(model.loss(slice(sequences, 1, 0, -1), slice(sequences, 1, 1)));
    const StateDict grads = from_pytorch(prefix + "grads.");
    EXPECT_EQ(model.named_parameters().size(), grads.size());
    for (const auto& [name, parameter] : model.named_parameters()) {
      const int64_t rows = grads.at(name).size(0);
      EXPECT_TRUE(close(slice(parameter.grad(), 0, 0, rows), grads.at(name), 1e-9)) << name;
      EXPECT_EQ(sum(abs(slice(parameter.grad(), 0, rows))).item(), 0) << "the padding of " << name;
    }

    // A text of one sequence leaves the trainer no choice of batch.
    gpt::Trainer trainer(model, settings, select(sequences, 0, 0));
    EXPECT_TRUE(close(step_losses(trainer, 10), from_pytorch(prefix).at("losses"), 1e-9));
  }
}

TEST_P(Model, CapturedStepsEqualUncapturedOnesWithDropoutAndASchedule) {
  set_deterministic(true);
  for (const Architecture architecture : architectures) {
    const gpt::Settings settings =
        settings_for({{"architecture", name(architecture)}, {"dropout", "0.2"}, {"warmup", "2"}, {"steps", "5"}});
    Gpt model = noisy_model(settings.model, device(), float32);
    gpt::Trainer captured(model, settings, counting_text());
    const Tensor losses = step_losses(captured, 5);

    Gpt reference = noisy_model(settings.model, device(), float32);
    gpt::Trainer plain(reference, settings, counting_text());
    for (int step = 0; step < 5; ++step) EXPECT_TRUE(same(select(losses, 0, step), plain.uncaptured_step())) << step;
  }
}

TEST_P(Model, SavingMemoryChangesNoLoss) {
  const auto train = [](gpt::Overrides changes) {
    changes.insert({{"layers", "2"}, {"batch", "5"}, {"dtype", "float64"}});
    const gpt::Settings settings = settings_for(changes);
    Gpt model = noisy_model(settings.model, device(), float64);
    gpt::Trainer trainer(model, settings, counting_text());
    return step_losses(trainer, 4);
  };
  EXPECT_TRUE(close(train({{"accumulate", "3"}}), train({}), 1e-10));
  EXPECT_TRUE(
      close(train({{"checkpoint-activations", "true"}, {"dropout", "0.3"}}), train({{"dropout", "0.3"}}), 1e-10));
}

TEST(Memory, AccumulationAndCheckpointingLowerThePeak) {
  const auto peak = [](gpt::Overrides changes) {
    changes.insert({{"layers", "8"}, {"context", "64"}, {"batch", "8"}});
    const gpt::Settings settings = settings_for(changes);
    reset_peak_memory(cpu);
    Gpt model(settings.model);
    gpt::Trainer(model, settings, counting_text()).step();
    return memory_stats(cpu).peak_bytes;
  };
  const int64_t plain = peak({});
  EXPECT_LT(peak({{"accumulate", "4"}}), plain / 2);
  EXPECT_LT(peak({{"checkpoint-activations", "true"}}), plain / 2);
}

TEST(Memory, IsFlatOverTenThousandSteps) {
  const gpt::Settings settings =
      settings_for({{"preset", "tiny"}, {"width", "4"}, {"context", "2"}, {"batch", "1"}, {"dropout", "0.1"}});
  Gpt model(settings.model);
  gpt::Trainer trainer(model, settings, counting_text());
  for (int step = 0; step < 10; ++step) trainer.step();
  const MemoryStats early = memory_stats(cpu);
  for (int step = 0; step < (sanitized ? 20 : 10000); ++step) trainer.step();
  EXPECT_EQ(memory_stats(cpu).used_bytes, early.used_bytes);
  EXPECT_LE(memory_stats(cpu).reserved_bytes, early.reserved_bytes);
}

TEST_P(Model, TheCacheChangesNoLogit) {
  for (const Architecture architecture : architectures) {
    expect_cache_changes_nothing(
        noisy_model(settings_for({{"architecture", name(architecture)}, {"layers", "2"}}).model, device(), float64));
  }
}

TEST_P(Model, SharedKeysAndValuesAreThoseHeadsRepeated) {
  for (const Architecture architecture : architectures) {
    const gpt::Overrides shape = {{"architecture", name(architecture)}, {"heads", "4"}, {"optimizer", "muon"}};
    gpt::Settings settings = settings_for(shape);
    settings.model.kv_heads = 2;
    Gpt model = noisy_model(settings.model, device(), float64);
    StateDict weights = model.weights();
    double matrices = 0;
    for (const auto& [name, weight] : weights) matrices += weight.dim() == 2 ? weight.numel() : 0;
    EXPECT_EQ(gpt::model_size(settings.model).parameters, matrices);

    Tensor& qkv = weights.at("blocks.0.qkv.weight");
    qkv =
        cat({slice(qkv, 0, 0, 16), reshape(repeat_interleave(reshape(slice(qkv, 0, 16), {4, 4, 16}), 2, 0), {32, 16})});
    const Tensor ids = randint(0, vocabulary, {2, 8}, {.device = device()});
    EXPECT_TRUE(close(model(ids), Gpt(settings_for(shape).model, weights, device())(ids), 1e-10));
    expect_cache_changes_nothing(noisy_model(settings.model, device(), float64));

    // A text of one sequence gives each step the same batch.
    gpt::Trainer trainer(model, settings, slice(counting_text(), 0, 0, 9));
    const Tensor losses = step_losses(trainer, 3);
    EXPECT_LT(select(losses, 0, 2).item(), select(losses, 0, 0).item());
  }
}

TEST(Variants, EachChangesTheLogitsStaysCausalAndWorksWithTheCache) {
  const Tensor ids = randint(0, vocabulary, {1, 8});
  for (const std::string attention : {"alibi", "softcap:1", "window:3", "relative:4"}) {
    SCOPED_TRACE(attention);
    const gpt::ModelConfig config = settings_for({{"attention", attention}}).model;
    const Gpt model = noisy_model(config, cpu, float64);
    StateDict shared = model.weights();
    shared.erase("blocks.0.attention.bias");
    EXPECT_FALSE(close(model(ids), Gpt(settings_for({}).model, shared)(ids), 1e-3));

    const Tensor weights = model.attention_weights(ids).at(0);
    EXPECT_TRUE(close(sum(weights, -1), ones({1, 2, 8}), 1e-12));
    EXPECT_TRUE(same(weights, tril(weights)));
    EXPECT_EQ(static_cast<bool>(same(weights, triu(weights, -2))), attention == "window:3");
    expect_cache_changes_nothing(noisy_model(config, cpu, float64));
  }
}

TEST(Evaluation, IsTheMeanOverNonOverlappingSequences) {
  Gpt model = noisy_model(settings_for({{"dropout", "0.2"}}).model, cpu, float64);
  const Tensor text = slice(counting_text(), 0, 0, 56);
  EXPECT_TRUE(throws([&] { gpt::evaluate(model, text); }, {"training mode"}));
  model.eval();
  const Tensor sequences = to(unfold(text, 0, 9, 8), int64);
  const auto loss_of = [&](const Tensor& rows) { return model.loss(slice(rows, 1, 0, 8), slice(rows, 1, 1)).item(); };

  const gpt::Evaluation all = gpt::evaluate(model, text, {.batch = 4});
  EXPECT_EQ(all.windows, 6);
  EXPECT_NEAR(all.loss, loss_of(sequences), 1e-12);
  EXPECT_EQ(gpt::evaluate(model, text, {.batch = 4}).loss, all.loss);
  EXPECT_NEAR(gpt::evaluate(model, text, {.max_windows = 3}).loss, loss_of(slice(sequences, 0, 0, 6, 2)), 1e-12);
  EXPECT_NEAR(gpt::evaluate(model, text, {.part = 1, .parts = 2}).loss, loss_of(slice(sequences, 0, 3)), 1e-12);
}

// bfloat16 keeps 8 bits, so one rounding is off by up to 0.4%, and a gradient has passed through a few dozen.
void expect_bfloat16_follows_the_cpu(Architecture architecture, const std::string& kernel) {
  const gpt::Settings settings = settings_for({{"architecture", name(architecture)},
                                               {"width", "64"},
                                               {"heads", "1"},
                                               {"context", "40"},
                                               {"batch", "2"},
                                               {"dropout", "0.1"},
                                               {"warmup", "0"},
                                               {"optimizer", "adamw"},
                                               {"lr", "0.003"},
                                               {"dtype", "float32"}});
  gpt::Settings low = settings;
  low.dtype = "bfloat16";
  low.attention_kernel = kernel;
  Gpt reference = noisy_model(settings.model, cpu, float32, 0.1);
  Gpt model = noisy_model(settings.model, cuda, float32, 0.1);

  gpt::Trainer exact(reference, settings, counting_text());
  exact.step();
  StateDict grads;
  for (const auto& [name, parameter] : reference.named_parameters()) grads[name] = clone(parameter.grad());
  const Tensor losses = step_losses(exact, 4);
  EXPECT_LT(select(losses, 0, 3).item(), select(losses, 0, 0).item());

  gpt::Trainer trainer(model, low, counting_text());
  const bool hopper = kernel == "auto" && device_info(cuda).compute_capability == 90;
  EXPECT_STREQ(name(model.attention_kernel(bfloat16)), hopper ? "hopper" : "tensor-core");
  trainer.step();
  for (const auto& [name, parameter] : model.named_parameters()) {
    EXPECT_LT(relative_error(parameter.grad(), grads.at(name)), 0.03) << name;
  }
  EXPECT_TRUE(close(step_losses(trainer, 4), losses, 0.005));
}

TEST(Bfloat16, FollowsTheCpuOn_cuda) {
  FG_SKIP_WITHOUT_CUDA();
  if (device_info(cuda).compute_capability < 80) GTEST_SKIP() << "this GPU has no bfloat16 tensor cores";
  for (const Architecture architecture : architectures) {
    for (const std::string kernel : {"tensor-core", "auto"}) {
      SCOPED_TRACE(std::string(name(architecture)) + " on " + kernel);
      expect_bfloat16_follows_the_cpu(architecture, kernel);
    }
  }
}

TEST(MuonLaunches, cuda_AreFewInAStepOfFast) {
  FG_SKIP_WITHOUT_CUDA();
  // The launches do not depend on the sizes, which the emulator needs small.
  gpt::Settings settings = gpt::choose_settings({{"preset", "fast"}, {"width", "32"}, {"context", "8"}, {"batch", "1"}},
                                                {cuda, 1e9, vocabulary, 1000, 100});
  gpt::Gpt model(settings.model, cuda);
  gpt::Trainer trainer(model, settings, counting_text());
  trainer.uncaptured_step();
  const Profiler profiler;
  trainer.uncaptured_step();
  int64_t launches = 0;
  for (const ProfileEntry& entry : profiler.entries_by_op())
    launches += entry.name.starts_with("Muon") ? entry.calls : 0;
  RecordProperty("launches", static_cast<int>(launches));
  EXPECT_GT(launches, 30);
  EXPECT_LE(launches, 70);
}

}  // namespace
}  // namespace flashgrad::test
