// Every flag of commit c43976d's flashgrad-gpt.
#include "program.h"

namespace flashgrad::test {
namespace {

using ReleasedFlags = Program;

TEST_F(ReleasedFlags, AllWork) {
  write_file(scratch / "empty.toml", "");
  const std::string config = " --config empty.toml";
  succeed(gpt(
      "train --data text.txt --val-data text.txt --out run --overwrite --stop-after 2 --profile --preset tiny "
      "--encoding utf-8 --steps 4 --batch 2 --seed 3 --architecture gpt2 --layers 1 --heads 2 --width 8 --bias "
      "--context 8 --attention causal --dropout 0.1 --attention-dropout 0.2 --optimizer muon --lr 0.01 --muon-lr 0.03 "
      "--muon-momentum 0.8 --muon-iterations 3 --weight-decay 0.2 --clip 2 --warmup 1 --schedule linear --eval-every 2 "
      "--eval-windows 5 --save-every 2 --device cpu --dtype float32 --attention-kernel auto --threads 1 --accumulate 2 "
      "--checkpoint-activations --deterministic" +
      config));
  EXPECT_TRUE(mentions(gpt::to_json(gpt::read_checkpoint_info(last("run")).settings),
                       {R"("attention-dropout":0.2)", R"("muon-iterations":3)", R"("checkpoint-activations":true)"}));
  succeed(gpt("train --resume run"));
  EXPECT_EQ(saved_step("run"), 4);
  succeed(gpt("train --data text.txt --out tuned --init-from run --minutes 0.001 --batch 2 --device cpu"));

  const std::string model = " run --checkpoint last --device cpu" + config;
  EXPECT_TRUE(mentions(succeed(gpt("sample" + model +
                                   " --prompt the --tokens 5 --temperature 1 --top-k 4 --top-p 0.9 --stop x --stop y "
                                   "--samples 2 --seed 1 --no-cache")),
                       {"\n---\nthe"}));
  EXPECT_TRUE(mentions(succeed(gpt("eval" + model + " --data text.txt --encoding utf-8 --replace-unseen a --json")),
                       {R"({"loss":)", R"("bits":)", R"("unit":"character")", R"("windows":249)", R"("tokens":1992)"}));
  succeed(gpt("export" + model + " --to exported --overwrite"));
  EXPECT_TRUE(mentions(succeed(gpt("compare run tuned --out page.html" + config)), {"best val", "tokens/s", "tuned"}));
  EXPECT_TRUE(exists(scratch / "exported/model.safetensors") && exists(scratch / "page.html"));
}

TEST_F(ReleasedFlags, NameTheSamePresetsAndVariants) {
  EXPECT_TRUE(mentions(succeed(gpt("train --help")), {"  tiny ", "  baby ", "  gpt2 ", "  tiny-fast ", "  fast ",
                                                      "causal", "alibi", "softcap[:CAP]", "window:N", "relative[:N]"}));
}

}  // namespace
}  // namespace flashgrad::test
