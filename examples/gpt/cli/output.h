// All that the commands print. On a terminal, users' text cannot act on it; elsewhere it is unchanged.
#pragma once

#include <string_view>

namespace flashgrad::gpt::cli {

/// A result, to standard output. Throws if it cannot be written.
void print(std::string_view text);
/// Progress, to standard output. A failure ends no run, and waits for `check_output`.
void print_progress(std::string_view text);
/// The progress bar's own escapes.
void control_terminal(std::string_view codes);
/// A line to standard error.
void tell(std::string_view line);

/// Throws if progress could not be written, unless its reader had just gone away.
void check_output();

}  // namespace flashgrad::gpt::cli
