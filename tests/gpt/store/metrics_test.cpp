#include <flashgrad/gpt/store/metrics.h>

#include "small_models.h"

namespace flashgrad::test {
namespace {

TEST(Metrics, AreWrittenInOrderAndInAscii) {
  gpt::Metric metric{3, 2.5, 0.001, 1.23456, 31537.4, 0.00404};
  const std::string start =
      R"({"step":3,"train_loss":2.5,"lr":0.001,"step_ms":1.2346,"tokens_per_s":31537,"elapsed_s":0.004)";
  EXPECT_EQ(to_json_line(metric), start + "}\n");

  metric.val_loss = 2.25;
  metric.val_bits_per_byte = 3.5;
  metric.val_windows = 7;
  metric.sampled_items = 9;
  metric.longest_copy = 0;
  metric.sample = "é\n\xFF\xE2\x82";
  EXPECT_EQ(to_json_line(metric), start + R"(,"val_loss":2.25,"val_bits_per_byte":3.5,"val_windows":7,)" +
                                      R"("sampled_items":9,"copied_items":0,"longest_copy":0,)" +
                                      R"("sample":"\u00e9\n\ufffd\ufffd"})" + "\n");
}

}  // namespace
}  // namespace flashgrad::test
