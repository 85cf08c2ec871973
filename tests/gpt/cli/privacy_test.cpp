// What the files that people pass on may hold.
#include <flashgrad/gpt/data/items.h>

#include "program.h"
#include "small_models.h"

namespace flashgrad::test {
namespace {

struct PassedOn : Program {
  std::string files_of(const std::string& run) const {
    return succeed("cd " + run + "; cat best.safetensors last.safetensors metrics.jsonl report.html");
  }
};

TEST_F(PassedOn, FilesHoldNoPathAndNoHashOfAnItem) {
  std::string numbers;
  for (int i = 0; i < 200; ++i) numbers += std::to_string(100'003 + 4'409 * i) + "\n";
  write_file(scratch / "secret-list.txt", numbers);
  write_file(scratch / "secret-item.txt", "123456\n");
  succeed(gpt(train("secret-source")));
  std::string command = train("run", {{"items", "lines"}, {"steps", "1"}});
  command.replace(command.find("text.txt"), 8, "secret-list.txt --val-data secret-item.txt --init-from secret-source");
  succeed(gpt(command));

  const std::string files = files_of("run");
  const gpt::Progress known = gpt::read_checkpoint_info(last("run")).progress;
  ASSERT_EQ(known.text_files.size(), 2);
  for (const auto& [path, fingerprint] : known.text_files) EXPECT_FALSE(contains(files, fingerprint)) << path;
  EXPECT_FALSE(contains(files, "secret") || contains(files, scratch.path().filename()));
  for (size_t at = 0; at < numbers.size(); at += 7) {
    const int64_t hash = gpt::detail::item_hash(numbers.substr(at, 6));
    EXPECT_FALSE(contains(files, std::string(reinterpret_cast<const char*>(&hash), sizeof hash)));
  }
}

TEST_F(PassedOn, TheHeatMapsShowASampleAndNotTheValidationText) {
  write_file(scratch / "held.txt", repeated("QQQQ", 20));
  succeed(gpt(train("run", {{"steps", "60"}}) + " --val-data held.txt"));
  const std::string page = read_file(scratch / "run/report.html");
  const std::string sample = gpt::read_metrics(scratch / "run").back().sample.substr(0, 8);
  ASSERT_FALSE(contains(sample, "Q"));
  EXPECT_FALSE(contains(page, ">Q<"));
  for (const char letter : sample) EXPECT_TRUE(std::isalpha(letter) == 0 || contains(page, {'>', letter, '<'}));
}

TEST_F(PassedOn, ACheckpointWorksAloneAndResumesOnceItsTextIsNamed) {
  write_file(scratch / "text.txt", made_up_names(50));
  succeed(gpt(train("whole", {{"items", "lines"}})));
  succeed(gpt(train("run", {{"items", "lines"}}) + " --stop-after 4"));
  // Another run's private file is none.
  succeed("mkdir sent; cp run/last.safetensors whole/private.safetensors sent");
  succeed(gpt("sample sent --samples 3"));
  EXPECT_TRUE(mentions(run("sample sent --new").err, {"--new", "private.safetensors"}));
  EXPECT_TRUE(mentions(run("train --resume sent").err, {"private.safetensors", "--data"}));
  write_file(scratch / "other.txt", made_up_names(49));
  EXPECT_TRUE(mentions(run("train --resume sent --data other.txt").err, {"has changed"}));
  succeed(gpt("train --resume sent --data text.txt"));
  EXPECT_TRUE(same_tensors(last("sent"), last("whole")));
  succeed(gpt("sample sent --new"));
}

}  // namespace
}  // namespace flashgrad::test
