// What a vocabulary keeps of the files that it was read from. They go into checkpoints and exports.
#pragma once

#include <map>
#include <string>

namespace flashgrad::gpt::detail {

/// Takes out the fields in which transformers notes where it found its files. A file that has none stays as it is.
void remove_paths(std::map<std::string, std::string>& files);

}  // namespace flashgrad::gpt::detail
