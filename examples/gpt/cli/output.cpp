#include <flashgrad/kernels/error.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>

#include "../report/plain_text.h"
#include "../util/strings.h"
#include "commands.h"

namespace flashgrad::gpt::cli {
namespace {

int progress_error = 0;

/// Returns errno, or 0.
int write_raw(std::string_view text, FILE* stream) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0 ? 0 : errno;
}

int write_as_text(std::string_view text, FILE* stream) {
  return isatty(fileno(stream)) != 0 ? write_raw(detail::harmless(text), stream) : write_raw(text, stream);
}

void check_written(int error) {
  if (error != 0) throw Error("cannot write to standard output: " + std::generic_category().message(error));
}

}  // namespace

void print(std::string_view text) { check_written(write_as_text(text, stdout)); }

void print_progress(std::string_view text) {
  const int error = write_as_text(text, stdout);
  // A terminal that was closed gives EIO.
  if (error != 0 && error != EPIPE && error != EIO) progress_error = error;
}

void control_terminal(std::string_view codes) { write_raw(codes, stdout); }

void tell(std::string_view message) {
  // In a log, a message stays on one line, where grep finds all of it.
  write_as_text((isatty(STDERR_FILENO) != 0 ? detail::wrapped(message) : std::string(message)) + "\n", stderr);
}

void check_output() { check_written(progress_error); }

}  // namespace flashgrad::gpt::cli
