// Tuned choices on the disk, and the cache's limit.
#include <flashgrad/kernels/runtime/kernel_cache.h>

#include <cstdlib>
#include <thread>

#include "testing.h"

namespace flashgrad::test {
namespace {

namespace fs = std::filesystem;

class Choices : public testing::Test {
 protected:
  size_t ask(const std::string& question, size_t count, std::optional<size_t> best) {
    return detail::remembered_choice(folder.path(), question, count, [&] { return ++tunings, best; });
  }
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder.path()), {}}; }

  ScratchFolder folder;
  std::atomic<int> tunings = 0;
};

TEST_F(Choices, AreMadeOnceForEachQuestion) {
  EXPECT_EQ(ask("a", 4, std::nullopt), 0);
  EXPECT_TRUE(files().empty());
  EXPECT_EQ(ask("a", 4, 3), 3);
  EXPECT_EQ(ask("a", 4, 1), 3);
  EXPECT_EQ(tunings, 2);
  EXPECT_EQ(ask("a", 2, 1), 1) << "another library offers other candidates";
  EXPECT_EQ(ask("b", 4, 2), 2);
}

TEST_F(Choices, SurviveAnyDamage) {
  ask("a", 4, 3);
  const fs::path file = files().at(0);
  const std::string whole = read_file(file);
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i)}) {
      write_file(file, damaged);
      ASSERT_EQ(ask("a", 4, 1), 1) << i;
    }
  }
}

TEST_F(Choices, MayBeShared) {
  std::vector<std::jthread> users;
  users.reserve(4);
  for (size_t user = 0; user < 4; ++user) {
    users.emplace_back([&, user] {
      for (int i = 0; i < 30; ++i) EXPECT_GE(ask(std::to_string(i), 5, user + 1), 1);
    });
  }
  users.clear();
  EXPECT_EQ(files().size(), 30);
}

TEST_F(Choices, TheLongestUnusedGoPastTheLimitAndNothingElse) {
  write_file(folder / "notes.kernel", std::string(2 << 20, 'x'));
  const auto fetch = [&](const std::string& key) {
    const int before = tunings;
    detail::cached_on_disk(folder.path(), key, [&] { return ++tunings, std::string(400'000, 'x'); });
    for (const fs::path& file : files()) last_write_time(file, last_write_time(file) - std::chrono::hours(1));
    return tunings == before;
  };
  setenv("FLASHGRAD_CACHE_MB", "1", 1);
  for (const char* key : {"a", "b", "a", "c"}) fetch(key);
  EXPECT_EQ(files().size(), 3);
  EXPECT_TRUE(fetch("a"));
  EXPECT_FALSE(fetch("b"));
  EXPECT_TRUE(exists(folder / "notes.kernel"));
  unsetenv("FLASHGRAD_CACHE_MB");
}

}  // namespace
}  // namespace flashgrad::test
