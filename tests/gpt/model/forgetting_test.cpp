// --attention forgetting over a long context.
#include <flashgrad/gpt/attention_registry.h>

#include "models.h"

namespace flashgrad::test {
namespace {

// The running sum of the gates reaches several hundred, where bfloat16 counts in steps of 2 or more.
TEST(Forgetting, KeepsItsLongSumsWideInA16BitModel) {
  const int64_t time = 1024;
  const auto layer = gpt::make_attention(settings_for({{"attention", "forgetting"}, {"width", "8"}}).model, 0);
  const Tensor x = randn({1, time, 8}, {bfloat16}), qkv = randn({1, time, 4, 4}, {bfloat16});
  const auto output_in = [&](DType dtype) {
    layer->to(dtype);
    return layer->attend({to(x, dtype), to(qkv, dtype), 2, {.causal = true}, any_pass()});
  };
  const Tensor narrow = output_in(bfloat16);
  EXPECT_LT(relative_error(narrow, output_in(float64)), 1e-2);
}

}  // namespace
}  // namespace flashgrad::test
