#include <flashgrad/gpt/store/metrics.h>

#include <cmath>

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

TEST(Metrics, KeepAuxiliaryLosses) {
  const gpt::Metric with{.step = 1, .aux_losses = {{"balance", 0.1}, {"\"é\"\n", -3}}};
  const gpt::Metric odd{.step = 3, .aux_losses = {{"\xFF", INFINITY}}};
  EXPECT_TRUE(
      to_json_line(with).ends_with(R"(,"aux_losses":{"\"\u00e9\"\n":-3.0,"balance":0.1}})" + std::string("\n")));

  const ScratchFolder folder;
  const std::string lines = to_json_line(with) + gpt::to_json_line({.step = 2}) + to_json_line(odd);
  write_file(folder / "metrics.jsonl", lines);
  const std::vector<gpt::Metric> read = gpt::read_metrics(folder.path());
  ASSERT_EQ(read.size(), 3);
  EXPECT_EQ(read[0].aux_losses, with.aux_losses);
  EXPECT_TRUE(read[1].aux_losses.empty());
  EXPECT_TRUE(std::isnan(read[2].aux_losses.at("\uFFFD")));

  for (const char* damaged : {"[1]", R"({"balance":"high"})"}) {
    write_file(folder / "metrics.jsonl",
               lines + R"({"step":4,"train_loss":1,"step_ms":1,"elapsed_s":1,"aux_losses":)" + damaged + "}\n");
    EXPECT_TRUE(throws([&] { gpt::read_metrics(folder.path()); }, {"line 4"}));
  }
}

}  // namespace
}  // namespace flashgrad::test
