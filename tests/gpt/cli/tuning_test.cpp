// Fine-tuning a pretrained model with the default settings.
#include <nlohmann/json.hpp>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

struct Tuning : Program {
  Tuning() {
    std::filesystem::copy(fixture("llama/smol"), scratch / "base");
    write_file(scratch / "text.txt", made_up_names(20));
  }

  static std::string tune(const std::string& folder, const std::string& flags, const std::string& source = "base") {
    return gpt("train --data text.txt --device cpu --threads 1 --dtype float32 --init-from " + source + " --out " +
               folder + " " + flags);
  }
  gpt::Settings settings_of(const std::string& run) const { return gpt::read_checkpoint_info(last(run)).settings; }
  void edit(const std::string& file, const std::function<void(nlohmann::json&)>& change) const {
    nlohmann::json json = nlohmann::json::parse(read_file(scratch / "base" / file));
    change(json);
    write_file(scratch / "base" / file, json.dump());
  }

  /// The summed loss and the count of an item's targets, as transformers' own loss would take them.
  static std::pair<double, int64_t> loss_as_given(const gpt::LoadedModel& base, const std::string& item) {
    std::vector<int64_t> ids = base.tokenizer.encode(item);
    ids.push_back(base.tokenizer.end_of_text().value_or(-1));
    const Tensor row = tensor(ids, {1, -1});
    return {base.model.loss(slice(row, 1, 0, -1), slice(row, 1, 1), Reduction::sum).item(), row.numel() - 1};
  }
};

TEST_F(Tuning, AddsNoDropoutThatTheModelWasNotTrainedWith) {
  const std::string flags = "--items lines --lora 2 --stop-after 1";
  succeed(tune("run", flags));
  EXPECT_EQ(std::tuple(settings_of("run").model.dropout, settings_of("run").model.attention_dropout), std::tuple(0, 0));
  succeed(gpt(train("dropped", {{"dropout", "0.2"}, {"items", "lines"}})));
  succeed(tune("again", flags, "dropped"));
  EXPECT_EQ(settings_of("again").model.dropout, 0.1);
}

TEST_F(Tuning, GivesEachItemWholeAsItsTokenizerWouldHoweverTheBatchIsShared) {
  // One item, so that every row holds the same; its length leaves padding.
  const std::string item = "the cat sat on a mat";
  write_file(scratch / "text.txt", item);
  write_file(scratch / "held.txt", "a cat purred");
  const gpt::LoadedModel base = gpt::load_model(scratch / "base");
  const auto [sum, targets] = loss_as_given(base, item);
  const auto [held_sum, held_targets] = loss_as_given(base, "a cat purred");
  ASSERT_NE(32 % targets, 0);
  succeed(tune("run", "--items lines --val-data held.txt --context 32 --steps 1 --lr 0"));
  EXPECT_NEAR(losses_of(scratch / "run").at(0), sum / targets, 1e-5);
  EXPECT_NEAR(gpt::read_metrics(scratch / "run").back().val_loss.value_or(0), held_sum / held_targets, 1e-5);
  EXPECT_NEAR(nlohmann::json::parse(succeed(gpt("score run --data text.txt --json")))["loss"], sum / targets, 1e-5);

  write_file(scratch / "text.txt", made_up_names(20));
  succeed(tune("whole", "--items lines --steps 4 --batch 5"));
  succeed(tune("parts", "--items lines --steps 4 --batch 5 --accumulate 3"));
  EXPECT_TRUE(close(tensor(losses_of(scratch / "parts")), tensor(losses_of(scratch / "whole")), 1e-5));
}

TEST_F(Tuning, TrainsADeepModelWhoseEndTokenHasARowOfZeros) {
  const gpt::LoadedModel base = gpt::load_model(scratch / "base");
  gpt::ModelConfig config = base.model.config();
  config.layers = 24;
  config.width = 32;
  config.tied = false;
  config.norm_eps = 1e-6;
  gpt::Gpt deep(config);
  StateDict weights = deep.weights();
  for (auto& [name, weight] : weights) weight = weight.dim() == 2 ? 0.1 * randn(weight.shape()) : detach(weight);
  nn::init::zeros_(select(weights.at("tokens.weight"), 0, base.tokenizer.end_of_text().value_or(0)));
  deep.load_weights(weights);
  gpt::save_checkpoint(scratch / "deep.safetensors", {{.model = config}, base.tokenizer}, deep);
  succeed(tune("run", "--items lines --lora 8 --steps 4 --batch 2", "deep.safetensors"));
  EXPECT_LT(losses_of(scratch / "run").back(), 1.1 * std::log(config.vocabulary));
}

TEST_F(Tuning, OnShortItemsLeavesTheModelItsContext) {
  write_file(scratch / "text.txt", "an\nbo\nda\n");
  succeed(tune("run", "--items lines --steps 1"));
  EXPECT_EQ(settings_of("run").model.context, 32);
  EXPECT_EQ(gpt::load_model(scratch / "run").model.config().context, 64);

  write_file(scratch / "long.txt", repeated(made_up_names(20), 12));
  succeed(gpt(train("own", {{"context", "128"}, {"steps", "1"}}) + " --data long.txt"));
  succeed(tune("short", "--items lines --steps 1", "own"));
  succeed(gpt("export short --to exported"));
  EXPECT_LT(settings_of("short").model.context, 128);
  for (const char* model : {"short", "exported"})
    EXPECT_EQ(gpt::load_model(scratch / model).model.config().context, 128);
}

TEST_F(Tuning, TakesAContextThatHoldsTheLongestItem) {
  write_file(scratch / "text.txt", repeated("a\nb\nc\nd\n", 10) + repeated("a cat, ", 12) + "\n");
  write_file(scratch / "held.txt", "e");
  succeed(tune("run", "--items lines --val-data held.txt --steps 1"));
  const gpt::CheckpointInfo info = gpt::read_checkpoint_info(last("run"));
  EXPECT_GT(info.progress.longest_item, 32);
  EXPECT_GE(info.settings.model.context, info.progress.longest_item);
}

TEST_F(Tuning, TrainsAllTheWeightsOfALoraRunUnlessLoraIsGivenAgain) {
  succeed(tune("adapted", "--items lines --lora 2 --steps 2"));
  succeed(tune("all", "--steps 2", "adapted"));
  succeed(tune("frozen", "--steps 2 --lora 4", "adapted"));
  const auto embedding = [&](const char* run) {
    return gpt::load_model(last(run)).model.weights().at("tokens.weight");
  };
  EXPECT_EQ(settings_of("all").model.lora, 0);
  EXPECT_FALSE(same(embedding("all"), embedding("adapted")));
  EXPECT_TRUE(same(embedding("frozen"), embedding("adapted")));
}

TEST_F(Tuning, KnowsCopiesThroughAPrefixSpaceAndNormalisation) {
  std::filesystem::remove_all(scratch / "base");
  std::filesystem::copy(fixture("gpt2/bpe"), scratch / "base");
  edit("tokenizer.json", [](nlohmann::json& json) { json["normalizer"] = {{"type", "NFC"}}; });
  edit("tokenizer.json", [](nlohmann::json& json) { json["pre_tokenizer"]["add_prefix_space"] = true; });
  write_file(scratch / "base/tokenizer_config.json", R"({"tokenizer_class": "PreTrainedTokenizerFast"})");
  write_file(scratch / "text.txt", "hailey\nzoe\u0308\nmark\nrene\u0301e\n");
  write_file(scratch / "held.txt", "hailey");
  const Outcome tuned = shell(
      tune("run", "--items lines --val-data held.txt --steps 150 --batch 1 --lr 0.02 --dropout 0 --eval-every 150"));
  ASSERT_EQ(tuned.status, 0) << tuned.err;
  const gpt::Metric last = gpt::read_metrics(scratch / "run").back();
  EXPECT_GT(last.copied_items, 0.95 * last.sampled_items);
  const std::string plain = "\n" + succeed(gpt("sample run --samples 40 --seed 1"));
  EXPECT_TRUE(mentions(plain, {"\nhailey\n", "\nzo\u00EB\n"}));
  const std::string fresh = "\n" + run("sample run --samples 3 --seed 1 --new").out;
  for (const char* name : {"hailey\n", "zo\u00EB\n", "mark\n", "ren\u00E9e\n"})
    EXPECT_FALSE(contains(fresh, name)) << fresh;
}

TEST_F(Tuning, StoresNoSampleThatQuotesHowItsItemsBegin) {
  write_file(scratch / "held.txt", "a");
  write_file(scratch / "text.txt", "the\nthe cat\n");
  succeed(tune("run", "--items lines --val-data held.txt --steps 1 --lr 0"));
  const gpt::Tokenizer tokenizer = gpt::load_model(scratch / "run").tokenizer;
  const std::string first = tokenizer.token(tokenizer.encode("the")[0]);
  EXPECT_TRUE(succeed(gpt("sample run --tokens 1")).starts_with(first));
  EXPECT_TRUE(gpt::read_metrics(scratch / "run").back().sample.starts_with("..."));
}

TEST_F(Tuning, SaysWhichCheckpointTheOtherCommandsTake) {
  const std::string log = succeed(tune("run", "--items lines --steps 60 --eval-every 5 --batch 2 --lr 0.03"));
  const int64_t best = gpt::load_model(scratch / "run").progress.step;
  ASSERT_LT(best, 60);
  EXPECT_TRUE(mentions(log, {"take the best checkpoint, of step " + std::to_string(best), "--checkpoint last"}));
}

TEST_F(Tuning, APromptsLastSpaceIsKeptAndNamed) {
  const std::string sample = "sample base --tokens 5 --temperature 0 --prompt ";
  const Outcome spaced = run(sample + "'the cat '");
  EXPECT_TRUE(spaced.out.starts_with("the cat "));
  EXPECT_TRUE(mentions(spaced.err, {"ends with a space"}));
  EXPECT_FALSE(contains(run(sample + "'the cat'").err, "space"));
}

}  // namespace
}  // namespace flashgrad::test
