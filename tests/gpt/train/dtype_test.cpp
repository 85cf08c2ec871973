#include <flashgrad/gpt/checkpoint.h>

#include "small_runs.h"

namespace flashgrad::test {
namespace {

std::string stored_dtype(const Workshop& shop, const std::string& run) {
  return gpt::read_checkpoint_info(shop.last(run)).settings.dtype;
}

TEST(AutoDtype, ANewRunTakesBfloat16WhereTheProcessorHasItAndSaysSo) {
  const bool is_able = device_info(cpu).fast_bfloat16;
  Workshop shop;
  shop.train("auto", {{"dtype", "auto"}});
  EXPECT_EQ(stored_dtype(shop, "auto"), is_able ? "bfloat16" : "auto");
  EXPECT_EQ(shop.notices.find("takes bfloat16") != std::string::npos, is_able);
  shop.train("named", {{"dtype", is_able ? "bfloat16" : "float32"}});
  EXPECT_TRUE(same_tensors(shop.last("auto"), shop.last("named")));
}

TEST(AutoDtype, ABfloat16RunResumesBitForBit) {
  Workshop shop;
  const gpt::Overrides settings = {{"dtype", "bfloat16"}, {"dropout", "0.1"}, {"width", "64"}};
  shop.train("whole", settings);
  shop.train("parts", settings, {.stop_after = 4});
  shop.resume("parts");
  EXPECT_TRUE(same_tensors(shop.last("parts"), shop.last("whole")));
  EXPECT_EQ(shop.notices.find("--dtype float32 would be quicker") == std::string::npos, device_info(cpu).fast_bfloat16);
}

}  // namespace
}  // namespace flashgrad::test
