// Tests that run flashgrad-gpt as a process, alone or as several ranks.
#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "small_runs.h"

namespace flashgrad::test {

struct Outcome {
  int status = 0;  ///< minus the signal, if one ended the process
  std::string out;
  std::string err;
};

class Program : public testing::Test {
 protected:
  Program() { write_file(scratch / "text.txt", prose(2000)); }

  /// Starts a shell command in the scratch folder, where "$gpt" is the program.
  pid_t start(const std::string& command) const {
    std::string script = "cd '" + scratch.path().string() + "'; gpt='" + program + "'; exec >out 2>err; " + command;
    std::string shell = "/bin/sh";
    std::string flag = "-c";
    const std::array<char*, 4> arguments = {shell.data(), flag.data(), script.data(), nullptr};
    pid_t process = 0;
    if (posix_spawn(&process, shell.c_str(), nullptr, nullptr, arguments.data(), environ) != 0)
      throw Error("cannot start a shell");
    return process;
  }
  Outcome finish(pid_t process) const {
    int status = 0;
    waitpid(process, &status, 0);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(scratch / "out"),
            read_file(scratch / "err")};
  }
  Outcome shell(const std::string& command) const { return finish(start(command)); }
  static std::string gpt(const std::string& arguments) { return "exec \"$gpt\" " + arguments; }
  Outcome run(const std::string& arguments) const { return shell(gpt(arguments)); }
  std::string succeed(const std::string& command) const {
    const Outcome outcome = shell(command);
    EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.err;
    return outcome.out;
  }

  static std::string train(const std::string& folder, gpt::Overrides changes = {}) {
    changes.insert({"threads", "1"});
    std::string arguments = "train --data text.txt --out " + folder;
    for (const auto& [name, value] : small(changes)) arguments.append(" --").append(name).append(" ").append(value);
    return arguments;
  }
  std::filesystem::path last(const std::string& folder) const {
    return gpt::checkpoint_path(scratch / folder, gpt::Which::last);
  }
  int64_t saved_step(const std::string& folder) const { return gpt::read_checkpoint_info(last(folder)).progress.step; }

  ScratchFolder scratch;
  std::string program = FLASHGRAD_GPT_PROGRAM;
};

/// A part may have a space where the program has wrapped the line.
inline testing::AssertionResult mentions(const std::string& text, const std::vector<std::string>& parts) {
  std::string unwrapped = text;
  std::ranges::replace(unwrapped, '\n', ' ');
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos && unwrapped.find(part) == std::string::npos)
      return testing::AssertionFailure() << "\"" << part << "\" is not in:\n" << text;
  }
  return testing::AssertionSuccess();
}

class Job : public Program {
 protected:
  void SetUp() override {
    if (std::string_view(FLASHGRAD_MPIRUN).empty()) GTEST_SKIP() << "this build has no MPI";
  }
  static std::string mpirun(int processes, const std::string& arguments) {
    return "exec " FLASHGRAD_MPIRUN " -n " + std::to_string(processes) + " \"$gpt\" " + arguments;
  }
};

}  // namespace flashgrad::test
