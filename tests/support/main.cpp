#include <iostream>

#include "testing.h"

namespace {

constexpr int skipped_exit_code = 77;

// Every test starts from the same global state, whichever ran before it.
class FreshState : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    fg::manual_seed(0);
    fg::set_deterministic(false);
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  tests.listeners().Append(new FreshState);
  const int failed = RUN_ALL_TESTS();
  if (failed != 0 || testing::GTEST_FLAG(list_tests)) return failed;
  if (fg::test::emulated() && tests.skipped_test_count() > 0) {
    std::cerr << "No test may skip in the emulator.\n";
    return 1;
  }
  return tests.successful_test_count() == 0 ? skipped_exit_code : 0;
}
