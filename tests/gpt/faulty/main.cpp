// flashgrad-gpt on a machine that fails. It counts the calls that make a change to a file last, and at call number
// KILL_AT it is killed, at INTERRUPT_AT it gets Ctrl-C, and from DISK_FULL_AT on no file can be flushed.
#include <fcntl.h>
#include <flashgrad/gpt/command_line.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace {

long setting(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtol(text, nullptr, 10) : LONG_MAX;
}

/// Returns whether the disk is full.
bool count_call() {
  static long calls = 0;
  ++calls;
  if (calls == setting("KILL_AT")) std::raise(SIGKILL);
  if (calls == setting("INTERRUPT_AT")) std::raise(SIGINT);
  return calls >= setting("DISK_FULL_AT");
}

}  // namespace

// These take the place of the C library's. Its declarations give the parameters reserved names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int rename(const char* from, const char* to) noexcept {
  count_call();
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

extern "C" int unlink(const char* path) noexcept {
  count_call();
  return unlinkat(AT_FDCWD, path, 0);
}

// No power fails in a test, so nothing need really be flushed.
extern "C" int fsync(int /*descriptor*/) {
  if (!count_call()) return 0;
  errno = ENOSPC;
  return -1;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) { return flashgrad::gpt::command_line(argc, argv); }
