#include <flashgrad/gpt/config/presets.h>
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/model.h>
#include <flashgrad/gpt/model/model_registry.h>
#include <flashgrad/gpt/sampler.h>
#include <flashgrad/gpt/trainer.h>
#include <flashgrad/kernels/profiler.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

TEST(Presets, ScaleTheirScheduleAndYieldToFlags) {
  const gpt::Workload shakespeare{cpu, 7e10, 65, 1003854, 111540};
  const gpt::Settings tiny = gpt::choose_settings({{"preset", "tiny"}}, shakespeare);
  EXPECT_EQ(std::tuple(tiny.steps, tiny.warmup, tiny.batch, tiny.lr), std::tuple(2000, 100, 12, 1e-3));
  const gpt::Settings brief =
      gpt::choose_settings({{"preset", "baby"}, {"steps", "500"}, {"layers", "2"}}, shakespeare);
  EXPECT_EQ(std::tuple(brief.warmup, brief.model.layers, brief.model.attention_dropout), std::tuple(10, 2, 0.2));
  EXPECT_EQ(gpt::to_json(gpt::detail::stored_settings(gpt::to_json(brief))), gpt::to_json(brief));
}

TEST(Presets, WithNoNameSuitTheDeviceAndTheText) {
  for (const auto& [device, speed] : {std::pair{cpu, 7e10}, std::pair{cuda, 2e14}}) {
    const gpt::Settings little = gpt::choose_settings({}, {device, speed, 80, 180000, 20000});
    const gpt::Settings much = gpt::choose_settings({}, {device, speed, 80, 270000000, 30000000});
    const auto tokens = [](const gpt::Settings& s) { return s.steps * s.batch * s.model.context; };
    EXPECT_LT(gpt::model_size(little.model).parameters, gpt::model_size(much.model).parameters);
    EXPECT_GT(tokens(little), 3 * 180000);
    EXPECT_LE(tokens(little), 10 * 180000);
    EXPECT_GT(little.model.dropout, 0);
    EXPECT_EQ(much.model.dropout, 0);
    EXPECT_GT(static_cast<double>(tokens(much)), 3 * gpt::model_size(much.model).parameters);
    EXPECT_EQ(gpt::most_validation_sequences(much) * much.model.context, 1 << 19);
  }
}

// On a GPU a fused kernel needs NVRTC, which takes longer to start than the smallest preset takes to train.
TEST(Presets, RunNoFusedKernel) {
  const gpt::Workload shakespeare{cpu, 7e10, 65, 1003854, 111540};
  const Tensor tokens = randint(0, 65, {400});
  for (const char* preset : {"tiny", "baby", "fast", "gpt2"}) {
    for (const char* accumulate : {"1", "2"}) {
      gpt::Overrides changes = small({{"preset", preset}, {"accumulate", accumulate}, {"layers", "2"}});
      changes["dtype"] = "bfloat16";
      const gpt::Settings settings = gpt::choose_settings(changes, shakespeare);
      gpt::Gpt model(settings.model);
      gpt::Trainer trainer(model, settings, tokens);
      const Profiler profiler;
      for (int step = 0; step < 2; ++step) trainer.step();
      model.eval();
      gpt::evaluate(model, tokens);
      model.attention_weights(randint(0, 65, {1, 8}));
      gpt::generate_ids(model, {1, 2}, {.tokens = 12});
      for (const ProfileEntry& kernel : profiler.entries()) {
        EXPECT_FALSE(kernel.name.starts_with("fused")) << preset << ": " << kernel.name;
      }
    }
  }
}

}  // namespace
}  // namespace flashgrad::test
