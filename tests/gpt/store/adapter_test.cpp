// export --adapter. tests/fixtures/check_chat.py loads such folders with PEFT itself.
#include <nlohmann/json.hpp>
#include <set>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

class Adapter : public Program {
 protected:
  void tune(const std::string& source, const std::string& run, const std::string& flags = "--lora 2") const {
    succeed(
        gpt("train --data text.txt --steps 2 --batch 2 --context 8 --lr 0.05 --threads 1 --device cpu --overwrite "
            "--init-from " +
            source + " --out " + run + " " + flags));
  }
  testing::AssertionResult is_refused(const std::string& arguments, const std::vector<std::string>& parts) const {
    const Outcome outcome = run("export --adapter --to refused --device cpu " + arguments);
    if (outcome.status != 1 || exists(scratch / "refused")) return testing::AssertionFailure() << "it was written";
    return mentions(outcome.err, parts);
  }

  /// Merges the adapter of "run" into "base" by PEFT's rule, which must give the run's whole export.
  void expect_merges_to_export(const std::string& flags = "") const {
    succeed(gpt("export run --to whole --overwrite --device cpu"));
    succeed(gpt("export run --adapter --to adapter --overwrite --device cpu " + flags));
    const std::string text = read_file(scratch / "adapter/adapter_config.json");
    EXPECT_FALSE(contains(text, "/"));
    const auto config = nlohmann::json::parse(text);
    const double scale = config.at("lora_alpha").get<double>() / config.at("r").get<double>();
    const std::set<std::string> modules = config.at("target_modules");
    const StateDict base = load_safetensors(scratch / "base/model.safetensors").tensors;
    StateDict factors = load_safetensors(scratch / "adapter/adapter_model.safetensors").tensors;
    for (const auto& [name, tuned] : load_safetensors(scratch / "whole/model.safetensors").tensors) {
      Tensor merged = narrow(to(base.at(name), float32), 0, 0, tuned.size(0));
      const std::string layer = "base_model.model." + name.substr(0, name.rfind('.'));
      if (name.ends_with(".weight") && modules.contains(layer.substr(layer.rfind('.') + 1))) {
        const Tensor change =
            scale * matmul(factors.at(layer + ".lora_B.weight"), factors.at(layer + ".lora_A.weight"));
        EXPECT_GT(max(abs(change)).item(), 1e-4) << name;
        merged = merged + (config.at("fan_in_fan_out").get<bool>() ? transpose(change) : change);
        for (const char* factor : {".lora_A.weight", ".lora_B.weight"}) factors.erase(layer + factor);
      }
      EXPECT_TRUE(close(merged, tuned, 1e-6)) << name;
    }
    EXPECT_TRUE(factors.empty());
  }
};

TEST_F(Adapter, MergesToTheExportForEachFamily) {
  for (const std::string family : {"llama/qwen3", "llama/nanochat", "gpt2/bpe"}) {
    SCOPED_TRACE(family);
    fs::remove_all(scratch / "base");
    fs::copy(fixture(family), scratch / "base");
    tune("base", "run", family == "llama/qwen3" ? "--lora 2 --dtype bfloat16 --dropout 0.1" : "--lora 2");
    expect_merges_to_export();
  }
}

TEST_F(Adapter, OfARunThatStartedFromARunNeedsThatOnesExport) {
  succeed(gpt(train("first", {{"architecture", "gpt2"}, {"kv-heads", "1"}, {"steps", "2"}})));
  EXPECT_TRUE(is_refused("first", {"needs a run of train --lora"}));
  tune("first", "run");
  EXPECT_TRUE(is_refused("run", {"PEFT cannot load", "--base"}));
  EXPECT_TRUE(is_refused("run --base first", {"not a folder with a Hugging Face model"}));
  succeed(gpt("export first --to base"));
  expect_merges_to_export("--base base");
  EXPECT_TRUE(is_refused("run --base whole", {"not the run's base", "c_attn.weight"}));
}

TEST_F(Adapter, IsWrittenOnlyForItsBaseAndNeverOverIt) {
  fs::copy(fixture("llama/smol"), scratch / "base");
  tune("base", "run");
  EXPECT_TRUE(mentions(run("export run --adapter --to base/. --overwrite").err, {"is the adapter's base"}));
  fs::rename(scratch / "base", scratch / "moved");
  EXPECT_TRUE(is_refused("run", {"no longer there", "--base"}));
  fs::remove(scratch / "run/private.safetensors");
  EXPECT_TRUE(is_refused("run", {"private.safetensors", "--base"}));

  const std::string command = "export run --adapter --base moved --to adapter";
  succeed(gpt(command));
  // As a writer leaves it that was killed while the files changed places.
  fs::rename(scratch / "adapter", scratch / "whole");
  fs::create_directories(scratch / "adapter/.export");
  fs::rename(scratch / "whole", scratch / "adapter/.export/whole");
  EXPECT_TRUE(mentions(run(command).err, {"already holds adapter_config.json"}));
  EXPECT_TRUE(exists(scratch / "adapter/adapter_model.safetensors") && !exists(scratch / "adapter/.export"));

  const fs::path config = scratch / "moved/config.json";
  write_file(config, replaced(read_file(config), "100000.0", "500.0"));
  EXPECT_TRUE(is_refused("run --base moved", {"differ in rope_theta"}));
}

}  // namespace
}  // namespace flashgrad::test
