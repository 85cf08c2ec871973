// The ideas in examples/own_model, within the library. cli/own_gpt_test.cpp runs them as a program, and on two ranks.
#include <flashgrad/gpt/data/tokens.h>
#include <flashgrad/gpt/sampler.h>

#include "../model/models.h"

namespace flashgrad::test {
namespace {

const std::vector<gpt::Overrides> ideas = {{{"architecture", "experts"}, {"experts", "3"}},
                                           {{"architecture", "parallel"}},
                                           {{"architecture", "latent"}},
                                           {{"architecture", "unet"}},
                                           {{"architecture", "after-next"}},
                                           {{"optimizer", "lion"}}};

gpt::Overrides in_two_layers(gpt::Overrides idea, const gpt::Overrides& more = {}) {
  idea.insert(more.begin(), more.end());
  idea.insert({"layers", "2"});
  return idea;
}

TEST(Ideas, TakeAtMostFortyLinesEach) {
  for (const char* file : {"experts", "parallel", "latent", "unet", "after_next", "lion"}) {
    const auto path = fixture("../../examples/own_model") / (file + std::string(".cpp"));
    EXPECT_LE(std::ranges::count(read_file(path), '\n'), 40) << file;
  }
}

FG_DEVICE_SUITE(IdeaSteps);

TEST_P(IdeaSteps, AreReplayedAsOneGraphOnTextAndOnItems) {
  set_deterministic(true);
  const Tensor text = counting_text();
  const gpt::detail::Tokens items = gpt::detail::Tokens(text, {0, 3, 8, 10, 17, 21}).as_items({0, 0});
  for (const gpt::Overrides& idea : ideas) {
    for (const bool on_items : {false, true}) {
      SCOPED_TRACE(idea.begin()->second + (on_items ? " on items" : ""));
      const gpt::Settings settings = settings_for(in_two_layers(idea, {{"dropout", "0.1"}, {"batch", "2"}}));
      Tensors results;
      for (const bool captured : {true, false}) {
        gpt::Gpt model = noisy_model(settings.model, device(), float32);
        int backward_runs = 0;
        const HookHandle counter =
            register_post_accumulate_hook(model.parameters()[0], [&](auto&) { ++backward_runs; });
        gpt::Trainer trainer(model, settings, on_items ? items : gpt::detail::Tokens(text));
        Tensors losses;
        for (int step = 0; step < 4; ++step) {
          // The uncaptured step fuses too, so that the emulator compiles no other kernels.
          const Fusion fusion;
          losses.push_back(captured ? trainer.step() : trainer.uncaptured_step());
          for (const auto& [name, loss] : trainer.auxiliary_losses()) losses.push_back(loss);
        }
        results.push_back(stack(losses));
        // The eager call and the graph capture run the C++, and the replays do not.
        EXPECT_EQ(backward_runs, captured && device() == cuda ? 2 : 4);
      }
      EXPECT_TRUE(same(results[0], results[1]));
    }
  }
}

TEST(Ideas, GiveTheSameLogitsFromTheCacheAndPackItems) {
  for (const gpt::Overrides& idea : ideas) {
    SCOPED_TRACE(idea.begin()->second);
    const gpt::ModelConfig config = settings_for(in_two_layers(idea)).model;
    expect_cache_changes_nothing(noisy_model(config, cpu, float64));
    EXPECT_TRUE(gpt::Gpt(config).packs_items());
  }
}

TEST(Ideas, LoseNoLossAndNoGradientToRecomputation) {
  for (const gpt::Overrides& idea : ideas) {
    const auto train = [&](const char* recomputes) {
      const gpt::Settings settings = settings_for(
          in_two_layers(idea, {{"dtype", "float64"}, {"dropout", "0.2"}, {"checkpoint-activations", recomputes}}));
      gpt::Gpt model = noisy_model(settings.model, cpu, float64);
      gpt::Trainer trainer(model, settings, counting_text());
      Tensors losses = unbind(step_losses(trainer, 3), 0);
      for (const auto& [name, loss] : trainer.auxiliary_losses()) losses.push_back(loss);
      return stack(losses);
    };
    EXPECT_TRUE(close(train("true"), train("false"), 1e-12)) << idea.begin()->second;
  }
}

TEST(Ideas, TrainInSixteenBits) {
  for (const gpt::Overrides& idea : ideas) {
    for (const char* dtype : {"bfloat16", "float16"}) {
      Workshop shop;
      shop.train("run", in_two_layers(idea, {{"dtype", dtype}, {"preset", "tiny-fast"}, {"steps", "20"}}));
      const std::vector<double> losses = losses_of(shop.scratch / "run");
      EXPECT_LT(losses.back(), 0.8 * losses.front()) << idea.begin()->second << " in " << dtype;
    }
  }
}

TEST(Ideas, TuneTheirBaseAndThemselvesWithLora) {
  Workshop shop;
  shop.train("base", {{"layers", "2"}});
  const StateDict base = gpt::load_model(shop.scratch / "base").model.weights();
  for (const gpt::Overrides& idea : ideas) {
    const std::string name = idea.begin()->second;
    SCOPED_TRACE(name);
    shop.train(name, in_two_layers(idea), {.init_from = shop.scratch / "base"});
    const StateDict before = gpt::load_model(shop.scratch / name).model.weights();
    shop.train(name + "-lora", in_two_layers(idea, {{"lora", "2"}}),
               {.init_from = shop.scratch / name, .stop_after = 5});
    shop.resume(name + "-lora");

    const gpt::LoadedModel tuned = gpt::load_model(shop.scratch / (name + "-lora"));
    const StateDict after = tuned.model.weights();
    for (const auto& [key, weight] : before) {
      if (key.starts_with("stack.")) continue;  // These are not matrices, so they train in full.
      EXPECT_TRUE(same(after.at(key), weight)) << key;
      const std::string change = key.substr(0, key.rfind('.')) + ".lora_b";
      if (key.starts_with("blocks.") || key.starts_with("loss.")) {
        EXPECT_GT(max(abs(after.at(change))).item(), 0) << change;
      }
    }
    gpt::ModelConfig plain = tuned.model.config();
    plain.lora = 0;
    const Tensor ids = randint(0, plain.vocabulary, {2, 8});
    EXPECT_TRUE(close(gpt::Gpt(plain, tuned.model.weights_for(plain))(ids), tuned.model(ids), 1e-4));
  }
  EXPECT_NE(shop.notices.find("which are newly initialised: blocks.N.compress.weight, blocks.N.expand"),
            std::string::npos);
  EXPECT_TRUE(throws(
      [&] {
        shop.train("other", {{"architecture", "llama"}, {"layers", "2"}}, {.init_from = shop.scratch / "base"});
      },
      {"--architecture llama does not fit"}));
}

TEST(Ideas, GetTheSizeTheStepsAndTheOtherWeightsOfTheirBase) {
  const gpt::Workload shakespeare{cpu, 7e10, 65, 1003854, 111540};
  const gpt::Settings base = gpt::choose_settings({}, shakespeare);
  manual_seed(1);
  const StateDict base_weights = gpt::Gpt(base.model).weights();
  for (const char* idea : {"experts", "parallel", "latent", "unet", "after-next"}) {
    gpt::Settings settings = gpt::choose_settings({{"architecture", idea}}, shakespeare);
    manual_seed(1);
    for (const auto& [name, weight] : gpt::Gpt(settings.model).weights()) {
      EXPECT_TRUE(!base_weights.contains(name) || same(weight, base_weights.at(name))) << idea << " " << name;
    }
    settings.model.set_architecture("modern");
    EXPECT_EQ(gpt::to_json(settings), gpt::to_json(base)) << idea;
  }
}

TEST(AuxiliaryLosses, AreStoredAndPlottedButNotReported) {
  Workshop shop;
  shop.train("base");
  shop.train("none", {{"architecture", "after-next"}, {"after-next-weight", "0"}, {"weight-decay", "0.1"}});
  shop.train("some", {{"architecture", "after-next"}});
  EXPECT_EQ(losses_of(shop.scratch / "none"), losses_of(shop.scratch / "base"));

  const std::vector<gpt::Metric> metrics = gpt::read_metrics(shop.scratch / "some");
  EXPECT_EQ(metrics[0].train_loss, losses_of(shop.scratch / "base")[0]);
  EXPECT_NE(metrics[5].train_loss, losses_of(shop.scratch / "base")[5]);
  // The output layer starts at zero, and seven of eight positions have a second target.
  EXPECT_NEAR(metrics[0].aux_losses.at("after next"), 0.3 * metrics[0].train_loss * 7 / 8, 1e-5);
  EXPECT_NE(read_file(shop.scratch / "some/report.html").find("after next"), std::string::npos);
}

TEST(AuxiliaryLosses, CountOnceUnderAccumulation) {
  const auto losses = [](const char* accumulate) {
    const gpt::Settings settings = settings_for(
        {{"architecture", "after-next"}, {"dtype", "float64"}, {"batch", "5"}, {"accumulate", accumulate}});
    gpt::Gpt model = noisy_model(settings.model, cpu, float64);
    gpt::Trainer trainer(model, settings, counting_text());
    const Tensor main = step_losses(trainer, 3);
    return cat({main, unsqueeze(trainer.auxiliary_losses().at("after next"), 0)});
  };
  EXPECT_TRUE(close(losses("3"), losses("1"), 1e-10));
}

}  // namespace
}  // namespace flashgrad::test
