// The fuzz targets, on a few thousand seeded mutations.
#include <random>

#include "fuzz_targets.h"
#include "safetensors_bytes.h"
#include "testing.h"

namespace flashgrad::test {
namespace {

using namespace std::string_literals;

/// Runs `target` on mutations of the seeds, of which it must accept some and refuse some.
void fuzz(bool (*target)(std::string_view), const std::vector<std::string>& seeds) {
  constexpr int rounds = 3000;
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string input = seeds[round % seeds.size()];
    for (size_t edits = 1 + random() % 3; edits > 0 && !input.empty(); --edits) {
      const size_t at = random() % input.size();
      const char byte = random() % 2 == 0 ? static_cast<char>(random()) : input[random() % input.size()];
      const size_t removed = random() % 2;
      input.replace(at, removed, random() % 2, byte);
    }
    ASSERT_NO_THROW(accepted += target(input) ? 1 : 0) << testing::PrintToString(input);
  }
  EXPECT_GT(accepted, rounds / 20);
  EXPECT_LT(accepted, rounds - rounds / 20);
}

TEST(Fuzz, Safetensors) {
  fuzz(fuzz_safetensors, {framed(one_tensor("F32", "[2,1]", "[0,8]"), "abcdefgh"),
                          one_tensor("F16", "[1,3]", "[0,6]") + "\nabcdef", one_tensor("BOOL", "[]", "[0,1]") + "\nx"});
}

TEST(Fuzz, Text) {
  fuzz(fuzz_text, {"\0\xEF\xBB\xBF é 漢\r\n😀\r"s, "\x01 plain\r\n text é"s, "\x02\xFF\xFEz\0\x3D\xD8\x00\xDE\r\0\n\0"s,
                   "\x03 it\x92s \xE9\r\n"s, "\x04\0\x01\xFF"s});
}

}  // namespace
}  // namespace flashgrad::test
