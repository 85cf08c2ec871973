// What the tests of the model and of its layers share.
#pragma once

#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/model/model_registry.h>
#include <flashgrad/gpt/trainer.h>

#include "small_runs.h"

namespace flashgrad::test {

inline constexpr std::array architectures = {gpt::Architecture::gpt2, gpt::Architecture::modern,
                                             gpt::Architecture::llama};
constexpr int64_t vocabulary = 11;

inline gpt::Settings settings_for(const gpt::Overrides& changes) {
  return gpt::choose_settings(small(changes), {cpu, 1e9, vocabulary, 100000, 1000});
}

/// A new model has zeros in it, which would hide mistakes behind them.
inline gpt::Gpt noisy_model(const gpt::ModelConfig& config, Device device, DType dtype, double deviation = 0.3) {
  manual_seed(1);
  StateDict weights = gpt::Gpt(config).weights();
  for (auto& [name, weight] : weights) {
    weight = randn(weight.shape(), {dtype}) * deviation + (name.find("norm") != std::string::npos ? 1 : 0);
  }
  return {config, weights, device};
}

/// For a layer on its own, which has no cache.
inline gpt::Pass any_pass() { return {gpt::ModelConfig(), zeros({1, 1}, {int64})}; }

inline Tensor counting_text() { return to(arange(500) * arange(500) % 7 + arange(500) % 5, uint8); }

inline Tensor step_losses(gpt::Trainer& trainer, int steps) {
  Tensors losses;
  losses.reserve(steps);
  for (int step = 0; step < steps; ++step) losses.push_back(trainer.step());
  return stack(losses);
}

inline void expect_cache_changes_nothing(gpt::Gpt model) {
  model.eval();
  const NoGrad no_grad;
  const Tensor ids = randint(0, vocabulary, {2, 8}, {.device = model.device()});
  const Tensor whole = model(ids);
  gpt::KvCache cache;
  model(flip(ids, 1), &cache);
  cache.clear();
  EXPECT_TRUE(close(model(slice(ids, 1, 0, 3), &cache), slice(whole, 1, 0, 3), 1e-10));
  EXPECT_TRUE(close(model(slice(ids, 1, 3, 4), &cache), slice(whole, 1, 3, 4), 1e-10));
  EXPECT_TRUE(close(model.next_logits(slice(ids, 1, 4), &cache), select(whole, 1, 7), 1e-10));
  EXPECT_TRUE(throws([&] { model(slice(ids, 1, 0, 1), &cache); }, {"9 tokens", "context of 8"}));
}

}  // namespace flashgrad::test
