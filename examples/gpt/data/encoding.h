// Which charset a file is read in.
#pragma once

#include "text.h"

namespace flashgrad::gpt::detail {

/// How much of a file `sniff` wants to see.
inline constexpr size_t sniffed_bytes = 8192;

struct Sniffed {
  std::string charset;
  std::string binary;  ///< if the file is not text, what it is instead, as in "a PDF file"
};

/// Judges a file by its start. What the bytes prove, such as a byte-order mark, counts for more than the options, so
/// that one flag reads a folder of mixed files.
Sniffed sniff(std::string_view head, const TextOptions& options, const std::string& name);

}  // namespace flashgrad::gpt::detail
