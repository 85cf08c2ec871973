// What the GPT's tests share: a text, and runs that take milliseconds.
#pragma once

#include <flashgrad/gpt/run.h>

#include <array>
#include <random>

#include "testing.h"

namespace flashgrad::test {

/// Words in a random order: something to learn, and something to overfit.
inline std::string prose(size_t size, unsigned seed = 1) {
  const std::array words = {"the ", "cat ", "sat ", "on ", "a ", "mat ", "and ", "purred.\n"};
  std::mt19937 random(seed);
  std::string text;
  while (text.size() < size) text += words.at(random() % words.size());
  return text.substr(0, size);
}

/// Different words of three to five syllables, one a line.
inline std::string made_up_names(size_t count, unsigned seed = 1) {
  const std::array syllables = {"an", "bo", "ci", "da", "el", "fu", "ki", "ra"};
  std::mt19937 random(seed);
  std::string list = "\n";
  while (count > 0) {
    std::string name;
    for (size_t left = 3 + random() % 3; left > 0; --left) name += syllables.at(random() % syllables.size());
    if (list.find("\n" + name + "\n") != std::string::npos) continue;
    list += name + "\n";
    --count;
  }
  return list.substr(1);
}

/// `changes`, on top of a very small model.
inline gpt::Overrides small(gpt::Overrides changes = {}) {
  changes.insert(
      {{"layers", "1"}, {"heads", "2"}, {"width", "16"}, {"context", "8"}, {"batch", "4"}, {"device", "cpu"}});
  // `auto` would depend on the processor.
  if (changes["device"] == "cpu") changes.insert({"dtype", "float32"});
  if (!changes.contains("minutes")) changes.insert({"steps", "10"});
  return changes;
}

/// Both checkpoints hold the same weights and optimizer state, bit for bit.
inline testing::AssertionResult same_tensors(const std::filesystem::path& file, const std::filesystem::path& other) {
  const StateDict ours = load_safetensors(file).tensors;
  const StateDict theirs = load_safetensors(other).tensors;
  if (ours.empty() || ours.size() != theirs.size()) return testing::AssertionFailure() << "the tensors' names differ";
  for (const auto& [name, tensor] : ours) {
    if (auto result = same(tensor, theirs.at(name)); !result) return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

/// The training losses of a run, whose steps must count from 1 with no gap or repeat.
inline std::vector<double> losses_of(const std::filesystem::path& folder) {
  std::vector<double> losses;
  for (const gpt::Metric& metric : gpt::read_metrics(folder)) {
    losses.push_back(metric.train_loss);
    EXPECT_EQ(metric.step, std::ssize(losses)) << "in " << folder;
  }
  return losses;
}

/// A text, and a place for runs on it.
struct Workshop : gpt::RunObserver {
  ScratchFolder scratch;
  std::string notices;
  gpt::RunOutline outline;
  std::function<void()> on_step = [] {};

  explicit Workshop(const std::string& content = prose(2000)) { write_file(text(), content); }
  void notice(const std::string& message) override { notices += message + "\n"; }
  void started(const gpt::RunOutline& run) override { outline = run; }
  void stepped(const gpt::Metric& /*metric*/, int64_t /*steps*/) override { on_step(); }

  std::filesystem::path text() const { return scratch / "text.txt"; }
  std::filesystem::path last(const std::string& run) const {
    return gpt::checkpoint_path(scratch / run, gpt::Which::last);
  }

  gpt::RunResult train(const std::string& run, const gpt::Overrides& changes = {}, gpt::RunOptions options = {}) {
    options.folder = scratch / run;
    if (options.data.empty()) options.data = {text()};
    options.overrides = small(changes);
    return gpt::train(options, *this);
  }
  gpt::RunResult resume(const std::string& run, const gpt::Overrides& changes = {},
                        const std::vector<std::string>& data = {}) {
    return gpt::train({.folder = scratch / run, .data = data, .overrides = changes, .resume = true}, *this);
  }
};

}  // namespace flashgrad::test
