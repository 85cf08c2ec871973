// What sweep and compare conclude from real runs.
#include "program.h"

namespace flashgrad::test {
namespace {

struct Verdicts : Program {
  std::string sweep(const std::string& vary, const gpt::Overrides& changes = {}) const {
    return succeed(gpt("sweep" + train("all", changes).substr(5) + " --seeds 2 --overwrite --vary " + vary));
  }
};

TEST_F(Verdicts, RankOnlyLikeMeasurements) {
  const std::string table = sweep("eval-windows=0,4");
  EXPECT_TRUE(mentions(table, {"other windows", "no verdict"}));
  EXPECT_EQ(table.find("the noise"), std::string::npos);
  EXPECT_TRUE(mentions(sweep("eval-every=2,10"), {"--eval-every had no effect"}));
  for (const char* vary : {"context=8,16", "batch=2,8", "steps=5,20"}) {
    EXPECT_TRUE(mentions(sweep(vary), {"paired over 2 seeds"})) << vary;
  }
}

TEST_F(Verdicts, ShowAChangeThatResumingMade) {
  for (const std::string seed : {"1", "2", "3"}) {
    succeed(gpt(train("run" + seed, {{"seed", seed}, {"steps", "100"}, {"lr", "0.01"}}) + " --stop-after 99"));
  }
  succeed(gpt("train --resume run1"));
  succeed(gpt("train --resume run2 --threads 2 --save-every 7"));
  succeed(gpt("train --resume run3 --lr 1"));
  EXPECT_TRUE(
      mentions(succeed(gpt("compare run1 run2 run3")), {"run3 was resumed", "--lr from 0.01 to 1 after step 99"}));
  EXPECT_TRUE(mentions(succeed(gpt("compare run1 run2 run3 --json")),
                       {R"("runs":["run1","run2"])", R"("label":"lr=0.01, 1 after step 99","runs":["run3"])"}));
}

}  // namespace
}  // namespace flashgrad::test
